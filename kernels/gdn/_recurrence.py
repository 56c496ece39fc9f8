"""Gating, normalisation and the delta rule in one kernel, which reads and writes a state once."""

import triton
import triton.language as tl
from torch import Tensor

from kvtide.kernels._operands import FLOATS, Gates, Rows, Tokens
from kvtide.kernels._records import Records
from kvtide.kernels._rows import UNSPECIALIZED, find_row, find_token, row_arguments
from kvtide.kernels._tiles import NUM_WARPS, find_record, find_tile, in_slot, replay, tiling_of


def recur(
    tokens: Tokens,
    gates: Gates,
    matrices: Tensor,
    rows: Rows,
    records: Records,
    layer: int,
    out: Tensor,
) -> None:
    """Runs each row from its request's state, and writes its tokens' places in `out`.

    `out` is shaped like `tokens.v`. A row with a null slot gets zeros. One that is too long, or
    whose slot or request does not exist, gets NaN. Neither changes a state or a record.
    """
    checker, shape = records._checker, records._shape
    tokens = checker.tokens(tokens)
    out = checker.by_value_head("out", out, FLOATS, len(tokens.q), shape.value_dim)
    checker.tensor("a_log", gates.a_log, FLOATS, shape.value_heads, is_dense=True)
    checker.tensor("dt_bias", gates.dt_bias, FLOATS, shape.value_heads, is_dense=True)
    checker.matrices(matrices)
    checker.rows(rows)
    if not 0 <= layer < records._num_layers:
        raise IndexError(f"there is no layer {layer} among {records._num_layers}")

    tiling = tiling_of(shape, matrices)
    _recur[shape.value_heads * tiling.tiles_a_head, len(rows.slots)](
        tokens,
        Tokens._make(tensor.stride() for tensor in tokens),
        out,
        out.stride(),
        gates.a_log,
        gates.dt_bias,
        matrices,
        matrices.stride(0),
        *row_arguments(rows, tokens.q, matrices),
        records._max_requests,
        records._buffers,
        layer,
        float(gates.beta_scale),
        tiling,
        num_warps=NUM_WARPS,
        maxnreg=128,  # So that two programs fit on a multiprocessor.
    )


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "layer"])
def _recur(
    tokens: tl.tuple,
    strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    matrices: tl.tensor,
    matrix_stride: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    requests: tl.tensor,
    index: tl.tensor,
    slot_stride: tl.tensor,
    num_slots: tl.tensor,
    num_indexed: tl.tensor,
    num_tokens: tl.tensor,
    max_requests: tl.tensor,
    records: tl.tuple,
    layer: tl.tensor,
    beta_scale: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    head, values, keys = find_tile(tl.program_id(0), tiling)
    has_value, has_key = values < tiling.value_dim, keys < tiling.key_dim
    group = tiling.value_heads // tiling.key_heads
    key_head, member = (head // group).to(tl.int64), (head % group).to(tl.int64)
    q = tokens.q + key_head * strides.q[1] + keys.to(tl.int64) * strides.q[2]
    k = tokens.k + key_head * strides.k[1] + keys.to(tl.int64) * strides.k[2]
    v = tokens.v + key_head * strides.v[1] + member * strides.v[2]
    v += values.to(tl.int64) * strides.v[3]
    a = tokens.a + key_head * strides.a[1] + member * strides.a[2]
    b = tokens.b + key_head * strides.b[1] + member * strides.b[2]
    out += key_head * out_strides[1] + member * out_strides[2]
    out += values.to(tl.int64) * out_strides[3]

    start, stop, slot, request, is_live = find_row(
        starts,
        slots,
        requests,
        slot_stride,
        (num_indexed, num_slots, max_requests),
        tiling.max_drafts,
    )
    if not is_live:
        filler = tl.where(slot > 0, float("nan"), 0.0)
        for position in range(start, stop):
            token, exists = find_token(index, position, num_tokens)
            tl.store(out + token * out_strides[0], filler, exists & has_value)
        return

    offsets, has_cell = in_slot(head, values, keys, tiling)
    cells = matrices + slot * matrix_stride + offsets
    matrix = tl.load(cells, has_cell, 0.0).to(tl.float32)
    owner = layer.to(tl.int64) * max_requests + request
    side, pending = tl.load(records.sides + request), tl.load(records.pending + request)
    matrix = replay(matrix, records, owner, side, pending, head, values, keys, tiling)
    tl.debug_barrier()  # Every thread has read the updates that are overwritten below.

    rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
    bias = tl.load(dt_bias + head).to(tl.float32)
    for position in range(start, stop):
        token, exists = find_token(index, position, num_tokens)
        query = tl.load(q + token * strides.q[0], exists & has_key, 0.0).to(tl.float32)
        key = tl.load(k + token * strides.k[0], exists & has_key, 0.0).to(tl.float32)
        value = tl.load(v + token * strides.v[0], exists & has_value, 0.0).to(tl.float32)
        time_step = tl.load(a + token * strides.a[0], exists, 0.0).to(tl.float32) + bias
        strength = tl.sigmoid(tl.load(b + token * strides.b[0], exists, 0.0).to(tl.float32))
        decay = tl.exp(rate * _softplus(time_step))

        # Scaling the sums, and not the vectors, lets a record keep the key exactly as it came.
        key_scale = _inverse_norm(key)
        error = value - _sum_along_keys(matrix * key) * (decay * key_scale)
        update = error * (strength * beta_scale * key_scale)
        matrix = matrix * decay + update * key
        output = _sum_along_keys(matrix * query) * (_inverse_norm(query) * tiling.key_dim**-0.5)
        tl.store(out + token * out_strides[0], output, exists & has_value)

        if position == start:
            tl.store(cells, matrix, has_cell)
        else:
            draft = position - start - 1
            record = find_record(records, owner, 1 - side, draft, head, values, keys, tiling)
            is_first_tile = tl.program_id(0) % tiling.tiles_a_head == 0
            tl.store(record[0], key, has_key & is_first_tile & (member == 0))
            tl.store(record[1], decay, is_first_tile)
            tl.store(record[2], update, has_value)


@triton.jit
def _sum_along_keys(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _inverse_norm(vector: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(vector * vector) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 20.0, tl.log(1.0 + tl.exp(tl.minimum(x, 20.0))), x)
