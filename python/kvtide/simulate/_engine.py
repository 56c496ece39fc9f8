"""What a node is made of: ranks, each with its step costs, its pool and its scheduler's limits."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from kvtide.replay._geometry import Geometry
from kvtide.replay._requests import TOKENS_PER_ID
from kvtide.simulate._costs import StepCosts
from kvtide.simulate._gpus import H100, QWEN3_32B

MAX_MODEL_LEN = 1 << 18
MAX_NUM_SEQS = 256
NVME_BANDWIDTH = 6e9


@dataclass(frozen=True)
class Engine:
    costs: StepCosts
    geometry: Geometry
    num_blocks: int
    link_bandwidth: float = H100.link_bandwidth
    """The bytes a second between host and device."""
    max_num_seqs: int = MAX_NUM_SEQS
    max_model_len: int = MAX_MODEL_LEN

    @classmethod
    def dense(
        cls, costs: StepCosts, pool_tokens: int, token_bytes: int, block_size: int = TOKENS_PER_ID
    ) -> Self:
        geometry = replace(Geometry.dense(block_size), block_bytes=block_size * token_bytes)
        return cls(costs, geometry, pool_tokens // block_size)

    @property
    def block_bytes(self) -> int:
        assert self.geometry.block_bytes is not None, "a simulation always knows its model"
        return self.geometry.block_bytes

    @property
    def pool_tokens(self) -> int:
        return self.geometry.tokens_in(self.num_blocks)

    def can_serve(self, num_tokens: int) -> bool:
        """Whether a request of this length can run at all. One block of the pool is never used."""
        fits = self.geometry.blocks_held(num_tokens) < self.num_blocks
        return fits and num_tokens < self.max_model_len


class Hardware(NamedTuple):
    engine: Engine
    num_ranks: int = 1
    lockstep: bool = False
    host_bytes: int = 0
    """For each rank."""
    disk_bytes: int = 0
    """For all ranks together."""
    disk_bandwidth: float = NVME_BANDWIDTH


QWEN3_32B_ON_H100 = Engine.dense(H100.costs(QWEN3_32B), 300_000, token_bytes=128 << 10)
