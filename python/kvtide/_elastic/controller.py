"""The controller, which decides how many extents an engine should have mapped.

It runs between steps, on the engine's own thread, with at most one call to the workers in flight.
A call carries the engine's usage and any operations. Each worker answers with their outcomes and
with its allowance. The controller is two small state machines, `Activity` and `Supply`.

It maps ahead of need with a low and a high watermark, counted in the blocks that one step can fill.
For example, a step can fill 512 blocks, and 900 are empty. That is under two steps, so it asks for
3 * 512 - 900 = 636 more, which is 5 extents of 128.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from typing import NamedTuple

from kvtide._core.messages import Command
from kvtide._elastic.messages import POLL_SECONDS, Allowance, BlockUsage, ExtentOp, Reply, Send
from kvtide._native import Manager
from kvtide._sizes import cdiv

# The time between polls of an engine that has work and refuses no request.
_BUSY_POLL_SECONDS = 0.1
# The watermarks, in steps. A map is answered a step after it is sent, so the low one is two.
_LOW_WATERMARK, _HIGH_WATERMARK = 2, 3
# The time after its last request for which an engine counts as busy, and keeps its empty extents.
_LINGER_SECONDS = 1.0


class Activity(Enum):
    """What the engine is doing.

                 no work              a second passes
        WORKING ─────────▶ LINGERING ─────────────────▶ IDLE
           ▲                   │ work                     │ work
           └───────────────────┴──────────────────────────┘

    `sleep` leads from any of these to ASLEEP, and `wake` leads back.
    """

    WORKING = auto()
    LINGERING = auto()
    IDLE = auto()
    ASLEEP = auto()
    ASLEEP_WITH_WORK = auto()
    """vLLM has scheduled a request before waking the KV cache."""

    @property
    def has_work(self) -> bool:
        return self in (Activity.WORKING, Activity.ASLEEP_WITH_WORK)

    @property
    def is_busy(self) -> bool:
        """Whether the engine counts as busy in the ledger."""
        return self in (Activity.WORKING, Activity.LINGERING)

    @property
    def is_asleep(self) -> bool:
        return self in (Activity.ASLEEP, Activity.ASLEEP_WITH_WORK)


class Supply(Enum):
    """Whether the engine gets the memory that it asks for. Each answer decides this anew."""

    FLOWING = auto()
    """The engine gets what it asks for, so a step that is short of blocks waits for a map."""
    REFUSED = auto()
    """The engine is at its allowance, its device is locked or a map has failed. No step waits."""
    SETTLED = auto()
    """The engine is not busy and has given back all that it should, so polls skip the ranking."""


class _Call(NamedTuple):
    commands: list[Command]
    replies: Future[list[Reply]]

    @property
    def has_maps(self) -> bool:
        return any(command.is_map for command in self.commands)


class Controller:
    def __init__(
        self,
        core: Manager,
        send: Send,
        extent_size: int,
        min_extents: int,
        blocks_per_step: Sequence[int],
        clock: Callable[[], float],
    ) -> None:
        """Makes the pool elastic, and maps `min_extents` extents as far as the ledger allows.

        `blocks_per_step` has, for each group, the number of blocks that one step's tokens can fill.
        """
        self._core, self._send, self._clock = core, send, clock
        self._extent_size, self._min_extents = extent_size, min_extents
        self._step_blocks, self._num_groups = sum(blocks_per_step), len(blocks_per_step)
        # The blocks that the running requests take if all of them start a new block at once.
        self._decode_blocks = 0
        self.activity, self.supply = Activity.IDLE, Supply.FLOWING
        self._in_flight: _Call | None = None
        # The worst of the ranks' latest allowances.
        self._allowance = Allowance(min_extents, num_obtainable=0, is_frozen=False)
        self._last_work = self._next_poll = self._next_trim = -_LINGER_SECONDS
        # These are for the metrics. The queue is bounded, since they may never be read.
        self.mapped_bytes, self.map_seconds = 0, deque[float](maxlen=100)

        usage = BlockUsage(0, 0, min_extents, is_busy=False)
        if not all(it.outcomes[0] for it in send([ExtentOp(0, is_map=True)], usage).result()):
            raise MemoryError("The device has no memory left for the KV cache's first extent.")
        core.enable_elastic(extent_size)
        self.poll(has_work=False)

    def before_step(self, num_running: int) -> None:
        """Polls if the pool is running short or a poll is due. At most steps, neither is so."""
        core = self._core
        self._decode_blocks = num_running * self._num_groups
        surplus = core.num_empty - self._decode_blocks - self._step_blocks
        is_short = self.supply is not Supply.REFUSED and (
            surplus < (_LOW_WATERMARK - 1) * self._step_blocks or core.shortfall
        )
        if is_short or self._in_flight or self._clock() >= self._next_poll:
            self.poll(has_work=True, is_urgent=surplus < 0)

    def is_poll_due(self) -> bool:
        return self._clock() >= self._next_poll

    def poll(self, has_work: bool, is_urgent: bool = False) -> None:
        """Reports to the workers, and grows or shrinks the pool by their answer."""
        now = self._clock()
        self._enter(has_work, self.activity.is_asleep, now)
        # An old allowance will do for growing, since each worker's ledger has the last word.
        if self._in_flight is None:
            self._dispatch(self._grow())
        if self._collect(self._should_wait(is_urgent)) and (commands := self._resize(now)):
            self._dispatch(commands)
            self._collect(self._should_wait(is_urgent))

    def sleep(self) -> None:
        """Gives back all but the first extent. vLLM has reset the cache."""
        self.activity = Activity.ASLEEP
        self._collect(wait=True)
        self._core.shrink_to(1)
        self._dispatch(self._core.take_unmaps(is_idle=True))
        self._collect(wait=True)

    def wake(self) -> None:
        self.activity = Activity.IDLE
        if self.supply is Supply.SETTLED:
            self.supply = Supply.FLOWING
        self.poll(has_work=False)

    def _enter(self, has_work: bool, is_asleep: bool, now: float) -> None:
        """Moves to the activity that these facts call for."""
        if has_work:
            self._last_work = now
        if is_asleep:
            self.activity = Activity.ASLEEP_WITH_WORK if has_work else Activity.ASLEEP
        elif has_work:
            self.activity = Activity.WORKING
        elif now - self._last_work < _LINGER_SECONDS:
            self.activity = Activity.LINGERING
        else:
            self.activity = Activity.IDLE

    def _should_wait(self, is_urgent: bool) -> bool:
        """Whether to wait for the call in flight.

        Waiting for a map is cheaper than the eviction or the preemption that it saves. An engine
        with no work has no step to hide the call behind.
        """
        assert self._in_flight is not None
        may_gain = self.supply is not Supply.REFUSED or self._in_flight.has_maps
        return not self.activity.has_work or (is_urgent and may_gain)

    def _fewest_extents(self) -> int:
        return 1 if self.activity.is_asleep else self._min_extents

    def _most_extents(self) -> int:
        return max(self._allowance.num_allowed, self._fewest_extents())

    def _wanted_extents(self) -> int:
        core, missing = self._core, 0
        if self.activity.has_work:
            spare = core.num_empty - self._decode_blocks
            is_low = spare < _LOW_WATERMARK * self._step_blocks
            refill = _HIGH_WATERMARK * self._step_blocks - spare if is_low else 0
            missing = max(refill, core.shortfall - core.num_free)
        wanted = core.num_mapped_extents + cdiv(missing, self._extent_size)
        return max(wanted, self._fewest_extents())

    def _usage(self) -> BlockUsage:
        core, activity = self._core, self.activity
        about_to_use = core.shortfall + self._decode_blocks if activity.has_work else 0
        num_needed = cdiv(1 + core.num_in_use + about_to_use, self._extent_size)
        num_needed = max(num_needed, self._fewest_extents())
        return BlockUsage(core.num_in_use, core.num_evictable, num_needed, activity.is_busy)

    def _grow(self) -> list[Command]:
        """Asks the core for the missing extents, and returns the maps that the ledger allows."""
        core, num_obtainable = self._core, self._allowance.num_obtainable
        num_more = min(self._wanted_extents(), self._most_extents()) - core.num_mapped_extents
        maps = core.grow(num_more) if num_more > 0 else []
        for command in maps[num_obtainable:]:
            core.complete(command.number, False)
        return maps[:num_obtainable]

    def _resize(self, now: float) -> list[Command]:
        """Brings the pool within an allowance that has just arrived, and returns the commands."""
        core, fewest, is_busy = self._core, self._fewest_extents(), self.activity.is_busy
        is_over = core.num_mapped_extents > self._most_extents()
        if self._allowance.is_frozen:
            self.supply = Supply.REFUSED
            return []
        if self.supply is Supply.SETTLED and not (is_busy or is_over):
            return []

        if is_over:
            core.shrink_to(self._most_extents())
        wanted, maps = self._wanted_extents(), self._grow()
        is_refused = is_over or (core.num_mapped_extents < wanted and not maps)
        if now >= self._next_trim or not is_busy:
            self._next_trim = now + _LINGER_SECONDS
            # A block that many requests share can keep an extent from ever draining. Ranking the
            # extents again lets another drain in its place.
            core.shrink_to(core.num_mapped_extents)
            core.trim_to(core.num_mapped_extents if is_busy else fewest)

        if is_refused:
            self.supply = Supply.REFUSED
        elif is_busy or maps or core.num_leaving_extents or core.num_mapped_extents < fewest:
            self.supply = Supply.FLOWING
        else:
            self.supply = Supply.SETTLED
        return core.take_unmaps(is_idle=not self.activity.has_work) + maps

    def _dispatch(self, commands: list[Command]) -> None:
        is_calm = self.activity.has_work and not self._core.shortfall
        self._next_poll = self._clock() + (_BUSY_POLL_SECONDS if is_calm else POLL_SECONDS)
        operations = [ExtentOp(command.extent, command.is_map) for command in commands]
        self._in_flight = _Call(commands, self._send(operations, self._usage()))

    def _collect(self, wait: bool) -> bool:
        """Takes in the answer to the call in flight, and returns whether there was one."""
        if (call := self._in_flight) is None or not (wait or call.replies.done()):
            return False
        replies = call.replies.result()
        if call.has_maps:
            self.map_seconds.append(max(reply.seconds for reply in replies))
        outcomes = [all(ranks) for ranks in zip(*(it.outcomes for it in replies), strict=True)]
        results = list(zip(call.commands, outcomes, strict=True))
        # An extent is mapped on all ranks or on none, so a map that failed anywhere is undone.
        if undo := [ExtentOp(command.extent, is_map=False) for command, ok in results if not ok]:
            replies = self._send(undo, self._usage()).result()
            self.supply = Supply.REFUSED
        self._in_flight, self.mapped_bytes = None, replies[0].mapped_bytes
        for command, has_succeeded in results:
            self._core.complete(command.number, has_succeeded)
        allowed, obtainable, are_frozen = zip(*(it.allowance for it in replies), strict=True)
        # After a failure, the next attempt waits for the next poll.
        self._allowance = Allowance(min(allowed), 0 if undo else min(obtainable), any(are_frozen))
        return True
