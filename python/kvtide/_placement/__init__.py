"""Placement: the data-parallel rank that a request goes to. It imports nothing of vLLM.

It knows what a front end knows: the prompts that it has sent, the hits that their answers
reported, and the size of each rank's tiers.

```text
prompts.py     a prompt's keys, by which a later prompt is found to share its prefix
holdings.py    the chance that a rank still has a prefix
contexts.py    the conversations that are between two turns, and the prefixes that many share
costs.py       the rule: what a request would cost on each rank
placement.py   a request's life, and the load of those in flight
memory.py      the fixed block of memory that all of this is kept in, which API servers share
```

Everything here is an estimate. A wrong one costs a hit, and can never change an answer.
"""

from kvtide._placement.costs import Capacity
from kvtide._placement.memory import size_of
from kvtide._placement.placement import Choice, Placement
from kvtide._placement.prompts import Prompt

__all__ = ["Capacity", "Choice", "Placement", "Prompt", "size_of"]
