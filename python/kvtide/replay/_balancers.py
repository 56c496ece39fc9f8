"""What gives each request its rank, where a replay has several."""

from abc import ABC, abstractmethod

from kvtide.replay._prompts import TracePrompt


class Balancer(ABC):
    """It is told only what a front end knows. Times are in seconds, and never go back."""

    @abstractmethod
    def choose(self, name: str, prompt: TracePrompt, now: float) -> int: ...

    def on_first_token(self, name: str, num_hit: int) -> None:  # noqa: B027
        pass

    def on_end(self, name: str, prompt: TracePrompt, now: float) -> None:  # noqa: B027
        pass


class OneRank(Balancer):
    def choose(self, name: str, prompt: TracePrompt, now: float) -> int:
        return 0


class AsRecorded(Balancer):
    def choose(self, name: str, prompt: TracePrompt, now: float) -> int:
        return prompt.rank


class Stock(Balancer):
    """vLLM's rule: the rank with the fewest requests in flight, and each in turn among equals."""

    def __init__(self, num_ranks: int) -> None:
        self._loads, self._first = [0] * num_ranks, 0
        self._ranks: dict[str, int] = {}

    def choose(self, name: str, prompt: TracePrompt, now: float) -> int:
        loads = self._loads
        order = [*range(self._first, len(loads)), *range(self._first)]
        rank: int = min(order, key=loads.__getitem__)
        self._ranks[name] = rank
        loads[rank] += 1
        self._first = (self._first + 1) % len(loads)
        return rank

    def on_end(self, name: str, prompt: TracePrompt, now: float) -> None:
        self._loads[self._ranks.pop(name)] -= 1


class Adaptive(Balancer):
    """kvtide's own placement. `tiers` are the tokens that each of a rank's tiers holds."""

    def __init__(self, num_ranks: int, tiers: tuple[int, int, int], hash_size: int) -> None:
        # It needs numpy, which would slow the start of every other replay.
        from kvtide._placement import Capacity, Placement, Prompt

        self._placement, self._hash_size = Placement(num_ranks), hash_size
        self._prompt_of = Prompt.of_hashes
        for rank in range(num_ranks):
            self._placement.describe(rank, Capacity(*tiers))

    def choose(self, name: str, prompt: TracePrompt, now: float) -> int:
        seen = self._prompt_of(prompt.hashes, self._hash_size, prompt.length)
        return self._placement.place(name, seen, now).rank

    def on_first_token(self, name: str, num_hit: int) -> None:
        self._placement.on_first_token(name, num_hit)

    def on_end(self, name: str, prompt: TracePrompt, now: float) -> None:
        context = self._prompt_of(prompt.hashes, self._hash_size, prompt.final_length)
        self._placement.on_end(name, now, prompt.num_decoded + 1, context)
