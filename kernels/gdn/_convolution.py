"""The depthwise causal conv1d before the recurrence, with a rollback of rejected drafts.

For each channel, with the weights `w` and the inputs `x`:

    y[t] = silu(w[0] * x[t - 3] + w[1] * x[t - 2] + w[2] * x[t - 1] + w[3] * x[t])

A conv state holds the three inputs that end with the step's first token, and then the drafts'. The
next step starts to read at the number of accepted drafts. For example, after the token x5 and the
drafts x6 to x8, the state is `[x3 x4 x5 x6 x7 x8]`. If two are accepted, it reads `[x5 x6 x7]`.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvtide.kernels._launch import Plan
from kvtide.kernels._operands import FLOATS, HISTORY, Rows, Tokens
from kvtide.kernels._records import Records
from kvtide.kernels._rows import UNSPECIALIZED, find_row, find_token, row_arguments
from kvtide.kernels._tiles import tiling_of

_CHANNELS_A_PROGRAM = 256


def convolve(tokens: Tokens, taps: Tensor, inputs: Tensor, rows: Rows, records: Records) -> None:
    """Replaces the rows' q, k and v with the SiLU of their convolution. `taps` is `[channel, 4]`.

    A slot of `inputs` is left with the history after the first token, and then the drafts' inputs.
    """
    records._convolve_cache.launch(
        _convolve,
        lambda: _plan(tokens, taps, inputs, rows, records),
        (tokens.q, tokens.k, tokens.v, inputs, taps, *rows),
    )


def _plan(tokens: Tokens, weights: Tensor, states: Tensor, rows: Rows, records: Records) -> Plan:
    checker, shape = records._checker, records._shape
    num_tokens, strides = checker.tokens(tokens)
    checker.tensor("taps", weights, FLOATS, shape.channels, HISTORY + 1, is_dense=True)
    num_slots, num_rows = checker.conv_states(states), checker.rows(rows)
    arguments = (
        *row_arguments(rows, num_slots, num_tokens),
        *strides[:3],
        states.stride(),
        records._max_requests,
        records._buffers.pending,
        tiling_of(shape, states.itemsize),
        _CHANNELS_A_PROGRAM,
    )
    grid = triton.cdiv(shape.channels, _CHANNELS_A_PROGRAM), num_rows, 1
    return Plan(grid, arguments, {"num_warps": _CHANNELS_A_PROGRAM // 32})


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _convolve(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    conv_states: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    requests: tl.tensor,
    index: tl.tensor,
    slot_stride: tl.tensor,
    num_slots: tl.tensor,
    num_indexed: tl.tensor,
    num_tokens: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    max_requests: tl.tensor,
    pending: tl.tensor,
    tiling: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start, stop, slot, request, is_live = find_row(
        starts,
        slots,
        requests,
        slot_stride,
        (num_indexed, num_slots, max_requests),
        tiling.max_drafts,
    )
    if not is_live:
        return

    channels = tl.program_id(0) * block + tl.arange(0, block)
    num_keys = tiling.key_heads * tiling.key_dim
    is_channel = channels < 2 * num_keys + tiling.value_heads * tiling.value_dim
    is_q, is_v = channels < num_keys, channels >= 2 * num_keys
    q += _key_offsets(channels, q_strides, tiling)
    k += _key_offsets(channels - num_keys, k_strides, tiling)
    v += _value_offsets(channels - 2 * num_keys, v_strides, tiling)
    first_token = tl.where(is_q, q, tl.where(is_v, v, k))
    token_stride = tl.where(is_q, q_strides[0], tl.where(is_v, v_strides[0], k_strides[0]))

    weights += channels * 4
    weight_0 = tl.load(weights, is_channel, 0.0).to(tl.float32)
    weight_1 = tl.load(weights + 1, is_channel, 0.0).to(tl.float32)
    weight_2 = tl.load(weights + 2, is_channel, 0.0).to(tl.float32)
    weight_3 = tl.load(weights + 3, is_channel, 0.0).to(tl.float32)

    step = tl.cast(state_strides[1], tl.int64)
    conv_states += slot * state_strides[0] + channels.to(tl.int64) * state_strides[2]
    history = conv_states + tl.load(pending + request) * step
    ago_3 = tl.load(history, is_channel, 0.0).to(tl.float32)
    ago_2 = tl.load(history + step, is_channel, 0.0).to(tl.float32)
    ago_1 = tl.load(history + 2 * step, is_channel, 0.0).to(tl.float32)
    tl.debug_barrier()  # Every thread has read the history that is overwritten below.
    tl.store(conv_states, ago_2, is_channel)
    tl.store(conv_states + step, ago_1, is_channel)

    for position in range(start, stop):
        token, exists = find_token(index, position, num_tokens)
        places = first_token + token * token_stride
        now = tl.load(places, exists & is_channel, 0.0).to(tl.float32)
        mixed = ago_3 * weight_0 + ago_2 * weight_1 + ago_1 * weight_2 + now * weight_3
        tl.store(places, mixed * tl.sigmoid(mixed), exists & is_channel)
        tl.store(conv_states + (2 + position - start) * step, now, is_channel)
        ago_3, ago_2, ago_1 = ago_2, ago_1, now


@triton.jit
def _key_offsets(channels: tl.tensor, strides: tl.tuple, tiling: tl.constexpr) -> tl.tensor:
    head, place = channels // tiling.key_dim, channels % tiling.key_dim
    return head.to(tl.int64) * strides[1] + place.to(tl.int64) * strides[2]


@triton.jit
def _value_offsets(channels: tl.tensor, strides: tl.tuple, tiling: tl.constexpr) -> tl.tensor:
    head, place = (channels // tiling.value_dim).to(tl.int64), channels % tiling.value_dim
    group = tiling.value_heads // tiling.key_heads
    return head // group * strides[1] + head % group * strides[2] + place.to(tl.int64) * strides[3]
