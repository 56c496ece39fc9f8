"""The rule: a request goes where its own time, plus the time that it takes from others, is least.

```text
cost = its prefill and loads, times the requests that they delay there and on the node
     + the prefill queued there
     + its decode, and what that adds to the others'
     + its wait for room on the device
     + the live contexts that it crowds, and those that it pushes out of the rank's tiers
```

The unit is the time to compute one token of a short prompt. The ratios below are those of dense
models of 8 to 70 billion parameters on an H100. They only have to put ranks in order.

For example, an agent's 60,000 tokens cost 115,000 to compute again, so it stays on its rank unless
far more than that is queued there, or the rank's contexts no longer fit. A system prompt of 2,000
tokens is computed on a second rank once enough conversations have begun with it, since they
split that cost.

Ranks in lockstep all wait for the longest prefill. One that fits beside it delays nobody, so they
compute a new system prompt together, and are not stalled by it once for each rank. This does not
count for a conversation's next turn, which would leave its history behind on every rank.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from kvtide._placement.contexts import Lineage
from kvtide._placement.holdings import Match
from kvtide._placement.memory import Floats

Tokens = TypeVar("Tokens", float, Floats)

# The context at which attention costs as much as the rest of the model.
_LONG_CONTEXT = 32_768
# To load a token from the host, and from the tier that all ranks share.
_HOST_LOAD, _SHARED_LOAD = 0.05, 0.3
# In a step of decodes: to read the weights, to read one token of context, and to add one request.
_READ_WEIGHTS, _READ_TOKEN, _DECODE_TOKEN = 200, 1 / 1250, 0.5

# A prefill delays its own request, and about one that has yet to come.
_DELAYED = 2
# A prefill also stalls each request on its rank. A weight of 1 would herd long prompts together.
_STALLED = 0.25
# Work that another rank would be spared delays later requests too, the more the busier the node.
_KNOCK_ON = 5
# The share of a rank's memory that live contexts can fill before some are evicted.
_FULL = 0.9
# The times that a context which does not fit will be computed again.
_RECOMPUTES = 2
# What each live token on a rank will cost a newcomer, for each turn that it may take.
_CROWDING_PER_TURN, _MAX_TURNS = 0.25, 20
# The same on an idle node, where no load would spread the newcomers.
_IDLE_CROWDING = 0.5
# The least gain for which a turn leaves its rank. Smaller differences are gone in a step or two.
_CLEAR_GAIN = 4096


class Capacity(NamedTuple):
    """The tokens of context that each of a rank's tiers can hold, and its largest batch."""

    device_tokens: int
    host_tokens: int = 0
    shared_tokens: int = 0
    """The size of a tier that all ranks read, such as a disk."""
    max_requests: int = 256


class Ranks(NamedTuple):
    """Each field has a number for each rank. The first four are a `Capacity`'s."""

    device_tokens: Floats
    host_tokens: Floats
    shared_tokens: Floats
    max_requests: Floats
    num_requests: Floats
    """The requests in flight."""
    context_tokens: Floats
    """Their lengths, which every step reads."""
    memory_tokens: Floats
    """Their memory, which is less where they share a prefix."""
    queued: Floats
    """The cost of the prefills of those that have no first token yet."""
    paused_tokens: Floats


class Traffic(NamedTuple):
    """Moving averages over the node's requests."""

    answer_tokens: float
    reuse: float
    """The share of a prompt that the node has usually seen before."""
    next_turns: float
    """The share of requests that continue a conversation."""


class Estimate(NamedTuple):
    """For each rank."""

    cost: Floats
    prefill: Floats
    memory_tokens: Floats
    """The request's part of the memory that its context takes."""


def prefill_cost(start: Tokens, end: Tokens) -> Tokens:
    return (end - start) * (1 + (start + end) / (2 * _LONG_CONTEXT))


def estimate(
    num_tokens: int,
    match: Match,
    lineage: Lineage,
    ranks: Ranks,
    traffic: Traffic,
    in_lockstep: bool,
) -> Estimate:
    lengths, chances, answer = match.lengths, match.chances, traffic.answer_tokens
    computing, shared = prefill_cost(match.starts, match.ends), match.shared_chances
    missing = shared * _SHARED_LOAD * lengths + (1 - shared) * computing
    loading = _HOST_LOAD * lengths[:, None] * (match.ages > ranks.device_tokens)
    spans = chances * loading + (1 - chances) * missing[:, None]
    unseen = prefill_cost(float(match.num_tokens), float(num_tokens))
    prefill = spans.sum(axis=0) + unseen
    # A copy of a shared prefix also serves those who come later, so they pay their part.
    own = prefill if lineage.home is not None else (1 / lineage.num_users) @ spans + unseen
    if in_lockstep and lineage.home is None:
        own = np.maximum(own - (ranks.queued.max() - ranks.queued), 0)

    shares = np.minimum(np.maximum(chances.sum(axis=1), 1) / lineage.num_users, 1)
    memory = num_tokens + answer - (lengths * (1 - shares)) @ chances
    busy = ranks.num_requests.mean()
    cost = own * (_DELAYED + _STALLED * ranks.num_requests + _KNOCK_ON * busy) + ranks.queued
    cost += _decode(num_tokens, ranks, answer) + _wait_for_room(memory, ranks, answer)
    live = ranks.memory_tokens + traffic.reuse * ranks.paused_tokens
    cost += traffic.reuse * _overflow(num_tokens, memory, live, ranks)
    if lineage.home is None:
        num_turns = traffic.next_turns / max(1 - traffic.next_turns, 1 / _MAX_TURNS)
        cost += (
            traffic.reuse * (_CROWDING_PER_TURN * num_turns + _IDLE_CROWDING / (1 + busy)) * live
        )
    elif lineage.home < len(cost) and len(chances):
        cost[lineage.home] -= _CLEAR_GAIN * chances[:, lineage.home].mean()
    return Estimate(cost, prefill, memory)


def _decode(num_tokens: int, ranks: Ranks, answer_tokens: float) -> Floats:
    # On average the others are half done.
    reads = ranks.context_tokens + num_tokens * ranks.num_requests / 2
    return answer_tokens * (_READ_TOKEN * reads + _DECODE_TOKEN * ranks.num_requests)


def _wait_for_room(memory: Floats, ranks: Ranks, answer_tokens: float) -> Floats:
    fill = (ranks.memory_tokens + memory) / ranks.device_tokens
    num_batches = np.maximum(fill, (ranks.num_requests + 1) / ranks.max_requests)
    batch = answer_tokens * (_READ_WEIGHTS + _READ_TOKEN * ranks.device_tokens)
    num_ahead: Floats = np.maximum(num_batches - 1, 0)
    return _DELAYED * batch * num_ahead


def _overflow(num_tokens: int, memory: Floats, live: Floats, ranks: Ranks) -> Floats:
    room = _FULL * (ranks.device_tokens + ranks.host_tokens)
    overflow = np.clip(live + memory - room, 0, memory)
    per_token = prefill_cost(0.0, float(num_tokens)) / max(num_tokens, 1)
    return _RECOMPUTES * per_token * overflow
