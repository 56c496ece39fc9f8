"""Between steps, on the engine's own thread: maps ahead of need, and gives memory back."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from vllm.utils.math_utils import cdiv

from kvtide._native import Manager
from kvtide.vllm._elastic.share import Share

# How often the ledger is read by an idle engine or one whose requests wait, and by any other.
POLL_SECONDS = 0.02
_BUSY_POLL_SECONDS = 0.1
# A map is answered a step after it is sent, so one is due when blank blocks for under two steps are
# left. It then brings them up to this many, so that few steps have to send one.
_STEPS_AHEAD = 3
# For this long after its last request an engine counts as busy, and keeps its empty extents.
_LINGER_SECONDS = 1.0

# Its number, an extent, and whether to map it.
Command = tuple[int, int, bool]
# Gives each worker these extents and directions. Each answers which of them it managed.
Send = Callable[[list[tuple[int, bool]]], Future[list[list[bool]]]]


class Controller:
    def __init__(
        self,
        core: Manager,
        shares: Sequence[Share],
        send: Send,
        extent_size: int,
        floor: int,
        for_a_step: Sequence[int],
        clock: Callable[[], float],
    ) -> None:
        """`floor` extents stay mapped, of which the first is mapped and charged already.

        `for_a_step` has, for each group, the blocks that a step's tokens can fill.
        """
        self._core, self._shares, self._send, self._clock = core, shares, send, clock
        self._extent_size, self._floor = extent_size, floor
        self._step_blocks, self._num_groups = sum(for_a_step), len(for_a_step)
        # What the running requests take if all of them cross into a new block at once.
        self._decode_blocks = 0
        self._under_way: tuple[list[Command], Future[list[list[bool]]]] | None = None
        self._last_work = self._next_poll = self._next_tidy = -_LINGER_SECONDS
        self._was_refused = False
        self._is_settled = False
        self._is_asleep = False
        core.make_elastic(extent_size)

    def before_step(self, num_running: int) -> None:
        """Nearly always there is nothing to do."""
        core = self._core
        self._decode_blocks = num_running * self._num_groups
        surplus = core.num_blank - self._decode_blocks - self._step_blocks
        is_short = not self._was_refused and (surplus < self._step_blocks or core.num_lacking)
        if is_short or self._under_way or self._clock() >= self._next_poll:
            self.tend(has_work=True)
            # Waiting for a map is cheaper than the eviction or the preemption that it saves.
            self._collect(wait=surplus < 0)

    def has_chores(self) -> bool:
        """Whether an idle engine should wake to `tend`. Any thread may ask."""
        over_target = [it.account.mapped > it.account.target() for it in self._shares]
        return any(over_target) or not self._is_settled

    def tend(self, has_work: bool) -> None:
        """With no work there is no step to hide behind, so this waits for the workers."""
        now = self._clock()
        self._next_poll = now + (POLL_SECONDS if self._core.num_lacking else _BUSY_POLL_SECONDS)
        if has_work:
            self._last_work = now
        is_busy = now - self._last_work < _LINGER_SECONDS and not self._is_asleep
        self._collect(wait=not has_work)
        self._report(has_work, is_busy)
        is_still = any(share.account.is_held() for share in self._shares)
        self._was_refused = True
        if not (self._under_way or is_still):
            self._resize(has_work, is_busy, now)
            self._collect(wait=not has_work)
        at_rest = not (is_busy or is_still or self._core.num_leaving_extents)
        self._is_settled = at_rest and self._core.num_open_extents >= self._least_open()

    def sleep(self) -> None:
        """Give back all but the first extent. The cache has been reset."""
        self._is_asleep = True
        self._collect(wait=True)
        self._core.keep_extents(1)
        self._dispatch(self._core.take_unmaps(is_idle=True))
        self.tend(has_work=False)

    def wake(self) -> None:
        self._is_asleep = self._is_settled = False
        self.tend(has_work=False)

    def _least_open(self) -> int:
        return 1 if self._is_asleep else self._floor

    def _report(self, has_work: bool, is_busy: bool) -> None:
        core = self._core
        num_wanted = 1 + core.num_held + (core.num_lacking + self._decode_blocks) * has_work
        num_needed = max(cdiv(num_wanted, self._extent_size), self._least_open())
        for share in self._shares:
            share.report(core.num_held, core.num_available - core.num_blank, num_needed, is_busy)

    def _resize(self, has_work: bool, is_busy: bool, now: float) -> None:
        core, least = self._core, self._least_open()
        num_open = core.num_open_extents
        allowed = max(min(share.num_extents_allowed() for share in self._shares), least)
        spare = core.num_blank - self._decode_blocks
        refill = _STEPS_AHEAD * self._step_blocks - spare if spare < 2 * self._step_blocks else 0
        short_by = max(refill, core.num_lacking - core.num_available)
        wanted = max(num_open + cdiv(short_by, self._extent_size) * has_work, least)
        maps = []
        if allowed < num_open:
            core.keep_extents(allowed)
        elif min(wanted, allowed) > num_open:
            maps = self._charged(core.open_extents(min(wanted, allowed) - num_open), num_open)
            self._was_refused = core.num_open_extents < wanted and not maps
        elif wanted == num_open:
            self._was_refused = False
        if now >= self._next_tidy or not is_busy:
            self._next_tidy = now + _LINGER_SECONDS
            # A block that many requests share can keep its extent from ever draining.
            core.keep_extents(core.num_open_extents)
            core.tidy_extents(core.num_open_extents if is_busy else least)
        self._dispatch(core.take_unmaps(is_idle=not has_work) + maps)

    def _charged(self, commands: list[Command], num_open: int) -> list[Command]:
        """Those that every device's ledger has room for. The rest are called off."""
        granted: list[Command] = []
        is_refused = False
        for number, extent, _ in commands:
            is_owed = num_open + len(granted) < self._floor
            is_refused = is_refused or not self._charge(extent, is_owed)
            if is_refused:
                self._core.complete(number, False)
            else:
                granted.append((number, extent, True))
        return granted

    def _charge(self, extent: int, is_owed: bool) -> bool:
        for index, share in enumerate(self._shares):
            if not share.charge(extent, is_owed):
                for earlier in self._shares[:index]:
                    earlier.credit(extent)
                return False
        return True

    def _dispatch(self, commands: list[Command]) -> None:
        if commands:
            self._under_way = commands, self._send([command[1:] for command in commands])

    def _collect(self, wait: bool) -> None:
        if self._under_way is None or not (wait or self._under_way[1].done()):
            return
        commands, answers = self._under_way
        outcomes = [all(ranks) for ranks in zip(*answers.result(), strict=True)]
        # An extent is mapped on all ranks or on none.
        if failed := [it[1] for it, ok in zip(commands, outcomes, strict=True) if not ok]:
            self._send([(extent, False) for extent in failed]).result()
            self._was_refused = True
        self._under_way = None
        for (number, extent, is_map), has_succeeded in zip(commands, outcomes, strict=True):
            self._core.complete(number, has_succeeded)
            if not (is_map and has_succeeded):
                for share in self._shares:
                    share.credit(extent)
