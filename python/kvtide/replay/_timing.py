"""Which requests run at once, where a trace does not say.

Time is counted in steps here: a request takes one for its prompt, and one for each output token.
"""

import heapq
from collections.abc import Iterable, Sequence

from kvtide.replay._requests import Row, Span

# With a single client, every turn would hit the one before, whatever the pool or the policy.
_USUAL_CLIENTS = 16


def in_order(
    rows: Sequence[Row], tokens_per_id: int, concurrency: int | None
) -> tuple[list[Row], str]:
    """Starts requests in their order, as soon as there is a slot. Also says what it assumed.

    A request that continues an earlier one waits for that one's answer, as its client did.
    """
    slots, start, timed = [0.0] * (concurrency or 1), 0.0, []
    # Maps a prefix to the latest request whose known tokens end there: its end time and length.
    turns: dict[bytes, tuple[float, int]] = {}
    for row in rows:
        length, num_output, prefixes = row.request
        start = max(start, slots[0])
        if len(slots) > 1:
            earlier = filter(None, map(turns.get, prefixes))
            start = max([start, *(end for end, whole in earlier if whole < length)])
        end = start + 1 + num_output
        heapq.heapreplace(slots, end)
        if num_output and (depth := row.num_known_tokens // tokens_per_id):
            turns[prefixes[depth - 1]] = end, length + num_output
        timed.append(row._replace(span=Span(start, start, end)))
    how_many = "one at a time" if len(slots) == 1 else f"up to {len(slots):,} at a time"
    return timed, f"Requests run in order, {how_many} (--concurrency)."


def turn_by_turn(rows: Iterable[Row]) -> list[Row]:
    """One conversation, whose client sends each turn as soon as it has the last answer."""
    start, timed = 0, []
    for row in rows:
        end = start + 1 + row.request.num_output_tokens
        timed.append(row._replace(span=Span(start, start, end)))
        start = end
    return timed


def by_clients(
    conversations: Sequence[Sequence[Row]], concurrency: int | None
) -> tuple[list[Row], str]:
    """Gives each conversation to the first client that is free. Also says what it assumed.

    The spans of a conversation's rows count from its start.
    """
    clients, timed = [0.0] * (concurrency or _USUAL_CLIENTS), []
    for conversation in filter(None, conversations):
        offset = clients[0]
        timed += [row._replace(span=Span(*(offset + t for t in row.span))) for row in conversation]
        heapq.heapreplace(clients, offset + max(row.span.end for row in conversation))
    timed.sort(key=lambda row: row.span.start)
    return timed, f"Conversations run in order, up to {len(clients):,} at a time (--concurrency)."
