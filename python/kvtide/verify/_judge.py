"""Whether kvtide's logprobs are stock's.

Stock does not generate its own answer to compare with. It scores kvtide's, token by token (teacher
forcing). So both see the same context at every position, and a near-tie that falls the other way
neither fails a row nor ends the comparison.

    tolerance = max(4 * noise, the dtype's floor)

With a noise of 0.03 in bfloat16, a row passes if no logprob differs by more than 0.12.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvtide.verify._messages import Answer, Calibrated

# The noise is the largest of a few hundred differences. A correct row's largest can exceed it.
_MARGIN = 4
# The floors allow for rounding where stock happens to repeat itself exactly, as kvtide's kernels
# sum in another order. Each is its format's rounding step for a logit between 8 and 16.
_FLOORS = {"bfloat16": 2**-4, "float16": 2**-7}
_FLOAT32_FLOOR = 2e-4


class Difference(NamedTuple):
    size: float
    request: int
    position: int


def largest_difference(
    answers: Sequence[Answer], scores: Sequence[Sequence[Sequence[float]]]
) -> Difference:
    """A NaN counts as infinite, as does a token that kvtide's own logprobs do not rank first."""
    return max(
        Difference(_at(answer, position, theirs), request, position)
        for request, (answer, rows) in enumerate(zip(answers, scores, strict=True))
        for position, (_, theirs) in enumerate(zip(answer.tokens, rows, strict=True))
    )


def _at(answer: Answer, position: int, theirs: Sequence[float]) -> float:
    ours, candidates = answer.logprobs[position], answer.candidates[position]
    sizes = [0.0 if a == b else abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    is_greedy = ours[candidates.index(answer.tokens[position])] == max(ours)
    return max(sizes) if is_greedy and not any(map(math.isnan, sizes)) else math.inf


def tolerance(calibration: Calibrated, dtype: str) -> float:
    return max(_MARGIN * calibration.noise, _FLOORS.get(dtype, _FLOAT32_FLOOR))


def why_blind(calibration: Calibrated, dtype: str) -> str | None:
    """The reason why a row within the tolerance would prove nothing, if there is one."""
    if math.inf in (calibration.noise, calibration.signal):
        return "stock's own logprobs are not finite"
    if calibration.signal > tolerance(calibration, dtype):
        return None
    return (
        f"a wrong cache would not show: it moves stock's logprobs by {calibration.signal:.2g}, "
        f"and stock differs from itself by {calibration.noise:.2g}. Try --dtype float32"
    )
