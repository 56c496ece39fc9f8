"""When steps begin and end.

Nearly all steps of a real engine repeat the one before: they add a token to each answer, and under
`--long-prefill-token-threshold` a small chunk to each prefill. They change nothing that a scheduler
decides by, so they are not scheduled but added up. Such repeats end before the next block fills,
prefill or answer ends, or copy ends, and when a request comes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvtide.simulate._rank import Output, Rank


class _Repeats(NamedTuple):
    start: float
    seconds_each: float
    num_steps: int

    @property
    def end(self) -> float:
        return self.start + self.num_steps * self.seconds_each


class Lockstep:
    """Ranks whose step lasts as long as the slowest one's. A rank that steps alone has its own."""

    def __init__(self, ranks: Sequence[Rank], skips_repeats: bool) -> None:
        self._ranks, self._skips_repeats = ranks, skips_repeats
        self.end_time: float | None = None
        """When the step or the repeats under way end. It is None between steps."""
        self._repeats: _Repeats | None = None
        self._is_empty = False

    def begin(self, now: float) -> None:
        self._repeats = self._plan_repeats(now) if self._skips_repeats else None
        if self._repeats is not None:
            self.end_time = self._repeats.end
            return
        seconds = max([rank.begin_step() for rank in self._ranks])
        for rank in self._ranks:
            rank.start_copies(now, now + seconds)
        self._is_empty = not seconds
        self.end_time = max(now, self._next_decision()) if self._is_empty else now + seconds

    def wake(self, now: float) -> None:
        """Ends what is under way as early as an engine would, for a message that has come."""
        if self.end_time is None:
            return
        if (repeats := self._repeats) is not None:
            num_begun = math.ceil((now - repeats.start) / repeats.seconds_each)
            self._repeats = self._repeats_of(repeats.start, min(num_begun, repeats.num_steps))
            self.end_time = max(now, self._repeats.end)
        elif self._is_empty:
            self.end_time = now

    def end(self) -> Iterator[Output]:
        self.end_time = None
        for rank in self._ranks:
            if self._repeats is None:
                yield from rank.end_step()
            else:
                rank.repeat(self._repeats.num_steps)

    def _next_decision(self) -> float:
        return min(rank.next_decision() for rank in self._ranks)

    def _plan_repeats(self, now: float) -> _Repeats | None:
        if (most := min(rank.max_repeats() for rank in self._ranks)) < 1:
            return None
        if not (seconds := self._repeats_of(now, 1).seconds_each):
            return None
        num_steps = int(min(most, (self._next_decision() - now) / seconds))
        return self._repeats_of(now, num_steps) if num_steps > 0 else None

    def _repeats_of(self, start: float, num_steps: int) -> _Repeats:
        seconds = max(rank.repeat_seconds(num_steps) for rank in self._ranks)
        return _Repeats(start, seconds, num_steps)
