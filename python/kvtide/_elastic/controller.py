"""The controller, which decides how many extents an engine should have mapped.

It runs between steps, on the engine's own thread, with at most one call to the workers in flight.
A call carries the engine's usage and any operations. Each worker answers with their outcomes and
with its allowance. The controller is two small state machines, `Activity` and `Supply`.

It maps ahead of need with a low and a high watermark, counted in the blocks that one step can fill.
For example, a step can fill 512 blocks, and 900 are empty. That is under two steps, so it asks for
3 * 512 - 900 = 636 more, which is 5 extents of 128.

That much comes only from memory that no engine uses. From its neighbours' caches the engine asks
for as many empty blocks as its requests have had to evict since it was last idle, up to the high
watermark. So a request that evicts next to nothing, such as a health probe, takes nothing.
"""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from typing import NamedTuple

from kvtide._core.messages import Command
from kvtide._elastic.messages import (
    POLL_SECONDS,
    Allowance,
    BlockUsage,
    Bounds,
    Claim,
    Claims,
    ExtentOp,
    Reply,
    Send,
)
from kvtide._native import Manager
from kvtide._sizes import cdiv

# The time between polls of an engine that has work and refuses no request.
_BUSY_POLL_SECONDS = 0.1
# The time between polls of an engine with nothing to do. A neighbour that needs it sends a nudge.
_IDLE_POLL_SECONDS = 0.5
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
    """The engine has nothing mapped, not even its first extent."""

    @property
    def has_work(self) -> bool:
        return self is Activity.WORKING

    @property
    def is_busy(self) -> bool:
        """Whether the engine counts as busy in the ledger."""
        return self in (Activity.WORKING, Activity.LINGERING)

    @property
    def is_asleep(self) -> bool:
        return self is Activity.ASLEEP


class Supply(Enum):
    """Whether the engine gets the memory that it asks for. Each answer decides this anew."""

    FLOWING = auto()
    """The engine gets what it asks for, so a step that is short of blocks waits for a map."""
    REFUSED = auto()
    """The engine is at its allowance, its device is locked or a map has failed. No step waits."""
    SETTLED = auto()
    """The engine is not busy and has given back all that it should, so no poll ranks extents."""


class _Call(NamedTuple):
    commands: list[Command]
    has_maps: bool
    replies: Future[list[Reply]]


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
        """Makes the pool elastic. It is asleep, with nothing mapped, until `wake` is called.

        `blocks_per_step` has, for each group, the number of blocks that one step's tokens can fill.
        """
        self._core, self._send, self._clock = core, send, clock
        self._extent_size, self.min_extents = extent_size, min_extents
        self._step_blocks, self._num_groups = sum(blocks_per_step), len(blocks_per_step)
        # The blocks that the running requests take if all of them start a new block at once.
        self._decode_blocks = 0
        self.activity, self.supply = Activity.ASLEEP, Supply.FLOWING
        self.may_sleep = False
        """Whether the engine would go to sleep for a neighbour."""
        self.read_claims: Callable[[], Claims] = Claims
        """Returns the claims of the engine's long requests."""
        self._claims = Claims()
        self.awaits_turn = False
        """Whether the latest step skipped a request for which the neighbours leave no room."""
        self._in_flight: _Call | None = None
        # A call's maps fail together. So after a failure the next call has half as many, which the
        # device may have room for. A success doubles that again.
        self._most_maps = sys.maxsize
        self.allowance = Allowance(min_extents, num_obtainable=0, is_frozen=False)
        """The worst of the ranks' latest allowances."""
        self._last_work = self._last_poll = self._next_poll = self._next_trim = -_LINGER_SECONDS
        # The core's count of displaced blocks when the engine was last idle.
        self._num_displaced_before = core.num_displaced
        # These are for the metrics. The queues are bounded, since they may never be read.
        self.mapped_bytes, self.bounds = 0, Bounds()
        self.map_seconds, self.wake_seconds = deque[float](maxlen=100), deque[float](maxlen=100)
        core.enable_elastic(extent_size, min_extents)

    def extents_for(self, num_blocks: int) -> int:
        return cdiv(num_blocks, self._extent_size)

    @property
    def blocks_in_reach(self) -> int:
        """The size that the pool can have now, with what it would get from its neighbours."""
        return max(self.allowance.num_in_reach, self.min_extents) * self._extent_size

    def has_turn(self, claim: Claim) -> bool:
        """Whether a waiting request may start. If not, the engine polls often until it may."""
        core, allowance = self._core, self.allowance
        num_at_hand = core.num_mapped_extents + allowance.num_obtainable
        is_covered = allowance.turn.covers(claim) and claim.size <= allowance.num_in_reach
        if claim.size <= self.min_extents or (is_covered and claim.size <= num_at_hand):
            return True
        self.awaits_turn |= not is_covered
        self._next_poll = min(self._next_poll, self._last_poll + POLL_SECONDS)
        return False

    def before_step(self, num_running: int) -> None:
        """Polls if the pool is running short or a poll is due. Most steps need no poll."""
        core, self.awaits_turn = self._core, False
        self._decode_blocks = num_running * self._num_groups
        surplus = core.num_empty - self._decode_blocks - self._step_blocks
        is_short = self.supply is not Supply.REFUSED and (
            surplus < (_LOW_WATERMARK - 1) * self._step_blocks or core.shortfall
        )
        if is_short or self._in_flight or self._clock() >= self._next_poll:
            self.poll(has_work=True, is_urgent=surplus < 0)

    def seconds_to_poll(self) -> float:
        return max(self._next_poll - self._clock(), 0)

    def is_poll_due(self) -> bool:
        return self._clock() >= self._next_poll

    def hasten(self) -> None:
        """Makes a poll due. Any thread may call this."""
        self._next_poll = -_LINGER_SECONDS

    def poll(self, has_work: bool, is_urgent: bool = False) -> None:
        """Reports to the workers, and grows or shrinks the pool by their answer."""
        if self.activity.is_asleep:
            self._call([])
            return
        now = self._clock()
        self._enter(has_work, now)
        self.awaits_turn &= has_work
        # An old allowance is safe for growing, since the ledger refuses what does not fit.
        if self._in_flight is None:
            self._dispatch(self._grow())
        if self._collect(self._should_wait(is_urgent)) and (commands := self._resize(now)):
            self._dispatch(commands)
            self._collect(self._should_wait(is_urgent))
        if self._core.num_leaving_extents:
            # Their blocks move during the next few steps.
            self._next_poll = now + POLL_SECONDS

    def sleep(self) -> None:
        """Unmaps everything. vLLM has reset the cache, and runs no request until `wake`."""
        if self.activity.is_asleep:
            return
        self._collect(wait=True)
        self.activity, self._claims = Activity.ASLEEP, Claims()
        self._core.shrink_to(1)
        self._call(self._core.take_unmaps(is_idle=True))
        self._set_first_extent(is_mapped=False)

    def wake(self) -> None:
        """Maps `min_extents` extents, as far as the ledger allows."""
        if not self.activity.is_asleep:
            return
        if not self._set_first_extent(is_mapped=True):
            self._set_first_extent(is_mapped=False)
            raise MemoryError("The device has no memory left for the KV cache's first extent.")
        self.activity, self.supply = Activity.IDLE, Supply.FLOWING
        self._num_displaced_before = self._core.num_displaced
        self.poll(has_work=False)

    def _set_first_extent(self, is_mapped: bool) -> bool:
        """Maps or unmaps the extent of the null block, which the core takes to be always there."""
        replies = self._send([ExtentOp(0, is_mapped)], self._usage()).result()
        self.mapped_bytes = replies[0].mapped_bytes
        return all(it.has_mapped for it in replies)

    def _enter(self, has_work: bool, now: float) -> None:
        """Updates `activity`, from whether the engine has work and when it last had any."""
        if has_work:
            self.activity, self._last_work = Activity.WORKING, now
        elif now - self._last_work < _LINGER_SECONDS:
            self.activity = Activity.LINGERING
        else:
            self.activity = Activity.IDLE
            # A few evictions carry over, so that the cache also grows under sparse traffic.
            if self._blocks_to_take():
                self._num_displaced_before = self._core.num_displaced

    def _should_wait(self, is_urgent: bool) -> bool:
        """Whether to wait for the call in flight.

        Waiting for a map is cheaper than the eviction or the preemption that it saves. An engine
        with no work always waits, since that delays no step.
        """
        assert self._in_flight is not None
        may_gain = self.supply is not Supply.REFUSED or self._in_flight.has_maps
        return not self.activity.has_work or (is_urgent and may_gain)

    def _most_extents(self) -> int:
        return max(self.allowance.num_allowed, self.min_extents)

    def _granted_extents(self) -> int:
        """The largest of the engine's claims that the ledger has granted."""
        most = self.allowance.turn.granted
        return max((size for _, size in self._claims.alone if size <= most), default=0)

    def _update_claims(self) -> None:
        alone, running = self.read_claims()
        # Running requests keep what the engine has. They take more than its fair share only once
        # it starts no others, or two full engines would take memory from each other all the time.
        if running is not None and not self.allowance.turn.is_over_share:
            running = running._replace(size=min(running.size, self._core.num_mapped_extents))
        self._claims = Claims(alone, running)

    def _wanted_extents(self) -> int:
        core, missing = self._core, 0
        if self.activity.has_work:
            spare = core.num_empty - self._decode_blocks
            is_low = spare < _LOW_WATERMARK * self._step_blocks
            refill = _HIGH_WATERMARK * self._step_blocks - spare if is_low else 0
            missing = max(refill, core.shortfall - core.num_free)
        wanted = core.num_mapped_extents + cdiv(missing, self._extent_size)
        return max(wanted, self.min_extents, self._granted_extents())

    def _blocks_to_take(self) -> int:
        """The empty blocks that the engine should have, even at the cost of a neighbour's cache."""
        num_displaced = self._core.num_displaced - self._num_displaced_before
        # The smallest request takes a block or two in each group, which later ones use again.
        if num_displaced < max(self._extent_size, 2 * self._num_groups + 1):
            return 0
        return min(num_displaced, _HIGH_WATERMARK * self._step_blocks)

    def _usage(self) -> BlockUsage:
        core, activity, size = self._core, self.activity, self._extent_size
        if activity.is_asleep:
            return BlockUsage(0, 0, 0, 0, is_busy=False, is_asleep=True, may_sleep=self.may_sleep)
        num_in_use, num_evictable = core.num_in_use, core.num_evictable
        about_to_use = core.shortfall + self._decode_blocks if activity.has_work else 0
        self._update_claims()
        running = self._claims.running
        claimed = max(self._granted_extents(), 0 if running is None else running.size)
        return BlockUsage(
            num_in_use,
            num_evictable,
            max(cdiv(1 + num_in_use + about_to_use, size), self.min_extents, claimed),
            cdiv(1 + num_in_use + num_evictable + self._blocks_to_take(), size),
            activity.is_busy,
            may_sleep=self.may_sleep,
            claims=self._claims,
        )

    def _grow(self) -> list[Command]:
        """Asks the core for the missing extents, and returns the maps that the ledger allows."""
        core, num_obtainable = self._core, min(self.allowance.num_obtainable, self._most_maps)
        num_more = min(self._wanted_extents(), self._most_extents()) - core.num_mapped_extents
        maps = core.grow(num_more) if num_more > 0 else []
        for command in maps[num_obtainable:]:
            core.complete(command.number, False)
        return maps[:num_obtainable]

    def _resize(self, now: float) -> list[Command]:
        """Brings the pool within an allowance that has just arrived, and returns the commands."""
        core, fewest, is_busy = self._core, self.min_extents, self.activity.is_busy
        is_over = core.num_mapped_extents > self._most_extents()
        if self.allowance.is_frozen:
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

    def _poll_interval(self) -> float:
        if self.activity.has_work:
            return POLL_SECONDS if self._core.shortfall else _BUSY_POLL_SECONDS
        return _BUSY_POLL_SECONDS if self.activity.is_busy else _IDLE_POLL_SECONDS

    def _call(self, commands: list[Command]) -> None:
        self._dispatch(commands)
        self._collect(wait=True)

    def _dispatch(self, commands: list[Command]) -> None:
        self._last_poll = self._clock()
        self._next_poll = self._last_poll + self._poll_interval()
        operations = [ExtentOp(extent, is_map) for _, extent, is_map in commands]
        has_maps = any(it.is_map for it in commands)
        self._in_flight = _Call(commands, has_maps, self._send(operations, self._usage()))

    def _collect(self, wait: bool) -> bool:
        """Applies the replies to the call in flight. Returns false if there are none yet."""
        if (call := self._in_flight) is None or not (wait or call.replies.done()):
            return False
        replies = call.replies.result()
        if call.has_maps:
            self.map_seconds.append(max(reply.seconds for reply in replies))
        # An extent is mapped on all ranks or on none, so maps that failed anywhere are undone.
        if not (has_mapped := all(reply.has_mapped for reply in replies)):
            undo = [ExtentOp(it.extent, is_map=False) for it in call.commands if it.is_map]
            replies = self._send(undo, self._usage()).result()
            self._most_maps = cdiv(len(undo), 2)
        elif call.has_maps:
            self._most_maps = min(2 * self._most_maps, sys.maxsize)
        self._in_flight = None
        self.mapped_bytes, self.bounds = replies[0].mapped_bytes, replies[0].bounds
        for number, _, is_map in call.commands:
            self._core.complete(number, has_mapped or not is_map)
        self.allowance = Allowance.of_all(reply.allowance for reply in replies)
        if not has_mapped and len(undo) == 1:
            # Not even one extent fits, so the next attempt waits for the next poll.
            self.supply = Supply.REFUSED
            self.allowance = self.allowance._replace(num_obtainable=0)
        return True
