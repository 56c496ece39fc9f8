"""The gated RMSNorm of the outputs, as an epilogue of the recurrence's kernel.

For each token and value head, with the output `o` and the gate `z`:

    y = o / sqrt(mean(o * o) + eps) * weight * activation(z)

For example, `o = (1, 7)` has a root mean square of 5. With weights of 1, no `eps` and a sigmoid
gate at `z = 0`, the result is `(0.1, 0.7)`.
"""

import triton
import triton.language as tl

from kvtide.kernels._checker import Checker, Strides
from kvtide.kernels._operands import FLOATS, GatedNorm, Shape


def norm_arguments(
    norm: GatedNorm | None, checker: Checker, shape: Shape, num_tokens: int
) -> tuple[Strides, float, bool] | tuple[None, None, None]:
    """Checks the norm's operands, and returns the gate's strides, `eps` and `is_silu`."""
    if norm is None:
        return None, None, None
    strides = checker.by_value_head("gate", norm.gate, FLOATS, num_tokens, shape.value_dim)
    checker.tensor("weight", norm.weight, FLOATS, shape.value_dim, is_dense=True)
    if norm.activation not in ("silu", "sigmoid"):
        raise ValueError(f"activation must be 'silu' or 'sigmoid', got {norm.activation!r}")
    return strides, float(norm.eps), norm.activation == "silu"


@triton.jit
def apply_norm(
    out: tl.tensor,
    out_strides: tl.tuple,
    gates: tl.tensor,
    gate_strides: tl.tuple,
    weight: tl.tensor,
    eps: tl.tensor,
    is_silu: tl.tensor,
    index: tl.tensor,
    span: tl.tuple,
    tiling: tl.constexpr,
) -> None:
    """Normalises, in place, the outputs that this program wrote for one row and one head."""
    start, stop, num_tokens = span
    positions = start + tl.arange(0, tiling.padded_row_length)[:, None]
    values = tl.arange(0, tiling.padded_value_dim)[None, :]
    tokens = positions if index is None else tl.load(index + positions, positions < stop, -1)
    has_value = values < tiling.value_dim
    exists = (positions < stop) & (tokens >= 0) & (tokens < num_tokens) & has_value
    tokens, wide_values = tokens.to(tl.int64), values.to(tl.int64)

    gates += tokens * gate_strides[0] + wide_values * gate_strides[3]
    gate = tl.load(gates, exists, 0.0).to(tl.float32)
    scale = tl.load(weight + values, has_value, 0.0).to(tl.float32)
    scale *= tl.sigmoid(gate) * tl.where(is_silu, gate, 1.0)

    places = out + tokens * out_strides[0] + wide_values * out_strides[3]
    tl.debug_barrier()  # Every thread has written its outputs.
    outputs = tl.load(places, exists, 0.0).to(tl.float32)
    mean_square = tl.sum(outputs * outputs, 1, keep_dims=True) / tiling.value_dim
    tl.debug_barrier()  # Every thread has read the outputs that are overwritten below.
    tl.store(places, outputs * tl.rsqrt(mean_square + eps) * scale, exists)
