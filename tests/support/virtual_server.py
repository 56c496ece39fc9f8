"""The simulator's node as most tests want it: one rank on a slow GPU, with every step run."""

from dataclasses import replace

from kvtide.simulate._clients import Patience, Turn
from kvtide.simulate._engine import QWEN3_32B_ON_H100
from kvtide.simulate._gpus import H100, QWEN3_32B
from kvtide.simulate._node import Node

__all__ = ["BLOCK_SIZE", "Patience", "Turn", "VirtualServer"]

# Its prefills are slow enough that short runs reach overload.
_SLOW_GPU = H100._replace(
    linear_flops_in_8_bits=500e12,
    attention_flops=500e12,
    weight_bandwidth=2.8e12,
    kv_bandwidth=2.8e12,
)
SLOW_ENGINE = replace(QWEN3_32B_ON_H100, costs=_SLOW_GPU.costs(QWEN3_32B), link_bandwidth=50e9)
BLOCK_SIZE = SLOW_ENGINE.geometry.hash_size


class VirtualServer(Node):
    def __init__(self, backend, engine=SLOW_ENGINE, skips_repeats=False, **settings):
        super().__init__(backend, engine, skips_repeats=skips_repeats, **settings)

    @property
    def scheduler(self):
        return self.ranks[0].scheduler
