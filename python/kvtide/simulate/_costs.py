"""The time that a step takes.

Each part of a step is bound by arithmetic or by memory, whichever is slower (a roofline model):

```text
seconds = per_step + per_request * requests
        + max(per_token * tokens, weights + experts * the share of them that the tokens reach)
        + for each request's chunk, max(per_pair * query-key pairs, per_read * tokens of context)
```
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Attention(NamedTuple):
    """The cost in seconds of all the layers that look back equally far."""

    per_pair: float
    per_read: float
    window: float = math.inf


@dataclass(frozen=True)
class StepCosts:
    """All but `routed_share` are in seconds."""

    per_token: float
    weights: float
    """The time to read the weights that every token needs."""
    attention: Sequence[Attention]
    experts: float = 0
    """The time to read all routed experts."""
    routed_share: float = 0
    """The share of those experts to which one token goes."""
    per_step: float = 0
    per_request: float = 0

    def seconds(self, chunks: Sequence[range]) -> float:
        """The time for a step. Each chunk has the positions that it computes of one request."""
        num_tokens = sum(map(len, chunks))
        reading = self.weights + self.experts * (1 - (1 - self.routed_share) ** num_tokens)
        seconds = self.per_step + self.per_request * len(chunks)
        seconds += max(self.per_token * num_tokens, reading)
        for per_pair, per_read, window in self.attention:
            for chunk in chunks:
                num_pairs = len(chunk) * min((chunk.start + chunk.stop) / 2, window)
                num_read = min(chunk.stop, window + len(chunk))
                seconds += max(per_pair * num_pairs, per_read * num_read)
        return seconds
