"""What the clients of a simulation saw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# Throughputs within this share of the highest count as tied.
_TIE = 0.02


@dataclass
class Results:
    seconds: float = 0.0
    num_answered: int = 0
    num_timeouts: int = 0
    num_failed: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)
    """The time from each turn's first attempt to its first token, its failure, or the run's end."""

    @property
    def per_minute(self) -> float:
        return 60 * self.num_answered / self.seconds

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / max(self.prompt_tokens, 1)

    def ttft(self, percentile: float) -> float:
        return float(np.percentile(self.first_token_seconds or [math.nan], percentile))


class Outcome(NamedTuple):
    """The results of one setup under one load."""

    level: float
    label: str
    tuning: str
    total: Results
    by_class: dict[str, Results]


def best_of(outcomes: Sequence[Outcome]) -> Outcome:
    """The highest throughput wins. The p90 wait breaks a tie, as when all arrivals are served."""
    highest = max(outcome.total.per_minute for outcome in outcomes)
    tied = (outcome for outcome in outcomes if outcome.total.per_minute >= (1 - _TIE) * highest)
    return min(tied, key=lambda outcome: outcome.total.ttft(90))
