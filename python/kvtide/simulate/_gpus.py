"""What a step of a model costs on a named GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvtide.simulate._costs import Attention, StepCosts

_GIB = 1 << 30


class AttentionShape(NamedTuple):
    """All the layers of a model that look back equally far."""

    flops_per_pair: float
    bytes_per_token: float
    window: float = math.inf


class Shape(NamedTuple):
    """What a model gives a GPU to compute and to read."""

    flops_per_token: float
    weight_bytes: float
    """All the weights, with the experts."""
    attention: Sequence[AttentionShape]
    computes_in_8_bits: bool = False
    expert_bytes: float = 0
    routed_share: float = 0
    state_bytes: float = 0
    num_kv_heads: int = 1
    """Past this many GPUs, tensor parallelism keeps copies of the cache."""
    has_sparse_attention: bool = False

    def spread_over(self, num_ranks: int) -> "Shape":
        """One rank's part, where each has some of the experts and all ranks' tokens reach them."""
        own_experts = self.expert_bytes / num_ranks
        return self._replace(
            weight_bytes=self.weight_bytes - self.expert_bytes + own_experts,
            expert_bytes=own_experts,
            routed_share=1 - (1 - self.routed_share) ** num_ranks,
        )


class Gpu(NamedTuple):
    """The rates that a GPU reaches in service, in operations or bytes a second."""

    memory_bytes: float
    linear_flops: float
    linear_flops_in_8_bits: float
    attention_flops: float
    weight_bandwidth: float
    kv_bandwidth: float
    link_bandwidth: float
    """Between host and device."""

    def costs(self, shape: Shape) -> StepCosts:
        flops = self.linear_flops_in_8_bits if shape.computes_in_8_bits else self.linear_flops
        return StepCosts(
            per_token=shape.flops_per_token / flops,
            weights=(shape.weight_bytes - shape.expert_bytes) / self.weight_bandwidth,
            attention=[
                Attention(per_pair / self.attention_flops, per_token / self.kv_bandwidth, window)
                for per_pair, per_token, window in shape.attention
            ],
            experts=shape.expert_bytes / self.weight_bandwidth,
            routed_share=shape.routed_share,
            # A step reads each request's recurrent states, and writes them back.
            per_request=2 * shape.state_bytes / self.kv_bandwidth,
        )

    def times(self, count: int) -> "Gpu":
        """Several of these under tensor parallelism, with no time lost between them."""
        return Gpu(*(count * rate for rate in self))


# These rates are measured ones. docs/benchmarks.md gives their sources.
H100 = Gpu(79.6 * _GIB, 725e12, 1200e12, 675e12, 2.4e12, 2.65e12, 38e9)


def _scaled(gib: float, tflops: float, tflops_in_8_bits: float, tb_s: float, pcie: int) -> Gpu:
    """A GPU that reaches the same shares of its data sheet's peaks as the H100 does of its own."""
    arithmetic, memory = tflops / 989, tb_s / 3.35
    return Gpu(
        gib * _GIB,
        H100.linear_flops * arithmetic,
        max(H100.linear_flops_in_8_bits * tflops_in_8_bits / 1979, H100.linear_flops * arithmetic),
        H100.attention_flops * arithmetic,
        H100.weight_bandwidth * memory,
        H100.kv_bandwidth * memory,
        H100.link_bandwidth * 2 ** (pcie - 5),
    )


GPUS = {
    "A100": _scaled(80, 312, 0, 2.04, pcie=4),
    "L40S": _scaled(45, 362, 733, 0.864, pcie=4),
    "H100": H100,
    "H200": _scaled(140, 989, 1979, 4.8, pcie=5),
    "B200": _scaled(179, 2250, 4500, 7.7, pcie=5),
}

# With its weights and KV cache in 8 bits. It has 64 layers, each with 64 heads of 128.
QWEN3_32B = Shape(64e9, 32.8e9, [AttentionShape(4 * 64 * 64 * 128, 128 << 10)], True)
