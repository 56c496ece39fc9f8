"""Step costs from the steps that a recording has timed, by non-negative least squares.

```text
seconds = per_step + per_request * requests + per_token * max(tokens, knee)
        + per_pair * query-key pairs + per_read * tokens of context
```

Below the knee a step only waits for the weights. Noise grows with a step's time, so each step's
error counts relative to its predicted time, and the fit is repeated with the new predictions.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.replay._requests import Step
from kvtide.simulate._costs import Attention, StepCosts

_Array = NDArray[np.float64]

MIN_STEPS = 20
_KNEES = [0, *(round(2 ** (power / 2)) for power in range(6, 21))]
_NUM_ROUNDS = 4
# A step that took this many times its prediction was compiling or paused, and is left out.
_OUTLIER = 10
# A further term or a knee must cut the squared error to this share. So where the steps cannot tell
# two terms apart, as when each has one request, the earlier term gets their time.
_WORTH_A_TERM = 0.99


class Fit(NamedTuple):
    costs: StepCosts
    median_error: float
    """How far a step's time is from its prediction, as a share of that."""


class _Solution(NamedTuple):
    squared_error: float
    rates: _Array
    knee: int


def fit_costs(steps: Sequence[Step]) -> Fit:
    seconds, *sizes = np.array(steps, dtype=float).T
    seconds = np.maximum(seconds, 1e-6)
    predicted = seconds
    for _ in range(_NUM_ROUNDS):
        weights = (seconds < _OUTLIER * predicted) / predicted
        best = _Solution(np.inf, np.zeros(5), 0)
        for solution in _solutions(sizes, seconds, weights):
            if solution.squared_error < _WORTH_A_TERM * best.squared_error:
                best = solution
        predicted = np.maximum(_terms(sizes, best.knee) @ best.rates, 1e-6)
    per_step, per_token, per_pair, per_read, per_request = map(float, best.rates)
    costs = StepCosts(
        per_token,
        weights=per_token * best.knee,
        attention=[Attention(per_pair, 0), Attention(0, per_read)],
        per_step=per_step,
        per_request=per_request,
    )
    return Fit(costs, float(np.median(abs(seconds / predicted - 1))))


def _terms(sizes: Sequence[_Array], knee: int) -> _Array:
    requests, tokens, pairs, context = sizes
    ones = np.ones_like(tokens)
    return np.column_stack([ones, np.maximum(tokens, knee), pairs, context, requests])


def _solutions(sizes: Sequence[_Array], seconds: _Array, weights: _Array) -> Iterator[_Solution]:
    """The fit with each knee and each set of terms, the simplest first, if no rate is negative."""
    for knee in _KNEES:
        # The triangle of a QR decomposition has the same fits as the steps, in six rows.
        weighted = np.column_stack([_terms(sizes, knee), seconds]) * weights[:, None]
        triangle = np.asarray(np.linalg.qr(weighted, mode="r"))
        terms, target = triangle[:, :-1], triangle[:, -1]
        for num_terms in range(1, 6):
            for chosen in map(list, combinations(range(5), num_terms)):
                rates = np.zeros(5)
                rates[chosen] = np.linalg.lstsq(terms[:, chosen], target, rcond=None)[0]
                if rates.min() >= 0:
                    # The constant keeps rounding errors from choosing among exact fits.
                    error = float(np.sum((terms @ rates - target) ** 2)) + 1e-9
                    yield _Solution(error, rates, knee)
