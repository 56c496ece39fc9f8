"""kvtide's placement as a simulation's balancer."""

from typing import TYPE_CHECKING

from kvtide._placement import Placement, Prompt
from kvtide.simulate._balancers import Balancer
from kvtide.simulate._clients import Turn
from kvtide.vllm._placement.reports import capacity_of

if TYPE_CHECKING:
    from kvtide.simulate._node import Node


class KvtidePlacement(Balancer):
    """The real code, told what a real front end is told. One object stands for all API servers."""

    def __init__(self, node: "Node") -> None:
        super().__init__(node)
        self._block_size = node.engine.geometry.hash_size
        self.placement = Placement(len(node.ranks), in_lockstep=node.in_lockstep)
        for index, rank in enumerate(node.ranks):
            self.placement.describe(index, capacity_of(rank.scheduler))

    def choose(self, name: str, turn: Turn) -> int:
        prompt = Prompt.of_hashes(turn.hashes, self._block_size, turn.num_tokens)
        return self.placement.place(name, prompt, self.node.now).rank

    def on_first_token(self, name: str, rank: int, num_hit_tokens: int) -> None:
        self.placement.on_first_token(name, num_hit_tokens)

    def on_end(self, name: str, rank: int, turn: Turn, is_answered: bool) -> None:
        num_output = turn.num_output_tokens if is_answered else 0
        context = Prompt.of_hashes(turn.hashes, self._block_size, turn.num_tokens + num_output)
        self.placement.on_end(name, self.node.now, num_output, context)
