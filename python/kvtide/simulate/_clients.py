"""A client is the turns that it sends, each after the answer to the one before."""

import math
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_PAUSE_SECONDS = 600


class Turn(NamedTuple):
    num_tokens: int
    hashes: list[bytes]
    """The hash of each full block of the prompt, and then of the answer as far as it is known."""
    num_output_tokens: int
    pause: float = 0
    """The seconds from its answer to the client's next turn."""

    @property
    def final_length(self) -> int:
        return self.num_tokens + self.num_output_tokens


Client = Iterator[Turn]


class Patience(NamedTuple):
    """A client aborts a request that has no first token in time, and sends it again.

    Once its retries are spent the turn has failed, and the client goes on to its next.
    """

    timeout: float = math.inf
    retries: int = 2
    backoff: float = 0.5


ENDLESS_PATIENCE = Patience()


def random_pause(rng: random.Random, median: float) -> float:
    """Most of an agent's tools answer quickly, and a few take minutes."""
    return min(median * rng.lognormvariate(0, 1.5), max(median, MAX_PAUSE_SECONDS))


def with_random_pauses(turns: Iterable[Turn], median: float, seed: int) -> Client:
    rng = random.Random(seed)
    return (turn._replace(pause=random_pause(rng, median)) for turn in turns)


def arrivals(rate: float, seconds: float, seed: int) -> Iterator[float]:
    """The times of a Poisson process."""
    rng, time = random.Random(seed), 0.0
    while rate and (time := time + rng.expovariate(rate)) < seconds:
        yield time
