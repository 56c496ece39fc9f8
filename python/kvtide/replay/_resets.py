"""What a recording's resets mean for its prefixes.

A block has the same id before and after a reset, so the ids of a server's ranks stay comparable
even if only one of them is reset. Replay must find no hit across a reset, though. So a prefix that
no rank has computed since its last reset gets a new name.

The exception is a prefix that the engine did hit. It came from a request that ran across the reset
and computed it again, or from a connector that was not reset.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvtide.replay._requests import Row, digest


class Reset(NamedTuple):
    time: float
    rank: int
    adapter: str | None
    """The adapter whose blocks went, or None if all blocks did."""


class Served(NamedTuple):
    row: Row
    num_hit: int
    adapter: str | None


def renamed(requests: Iterable[Served], resets: Iterable[Reset], unit: int) -> Iterator[Row]:
    """The rows of requests that are in order of start, with `unit` tokens for each prefix."""
    pending = deque(sorted(resets, key=lambda reset: reset.time))
    names: dict[bytes, bytes] = {}
    # For each adapter and rank, the prefixes that it has computed since its last reset.
    computed: dict[str | None, dict[int, set[bytes]]] = defaultdict(lambda: defaultdict(set))
    for row, num_hit, adapter in requests:
        while pending and pending[0].time <= row.span.start:
            reset = pending.popleft()
            for by_rank in [computed[reset.adapter]] if reset.adapter else computed.values():
                by_rank.pop(reset.rank, None)
        prefixes, by_rank = row.request.prefixes, computed[adapter]
        for number, prefix in enumerate(prefixes):
            if prefix not in names:
                names[prefix] = prefix
            elif number >= num_hit // unit and not any(prefix in has for has in by_rank.values()):
                names[prefix] = digest(names[prefix])
        by_rank[row.rank].update(prefixes)
        request = row.request._replace(prefixes=[names[prefix] for prefix in prefixes])
        yield row._replace(request=request)
