"""Between steps, on the engine's own thread: maps ahead of need, and gives memory back.

There is one call to the workers at a time. It carries the engine's usage and any commands, and
each worker answers with their outcomes and with its standing in its own ledger.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from vllm.utils.math_utils import cdiv

from kvtide._native import Manager
from kvtide.vllm._elastic.share import Reply, Standing, Usage

# How often the workers are asked by an idle engine or one whose requests wait, and by any other.
POLL_SECONDS = 0.02
_BUSY_POLL_SECONDS = 0.1
# A map is answered a step after it is sent, so one is due when blank blocks for under two steps are
# left. It then brings them up to this many, so that few steps have to send one.
_STEPS_AHEAD = 3
# For this long after its last request an engine counts as busy, and keeps its empty extents.
_LINGER_SECONDS = 1.0

# Its number, an extent, and whether to map it.
Command = tuple[int, int, bool]
# Calls `Share.carry_out` on every rank.
Send = Callable[[list[tuple[int, bool]], Usage], Future[list[Reply]]]


class Controller:
    def __init__(
        self,
        core: Manager,
        send: Send,
        extent_size: int,
        floor: int,
        for_a_step: Sequence[int],
        clock: Callable[[], float],
    ) -> None:
        """`floor` extents stay mapped, of which the first is mapped already.

        `for_a_step` has, for each group, the blocks that a step's tokens can fill.
        """
        self._core, self._send, self._clock = core, send, clock
        self._extent_size, self._floor = extent_size, floor
        self._step_blocks, self._num_groups = sum(for_a_step), len(for_a_step)
        # What the running requests take if all of them cross into a new block at once.
        self._decode_blocks = 0
        self._under_way: tuple[list[Command], Future[list[Reply]]] | None = None
        # The worst of the ranks' latest answers.
        self._standing = Standing(num_allowed=floor, num_obtainable=0, is_held=False)
        self._last_work = self._next_poll = self._next_tidy = -_LINGER_SECONDS
        self._has_work = self._is_busy = False
        self._was_refused = False
        self._is_settled = False
        self._is_asleep = False
        # For the metrics, which may never be read.
        self.mapped_bytes, self.map_seconds = 0, deque[float](maxlen=100)
        core.make_elastic(extent_size)

    def before_step(self, num_running: int) -> None:
        """Nearly always there is nothing to do."""
        core = self._core
        self._decode_blocks = num_running * self._num_groups
        surplus = core.num_blank - self._decode_blocks - self._step_blocks
        is_short = not self._was_refused and (surplus < self._step_blocks or core.num_lacking)
        if is_short or self._under_way or self._clock() >= self._next_poll:
            self.tend(has_work=True, is_urgent=surplus < 0)

    def has_chores(self) -> bool:
        """Whether it is time for an idle engine to `tend`."""
        return self._clock() >= self._next_poll

    def tend(self, has_work: bool, is_urgent: bool = False) -> None:
        now = self._clock()
        if has_work:
            self._last_work = now
        self._has_work = has_work
        self._is_busy = now - self._last_work < _LINGER_SECONDS and not self._is_asleep
        # An old standing will do for growing, since each worker's ledger has the last word.
        if self._under_way is None:
            self._dispatch(self._grow())
        if self._collect(self._should_wait(is_urgent)) and (commands := self._resize(now)):
            self._dispatch(commands)
            self._collect(self._should_wait(is_urgent))

    def sleep(self) -> None:
        """Give back all but the first extent. The cache has been reset."""
        self._is_asleep, self._has_work, self._is_busy = True, False, False
        self._collect(wait=True)
        self._core.keep_extents(1)
        self._dispatch(self._core.take_unmaps(is_idle=True))
        self._collect(wait=True)

    def wake(self) -> None:
        self._is_asleep = self._is_settled = False
        self.tend(has_work=False)

    def _should_wait(self, is_urgent: bool) -> bool:
        """Waiting for a map is cheaper than the eviction or the preemption that it saves.

        A full engine's polls are not waited for. An idle one has no step to hide behind.
        """
        assert self._under_way is not None
        may_gain = not self._was_refused or any(is_map for *_, is_map in self._under_way[0])
        return not self._has_work or (is_urgent and may_gain)

    def _least_open(self) -> int:
        return 1 if self._is_asleep else self._floor

    def _most_open(self) -> int:
        return max(self._standing.num_allowed, self._least_open())

    def _num_wanted(self) -> int:
        core = self._core
        spare = core.num_blank - self._decode_blocks
        refill = _STEPS_AHEAD * self._step_blocks - spare if spare < 2 * self._step_blocks else 0
        short_by = max(refill, core.num_lacking - core.num_available) * self._has_work
        return max(core.num_open_extents + cdiv(short_by, self._extent_size), self._least_open())

    def _usage(self) -> Usage:
        core = self._core
        num_blocks = 1 + core.num_held + (core.num_lacking + self._decode_blocks) * self._has_work
        num_needed = max(cdiv(num_blocks, self._extent_size), self._least_open())
        return Usage(core.num_held, core.num_available - core.num_blank, num_needed, self._is_busy)

    def _grow(self) -> list[Command]:
        core = self._core
        num_more = min(self._num_wanted(), self._most_open()) - core.num_open_extents
        maps = core.open_extents(num_more) if num_more > 0 else []
        for number, _, _ in maps[self._standing.num_obtainable :]:
            core.complete(number, False)
        return maps[: self._standing.num_obtainable]

    def _resize(self, now: float) -> list[Command]:
        """On a fresh standing."""
        core, least, is_busy = self._core, self._least_open(), self._is_busy
        is_over = core.num_open_extents > self._most_open()
        if self._standing.is_held:
            self._was_refused, self._is_settled = True, False
            return []
        if self._is_settled and not (is_busy or is_over):
            return []
        if is_over:
            core.keep_extents(self._most_open())
        wanted, maps = self._num_wanted(), self._grow()
        self._was_refused = is_over or (core.num_open_extents < wanted and not maps)
        if now >= self._next_tidy or not is_busy:
            self._next_tidy = now + _LINGER_SECONDS
            # A block that many requests share can keep its extent from ever draining.
            core.keep_extents(core.num_open_extents)
            core.tidy_extents(core.num_open_extents if is_busy else least)
        is_moving = maps or core.num_leaving_extents or core.num_open_extents < least
        self._is_settled = not (is_busy or is_moving)
        return core.take_unmaps(is_idle=not self._has_work) + maps

    def _dispatch(self, commands: list[Command]) -> None:
        is_calm = self._has_work and not self._core.num_lacking
        self._next_poll = self._clock() + (_BUSY_POLL_SECONDS if is_calm else POLL_SECONDS)
        self._under_way = commands, self._send([it[1:] for it in commands], self._usage())

    def _collect(self, wait: bool) -> bool:
        """Returns whether there was an answer."""
        if self._under_way is None or not (wait or self._under_way[1].done()):
            return False
        commands, answer = self._under_way
        replies = answer.result()
        if any(is_map for *_, is_map in commands):
            self.map_seconds.append(max(it.seconds for it in replies))
        outcomes = [all(ranks) for ranks in zip(*(it.outcomes for it in replies), strict=True)]
        # An extent is mapped on all ranks or on none.
        if failed := [it[1] for it, ok in zip(commands, outcomes, strict=True) if not ok]:
            replies = self._send([(extent, False) for extent in failed], self._usage()).result()
            self._was_refused = True
        self._under_way, self.mapped_bytes = None, replies[0].mapped_bytes
        for (number, _, _), has_succeeded in zip(commands, outcomes, strict=True):
            self._core.complete(number, has_succeeded)
        allowed, obtainable, are_held = zip(*(it.standing for it in replies), strict=True)
        # After a failure, the next attempt waits for the next poll.
        self._standing = Standing(min(allowed), 0 if failed else min(obtainable), any(are_held))
        return True
