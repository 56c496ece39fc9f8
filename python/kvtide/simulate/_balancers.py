"""The ways in which requests get their ranks."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from kvtide.simulate._clients import Turn

if TYPE_CHECKING:
    from kvtide.simulate._node import Node


class Balancer(ABC):
    """Chooses ranks by what a front end knows, so `choose` gets only the prompt's hashes."""

    def __init__(self, node: "Node") -> None:
        self.node = node

    @abstractmethod
    def choose(self, name: str, turn: Turn) -> int: ...

    def on_first_token(self, name: str, rank: int, num_hit_tokens: int) -> None:  # noqa: B027
        pass

    @abstractmethod
    def on_end(self, name: str, rank: int, turn: Turn, is_answered: bool) -> None:
        """The request is answered or aborted. This turn has its answer's hashes too."""


class _Rotation:
    """Breaks ties in favour of each rank in turn."""

    def __init__(self, num_ranks: int, first: int = 0) -> None:
        self._num_ranks, self._first = num_ranks, first

    def least(self, cost: Callable[[int], float | tuple[float, float]]) -> int:
        order = [(self._first + offset) % self._num_ranks for offset in range(self._num_ranks)]
        self._first += 1
        return min(order, key=cost)


class _ApiServer:
    def __init__(self, index: int, num_ranks: int) -> None:
        self.rotation = _Rotation(num_ranks, first=index)
        self.num_in_flight = Counter[int]()
        self.num_sent = Counter[int]()
        """The requests that it has sent to each rank since the latest counts came."""


class VllmBalancer(Balancer):
    """The rule of vLLM's `DPLBAsyncMPClient`, with its default of an API server for each rank.

    An API server knows its own requests, and takes the others to have as many. Besides, it has the
    ranks' counts, which are up to 100 ms old.
    """

    # Each waiting request counts this much more for the share of the pool in use past one half.
    _PENALTY = 6

    def __init__(self, node: "Node") -> None:
        super().__init__(node)
        num_ranks = len(node.ranks)
        self._servers = [_ApiServer(index, num_ranks) for index in range(num_ranks)]
        self._server_of: dict[str, _ApiServer] = {}
        self._counts = node.published_counts
        self._rng = random.Random(0)

    def choose(self, name: str, turn: Turn) -> int:
        if self._counts is not self.node.published_counts:
            self._counts = self.node.published_counts
            for server in self._servers:
                server.num_sent.clear()
        server = self._server_of[name] = self._rng.choice(self._servers)
        rank = server.rotation.least(lambda rank: self._score(server, rank))
        server.num_in_flight[rank] += 1
        server.num_sent[rank] += 1
        return rank

    def _score(self, server: _ApiServer, rank: int) -> float:
        num_running, num_waiting, usage = self._counts[rank]
        num_waiting += len(self._servers) * server.num_sent[rank]
        load = max(len(self._servers) * server.num_in_flight[rank], num_running + num_waiting)
        return load + self._PENALTY * num_waiting * max(usage - 0.5, 0)

    def on_end(self, name: str, rank: int, turn: Turn, is_answered: bool) -> None:
        self._server_of.pop(name).num_in_flight[rank] -= 1


class PrefixRouter(Balancer):
    """The policy `cache_aware` of vllm-router and SGLang's router, with their defaults.

    A prompt goes where the longest part of it has gone before, unless that part is short or the
    loads are far apart. The router does not know of evictions.
    """

    _MIN_SHARE = 0.3
    # The loads are far apart if they differ by both of these.
    _MAX_DIFFERENCE, _MAX_RATIO = 64, 1.5

    def __init__(self, node: "Node") -> None:
        super().__init__(node)
        self._sent = [set[bytes]() for _ in node.ranks]
        self._loads = [0] * len(node.ranks)
        self._rotation = _Rotation(len(node.ranks))

    def choose(self, name: str, turn: Turn) -> int:
        matches, loads = [_num_matching(turn.hashes, sent) for sent in self._sent], self._loads
        limit = max(min(loads) + self._MAX_DIFFERENCE, min(loads) * self._MAX_RATIO)
        follows = max(loads) <= limit and max(matches) > self._MIN_SHARE * len(turn.hashes)
        rank = self._rotation.least(lambda rank: (-matches[rank] if follows else 0, loads[rank]))
        self._sent[rank].update(turn.hashes)
        loads[rank] += 1
        return rank

    def on_end(self, name: str, rank: int, turn: Turn, is_answered: bool) -> None:
        self._loads[rank] -= 1


def _num_matching(hashes: Sequence[bytes], sent: set[bytes]) -> int:
    return len(list(takewhile(sent.__contains__, hashes)))
