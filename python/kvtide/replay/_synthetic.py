"""The workload that stands in when there is no trace."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from kvtide.replay._requests import TOKENS_PER_ID, Prefixes, Request, Row, Trace
from kvtide.replay._timing import in_order

_SESSIONS_PER_SECOND = 2
_MAX_CONTEXT_TOKENS = 128_000


class _Kind(NamedTuple):
    """A kind of session. Lengths and pauses are log-normal about these medians."""

    weight: int
    system_tokens: int
    first_tokens: int
    turn_tokens: int
    pause_seconds: int
    chance_to_go_on: float


_KINDS = {
    "chat": _Kind(60, 1024, 1000, 700, 60, 0.6),
    "agent": _Kind(5, 8192, 3000, 1500, 10, 0.93),
    "document": _Kind(35, 512, 12_000, 300, 90, 0.1),
}


def synthetic_trace(num_requests: int = 5000, concurrency: int | None = None) -> Trace:
    """Chats, coding agents and questions about long documents, interleaved. Always the same."""
    rng, prefixes, start = random.Random(0), Prefixes(), 0.0
    timed: list[tuple[float, Request]] = []
    # Sessions past these would start too late to be among the first requests.
    for session in range(num_requests):
        start += rng.expovariate(_SESSIONS_PER_SECOND)
        timed += _session(rng, prefixes, session, start)
    timed.sort(key=lambda pair: pair[0])
    untimed = [Row(request, request.num_tokens) for _, request in timed[:num_requests]]
    rows, timing = in_order(untimed, TOKENS_PER_ID, concurrency)
    return Trace(rows, TOKENS_PER_ID, [timing])


def _session(
    rng: random.Random, prefixes: Prefixes, number: int, time: float
) -> Iterator[tuple[float, Request]]:
    (name,) = rng.choices(list(_KINDS), [kind.weight for kind in _KINDS.values()])
    kind = _KINDS[name]
    system = f"{name} {rng.randrange(4)}".encode()
    ids = [system] * (kind.system_tokens // TOKENS_PER_ID)
    length = kind.system_tokens + 1 + int(kind.first_tokens * rng.lognormvariate(0, 0.8))
    while length <= _MAX_CONTEXT_TOKENS:
        num_whole, rest = divmod(length, TOKENS_PER_ID)
        ids += [b"%d" % number] * (num_whole - len(ids))
        tail = [b"%d to %d" % (number, length)] if rest else []
        num_output = 1 + int(rng.expovariate(1 / 300))
        yield time, Request(length, num_output, prefixes.of(ids + tail))
        if rng.random() >= kind.chance_to_go_on:
            return
        time += kind.pause_seconds * rng.lognormvariate(0, 1)
        length += num_output + int(kind.turn_tokens * rng.lognormvariate(0, 0.8))
