"""The gated delta rule in one kernel, which reads and writes each recurrent state once.

For each value head, with the state `S` of shape `[value dim, key dim]` and L2-normalised q and k:

    decay = exp(-exp(A_log) * softplus(a + dt_bias))
    beta  = sigmoid(b) * beta_scale
    u     = beta * (v - decay * S @ k)
    S     = decay * S + outer(u, k)
    o     = S @ q / sqrt(key dim)

For example, take `S = [[4, 2]]`, `k = (1, 0)`, `v = 6` and `decay = beta = 0.5`. The decayed state
`[[2, 1]]` predicts 2 for that key, so `u = 0.5 * (6 - 2) = 2`, and the new state is `[[4, 1]]`.

A draft's `(k, decay, u)` is enough to repeat its change to `S`. The kernel logs those, and stores
`S` only after the row's first token.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvtide.kernels._launch import Plan
from kvtide.kernels._norm import apply_norm, norm_arguments
from kvtide.kernels._operands import FLOATS, GatedNorm, Gates, Rows, Tokens
from kvtide.kernels._records import Records
from kvtide.kernels._rows import UNSPECIALIZED, find_row, find_token, row_arguments
from kvtide.kernels._tiles import (
    NUM_WARPS,
    find_entry,
    find_tile,
    load_tile,
    replay,
    store_tile,
    tiling_of,
)


def recur(
    tokens: Tokens,
    gates: Gates,
    matrices: Tensor,
    rows: Rows,
    records: Records,
    layer: int,
    out: Tensor,
    norm: GatedNorm | None = None,
) -> None:
    """Runs each row from its request's state, and writes its tokens' outputs to `out`.

    `out` is shaped like `tokens.v`. With `norm`, the same launch applies it to the outputs.
    A row with a null slot gets zeros. One that is too long, or whose slot or request does not
    exist, gets NaN. Neither changes a state or the draft log.
    """
    if not 0 <= layer < records._num_layers:
        raise IndexError(f"there is no layer {layer} among {records._num_layers}")
    norm_tensors, norm_settings = ((None, None), None) if norm is None else (norm[:2], norm[2:])
    records._recur_cache.launch(
        _recur,
        lambda: _plan(tokens, gates, matrices, rows, records, out, norm),
        (*tokens, out, gates.a_log, gates.dt_bias, matrices, *norm_tensors, *rows),
        layer,
        settings=(gates.beta_scale, norm_settings),
    )


def _plan(
    tokens: Tokens,
    gates: Gates,
    states: Tensor,
    rows: Rows,
    records: Records,
    out: Tensor,
    norm: GatedNorm | None,
) -> Plan:
    checker, shape = records._checker, records._shape
    num_tokens, strides = checker.tokens(tokens)
    out_strides = checker.by_value_head("out", out, FLOATS, num_tokens, shape.value_dim)
    checker.tensor("a_log", gates.a_log, FLOATS, shape.value_heads, is_dense=True)
    checker.tensor("dt_bias", gates.dt_bias, FLOATS, shape.value_heads, is_dense=True)
    num_slots, num_rows = checker.recurrent_states(states), checker.rows(rows)

    tiling = tiling_of(shape, states.itemsize)
    # The norm needs a head's whole output, so one program then takes the head's tiles in turn.
    num_tiles = 1 if norm is None else tiling.tiles_a_head
    arguments = (
        *row_arguments(rows, num_slots, num_tokens),
        Tokens._make(strides),
        out_strides,
        states.stride(0),
        *norm_arguments(norm, checker, shape, num_tokens),
        records._max_requests,
        records._buffers,
        float(gates.beta_scale),
        tiling,
        num_tiles,
    )
    grid = shape.value_heads * tiling.tiles_a_head // num_tiles, num_rows, 1
    # The register limit lets two programs share a multiprocessor.
    return Plan(grid, arguments, {"num_warps": NUM_WARPS, "maxnreg": 128})


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "layer"])
def _recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    recurrent_states: tl.tensor,
    gate: tl.tensor,
    norm_weight: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    requests: tl.tensor,
    index: tl.tensor,
    layer: tl.tensor,
    slot_stride: tl.tensor,
    num_slots: tl.tensor,
    num_indexed: tl.tensor,
    num_tokens: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    state_stride: tl.tensor,
    gate_strides: tl.tuple,
    eps: tl.tensor,
    is_silu: tl.tensor,
    max_requests: tl.tensor,
    log: tl.tuple,
    beta_scale: tl.constexpr,
    tiling: tl.constexpr,
    num_tiles: tl.constexpr,
) -> None:
    first_tile = tl.program_id(0) * num_tiles
    head, first_values, keys = find_tile(first_tile, tiling)
    group = tiling.value_heads // tiling.key_heads
    key_head, member = (head // group).to(tl.int64), (head % group).to(tl.int64)
    out += key_head * out_strides[1] + member * out_strides[2]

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
        for part in range(num_tiles):
            values = first_values + part * tiling.num_rows
            for position in range(start, stop):
                token, exists = find_token(index, position, num_tokens)
                places = out + token * out_strides[0] + values.to(tl.int64) * out_strides[3]
                tl.store(places, filler, exists & (values < tiling.value_dim))
        return

    has_key = keys < tiling.key_dim
    q += key_head * strides.q[1] + keys.to(tl.int64) * strides.q[2]
    k += key_head * strides.k[1] + keys.to(tl.int64) * strides.k[2]
    v += key_head * strides.v[1] + member * strides.v[2]
    a += key_head * strides.a[1] + member * strides.a[2]
    b += key_head * strides.b[1] + member * strides.b[2]
    recurrent_states += slot * state_stride
    log_row = layer.to(tl.int64) * max_requests + request
    buffer, pending = tl.load(log.read_buffer + request), tl.load(log.pending + request)
    rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
    bias = tl.load(dt_bias + head).to(tl.float32)

    # Loop-invariant code motion is off, since with several tiles the hoisted addresses spill.
    for part in tl.range(num_tiles, disable_licm=True):
        tile, values = first_tile + part, first_values + part * tiling.num_rows
        has_value = values < tiling.value_dim
        v_tile = v + values.to(tl.int64) * strides.v[3]
        out_tile = out + values.to(tl.int64) * out_strides[3]

        state = load_tile(recurrent_states, tile, tiling)
        state = replay(state, log, log_row, buffer, pending, head, values, keys, tiling)
        tl.debug_barrier()  # Every thread has read the updates that are overwritten below.

        for position in tl.range(start, stop, disable_licm=num_tiles > 1):
            token, exists = find_token(index, position, num_tokens)
            query = tl.load(q + token * strides.q[0], exists & has_key, 0.0).to(tl.float32)
            key = tl.load(k + token * strides.k[0], exists & has_key, 0.0).to(tl.float32)
            value = tl.load(v_tile + token * strides.v[0], exists & has_value, 0.0).to(tl.float32)
            dt = tl.load(a + token * strides.a[0], exists, 0.0).to(tl.float32) + bias
            beta = tl.sigmoid(tl.load(b + token * strides.b[0], exists, 0.0).to(tl.float32))
            decay = tl.exp(rate * _softplus(dt))

            # The L2 norms scale the sums and not the vectors, so the log keeps the key unrounded.
            key_scale, query_scale = _inverse_norm(key), _inverse_norm(query) * tiling.key_dim**-0.5
            error = value - _sum_along_keys(state * key) * (decay * key_scale)
            update = error * (beta * beta_scale * key_scale)
            state = state * decay + update * key
            output = _sum_along_keys(state * query) * query_scale
            tl.store(out_tile + token * out_strides[0], output, exists & has_value)

            if position == start:
                store_tile(recurrent_states, tile, state, tiling)
            else:
                draft = position - start - 1
                entry = find_entry(log, log_row, 1 - buffer, draft, head, values, keys, tiling)
                is_first_tile = tile % tiling.tiles_a_head == 0
                tl.store(entry[0], key, has_key & is_first_tile & (member == 0))
                tl.store(entry[1], decay, is_first_tile)
                tl.store(entry[2], update, has_value)

    if gate is not None:
        gate += key_head * gate_strides[1] + member * gate_strides[2]
        span = start, stop, num_tokens
        apply_norm(
            out, out_strides, gate, gate_strides, norm_weight, eps, is_silu, index, span, tiling
        )


@triton.jit
def _sum_along_keys(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _inverse_norm(vector: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(vector * vector) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 20.0, tl.log(1.0 + tl.exp(tl.minimum(x, 20.0))), x)
