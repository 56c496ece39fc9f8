"""One API server's view of the node: it places requests, and follows them to their end."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from kvtide._placement import costs, memory
from kvtide._placement.contexts import Contexts, key_to_pause_at
from kvtide._placement.costs import Capacity, Ranks, Traffic
from kvtide._placement.holdings import Holdings, Match, keys_to_stamp
from kvtide._placement.memory import Floats, Means
from kvtide._placement.prompts import Keys, Prompt

# A server that has been silent for this long is taken for dead, and its requests for ended.
_SILENT_SECONDS = 30.0
_PRIOR_TRAFFIC = Traffic(answer_tokens=256, reuse=0.5, next_turns=0.5)
_ANSWER_TOKENS, _REUSE, _NEXT_TURNS = range(3)
# What a rank is taken to have until it says.
_PRIOR_CAPACITY = Capacity(device_tokens=1 << 18)


class Choice(NamedTuple):
    rank: int
    outcome: Literal["new", "stayed", "moved"]
    """Whether the request is a conversation's next turn, and has the rank of the one before."""
    num_tokens_elsewhere: int
    """The longest prefix that another rank probably has."""


@dataclass
class _InFlight:
    rank: int
    version: float
    num_tokens: int
    keys: Keys
    pause_key: Keys
    load: Floats
    """Its part of the four loads in `Ranks`."""
    match: Match | None
    """Kept until the first token."""


class Placement:
    """The API servers of one node pass the same `buffer`: `size_of` bytes, which start as zeros.

    `max_ranks` is the most that `num_ranks` can become. Times are seconds on a common clock.
    """

    def __init__(
        self,
        max_ranks: int,
        buffer: Any = None,
        num_servers: int = 1,
        server: int = 0,
        in_lockstep: bool = False,
    ) -> None:
        self.num_ranks, self._server, self._in_lockstep = max_ranks, server, in_lockstep
        shared = memory.view(buffer, max_ranks, num_servers)
        self._holdings, self._contexts = Holdings(shared), Contexts(shared)
        self._capacities: Floats = shared["capacities"]
        self._versions: Floats = shared["versions"]
        self._loads: Floats = shared["loads"]
        self._heartbeats: Floats = shared["heartbeats"]
        self._traffic = Means(shared["traffic"], _PRIOR_TRAFFIC)
        self._in_flight: dict[Hashable, _InFlight] = {}
        self._first_of_equals = server
        self._loads[server] = 0
        self._capacities.T[self._capacities[0] == 0] = _PRIOR_CAPACITY

    # The ranks

    def describe(self, rank: int, capacity: Capacity, version: int = 0) -> None:
        """Takes a rank's report. Its `version`, below 2**53, changes when it loses its cache."""
        self._capacities[:, rank] = capacity._replace(device_tokens=max(capacity.device_tokens, 1))
        if version != self._versions[rank]:
            if self._versions[rank]:
                self._holdings.forget(rank)
                self._contexts.forget(rank)
            self._versions[rank] = version

    def heartbeat(self, now: float) -> None:
        """Tells the other servers that this one's requests are still in flight."""
        self._heartbeats[self._server] = now

    def _ranks(self, now: float) -> Ranks:
        self.heartbeat(now)
        loads = self._loads[self._heartbeats > now - _SILENT_SECONDS].sum(axis=0)
        rows = np.concatenate((self._capacities, loads, self._contexts.paused_tokens(now)[None]))
        return Ranks(*rows[:, : self.num_ranks])

    # A request's life

    def place(
        self, request_id: Hashable, prompt: Prompt, now: float, rank: int | None = None
    ) -> Choice:
        """Chooses a request's rank, or only takes note of it if `rank` is given."""
        self.on_end(request_id, now)
        ranks, length = self._ranks(now), prompt.num_tokens
        own_tokens = ranks.device_tokens + ranks.host_tokens
        match = self._holdings.match(prompt, own_tokens, ranks.shared_tokens.min())
        lineage = self._contexts.on_arrival(prompt, match, now)
        traffic = Traffic(*self._traffic.values.tolist())
        estimate = costs.estimate(length, match, lineage, ranks, traffic, self._in_lockstep)
        if rank is None:
            rank = self._cheapest(estimate.cost)

        keys = keys_to_stamp(prompt, match)
        self._holdings.stamp(keys, rank)
        self._traffic.observe(match.num_tokens / max(length, 1), _REUSE)
        self._traffic.observe(lineage.home is not None, _NEXT_TURNS)
        # Whole numbers add up exactly, so the loads return to zero.
        load = np.rint([1, length, estimate.memory_tokens[rank], estimate.prefill[rank]])
        self._loads[self._server, :, rank] += load
        self._in_flight[request_id] = _InFlight(
            rank, self._versions[rank], length, keys, key_to_pause_at(prompt), load, match
        )
        held = match.lengths @ (match.chances >= 0.5)
        held[rank] = 0
        if lineage.home is None:
            return Choice(rank, "new", int(held.max()))
        return Choice(rank, "stayed" if rank == lineage.home else "moved", int(held.max()))

    def on_first_token(self, request_id: Hashable, num_hit_tokens: int) -> None:
        """`num_hit_tokens` counts the hits of every tier."""
        if (request := self._in_flight.get(request_id)) is None or request.match is None:
            return
        if request.version == self._versions[request.rank]:
            self._holdings.learn(request.match, request.rank, num_hit_tokens)
        self._holdings.advance(request.rank, max(request.num_tokens - num_hit_tokens, 0))
        self._loads[self._server, -1, request.rank] -= request.load[-1]
        request.load[-1], request.match = 0, None

    def on_end(
        self,
        request_id: Hashable,
        now: float,
        num_output_tokens: int = 0,
        context: Prompt | None = None,
    ) -> None:
        """The request has finished or was aborted. `context` is its prompt with its answer."""
        if (request := self._in_flight.pop(request_id, None)) is None:
            return
        rank = request.rank
        self._loads[self._server, :, rank] -= request.load
        if num_output_tokens:
            self._traffic.observe(num_output_tokens, _ANSWER_TOKENS)
            self._holdings.advance(rank, num_output_tokens)
        # A request that ran across a change of weights has left nothing in the cache.
        if request.version == self._versions[rank]:
            answer = request.keys[:0] if context is None else keys_to_stamp(context)
            self._holdings.stamp(np.concatenate((request.keys, answer)), rank)
            self._contexts.pause(request.pause_key, request.num_tokens, rank, request.load[2], now)

    def _cheapest(self, cost: Floats) -> int:
        """Ties go to each rank in turn."""
        first = self._first_of_equals = (self._first_of_equals + 1) % len(cost)
        return (first + int(np.concatenate((cost[first:], cost[:first])).argmin())) % len(cost)
