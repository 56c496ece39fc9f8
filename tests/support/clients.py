"""Clients for a virtual server: those that wait for each answer, and independent arrivals."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, cycle

from kvtide.replay._trace import Request, digest
from support.virtual_server import BLOCK_SIZE, Client, Turn

_MAX_PAUSE_SECONDS = 600


def generated_agent(seed: int, median_pause: float = 8) -> Client:
    """A coding agent. Its context starts near 30,000 tokens, and grows for 20 to 60 turns."""
    rng = random.Random(seed)
    for task in count():
        length = round(30_000 * rng.lognormvariate(0, 0.3))
        for _ in range(rng.randint(20, 60)):
            blocks = range(length // BLOCK_SIZE)
            hashes = [digest(b"%d %d %d" % (seed, task, it)) for it in blocks]
            num_output = 1 + round(rng.expovariate(1 / 300))
            yield Turn(length, hashes, num_output, _pause(rng, median_pause))
            length = min(length + num_output + round(1500 * rng.lognormvariate(0, 1)), 200_000)


def traced_client(conversations: Iterator[list[Request]], seed: int, median_pause: float) -> Client:
    """A client that takes its conversations from an iterator that it shares with the others."""
    rng = random.Random(seed)
    for conversation in conversations:
        for turn in turns_of(conversation):
            yield turn._replace(pause=_pause(rng, median_pause))


def unrelated_prompts(name: str, num_tokens: int, num_output_tokens: int = 200) -> Client:
    """Prompts that share nothing, with no pause between them, as a batch job sends."""
    for number in count():
        blocks = range(num_tokens // BLOCK_SIZE)
        hashes = [digest(f"{name} {number} {block}".encode()) for block in blocks]
        yield Turn(num_tokens, hashes, num_output_tokens, 0)


def turns_of(requests: Iterable[Request]) -> Client:
    for length, num_output, prefixes in requests:
        yield Turn(length, prefixes[: length // BLOCK_SIZE], max(num_output, 1), 0)


def arrivals(
    turns: Client, rate: float, seconds: float, seed: int
) -> Iterator[tuple[float, Client]]:
    """A Poisson process. Each turn has a client of its own, so none waits for another."""
    rng, time = random.Random(seed), 0.0
    for turn in turns if rate else ():
        if (time := time + rng.expovariate(rate)) >= seconds:
            return
        yield time, iter([turn])


def conversations_in(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """A trace's conversations, over and over with new contents.

    A request continues the latest one of which it has the first three quarters.
    """
    conversations: list[list[Request]] = []
    by_prefix: dict[bytes, list[Request]] = {}
    for request in requests:
        known = (by_prefix.pop(it) for it in reversed(request.prefixes) if it in by_prefix)
        if (conversation := next(known, None)) is None:
            conversations.append(conversation := [])
        conversation.append(request)
        if len(request.prefixes) >= 4:
            by_prefix[request.prefixes[len(request.prefixes) * 3 // 4 - 1]] = conversation
    for number, conversation in enumerate(cycle(conversations)):
        lap = b"%d" % (number // len(conversations))
        yield [it._replace(prefixes=[digest(lap + p) for p in it.prefixes]) for it in conversation]


def _pause(rng: random.Random, median: float) -> float:
    return min(median * rng.lognormvariate(0, 1.5), _MAX_PAUSE_SECONDS)
