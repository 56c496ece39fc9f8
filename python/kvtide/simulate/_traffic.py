"""A trace as an engine can serve it, and the loads that play it."""

import statistics
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING

from kvtide.replay._requests import Span, Trace
from kvtide.simulate._clients import MAX_PAUSE_SECONDS, Patience, Turn
from kvtide.simulate._conversations import common_blocks, group_turns, in_laps, turns_of
from kvtide.simulate._engine import Engine
from kvtide.simulate._loads import Load, connect_arriving, connect_looping, conversing

if TYPE_CHECKING:
    from kvtide.simulate._node import Node

USUAL_PAUSE_SECONDS = 8


class Traffic:
    def __init__(self, trace: Trace, engine: Engine, median_pause: float | None) -> None:
        self.assumptions: list[str] = []
        self._turns, spans = self._servable(trace, engine)
        groups = group_turns(self._turns, engine.geometry.hash_size)
        self._median_pause = median_pause
        if median_pause is None and trace.recorded and len(groups) < len(self._turns):
            self._take_recorded_pauses(groups, spans)
        elif median_pause is None:
            self._median_pause = USUAL_PAUSE_SECONDS
        self.conversations = [[self._turns[index] for index in group] for group in groups]
        self._common = common_blocks(self.conversations)

    def _servable(self, trace: Trace, engine: Engine) -> tuple[list[Turn], list[Span]]:
        rows = list(zip(turns_of(trace, engine.geometry), trace.rows, strict=True))
        if num_unanswered := sum(not row.request.num_output_tokens for _, row in rows):
            if trace.recorded and num_unanswered < len(rows):
                rows = [(turn, row) for turn, row in rows if row.request.num_output_tokens]
                fate = "were aborted before their first token, and are left out"
            else:
                fate = "have no answer's length, and get one token. So throughput is overstated"
            self.assumptions.append(f"{num_unanswered:,} requests {fate}.")
        kept = [(turn, row.span) for turn, row in rows if engine.can_serve(turn.final_length)]
        if num_too_long := len(rows) - len(kept):
            if num_too_long > len(kept):
                raise ValueError(
                    f"{num_too_long:,} of the {len(rows):,} requests do not fit a rank's pool of "
                    f"{engine.pool_tokens:,} tokens. Give a larger --pool"
                )
            self.assumptions.append(f"{num_too_long:,} requests exceed the pool, and are left out.")
        return [turn for turn, _ in kept], [span for _, span in kept]

    def _take_recorded_pauses(self, groups: Sequence[list[int]], spans: Sequence[Span]) -> None:
        """A conversation's last turn has no pause of its own, and gets the others' median."""
        pauses = {
            index: min(max(spans[later].arrival - spans[index].end, 0) / 1000, MAX_PAUSE_SECONDS)
            for group in groups
            for index, later in pairwise(group)
        }
        median = statistics.median(pauses.values())
        self._turns = [
            turn._replace(pause=pauses.get(index, median)) for index, turn in enumerate(self._turns)
        ]

    @property
    def mean_context_tokens(self) -> float:
        return statistics.fmean(turn.final_length for turn in self._turns)

    def looping(self, num_clients: int, seconds: float, patience: Patience) -> Load:
        def connect(node: "Node") -> None:
            clients = conversing(self.conversations, self._common, num_clients, self._median_pause)
            connect_looping(node, clients, seconds, patience)

        return Load(num_clients, seconds, connect)

    def arriving(self, rate: float, seconds: float, patience: Patience) -> Load:
        def connect(node: "Node") -> None:
            turns = chain.from_iterable(in_laps([self._turns], self._common))
            connect_arriving(node, turns, rate, seconds, patience)

        return Load(rate, seconds, connect)

    def describe_looping(self) -> str:
        pause = "as long as in the recording"
        if self._median_pause is not None:
            pause = f"for a median of {self._median_pause:g} s"
        return (
            f"A client takes the next of {len(self.conversations):,} conversations, waits for each "
            f"answer, and then pauses {pause} (--pause). They repeat with new contents."
        )

    def describe_arriving(self) -> str:
        return (
            "Requests arrive at random times in the trace's order, and wait for no answer. The "
            "trace repeats with new contents."
        )
