"""The tiling of a recurrent state, and the replay of the draft log onto a tile.

A tile is `[chunk of the key dim, value dim, place in the chunk]`. Triton spreads only the last two
axes over threads, so most of a sum along the key dim happens inside one thread. For example, a
float32 head of 128 by 128 has two tiles of `[4, 64, 32]`. Each of 256 threads holds 16 keys of 2
values, and a sum over 128 keys ends with 3 shuffles among 8 threads.

A tile is loaded and stored with its first two axes merged. Triton takes a tensor's layout from its
load, and given three axes, 3.6 spreads the chunks over threads where 3.8 spreads the values.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from kvtide.kernels._operands import Shape

_MAX_ROWS = 64
_CHUNK_BYTES = 128  # A chunk is one cache line.

# A program needs twice as many threads as a key has numbers. With fewer, Triton spreads the key dim
# over the warps, and a token takes six times the instructions.
NUM_WARPS = 8


class Tiling(NamedTuple):
    """A `Shape` and its tiles, as constants for the compiler."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    max_drafts: int
    tiles_a_head: int
    num_rows: int
    num_chunks: int
    chunk: int
    padded_value_dim: int
    padded_row_length: int


@functools.cache
def tiling_of(shape: Shape, itemsize: int) -> Tiling:
    num_rows = min(triton.next_power_of_2(shape.value_dim), _MAX_ROWS)
    width = triton.next_power_of_2(shape.key_dim)
    chunk = min(width, _CHUNK_BYTES // itemsize)
    return Tiling(
        **vars(shape),
        tiles_a_head=triton.cdiv(shape.value_dim, num_rows),
        num_rows=num_rows,
        num_chunks=width // chunk,
        chunk=chunk,
        padded_value_dim=triton.next_power_of_2(shape.value_dim),
        padded_row_length=triton.next_power_of_2(1 + shape.max_drafts),
    )


@triton.jit
def find_tile(tile: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """A tile's value head, and its indices along the value dim and the key dim."""
    first_row = tile % tiling.tiles_a_head * tiling.num_rows
    values = first_row + tl.arange(0, tiling.num_rows)[None, :, None]
    chunks = tl.arange(0, tiling.num_chunks)[:, None, None]
    keys = chunks * tiling.chunk + tl.arange(0, tiling.chunk)[None, None, :]
    return tile // tiling.tiles_a_head, values, keys


@triton.jit
def load_tile(slot: tl.tensor, tile: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """A tile of the recurrent state that `slot` points to, in float32."""
    offsets, exists = _in_slot(tile, tiling)
    stacked = tl.load(slot + offsets, exists, 0.0).to(tl.float32)
    return tl.reshape(stacked, (tiling.num_chunks, tiling.num_rows, tiling.chunk))


@triton.jit
def store_tile(slot: tl.tensor, tile: tl.tensor, state: tl.tensor, tiling: tl.constexpr) -> None:
    offsets, exists = _in_slot(tile, tiling)
    tl.store(slot + offsets, tl.reshape(state, offsets.shape), exists)


@triton.jit
def _in_slot(tile: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """A tile's offsets in a slot, with its chunks stacked on one axis, and which of them exist."""
    lines = tl.arange(0, tiling.num_chunks * tiling.num_rows)[:, None]
    values = tile % tiling.tiles_a_head * tiling.num_rows + lines % tiling.num_rows
    keys = lines // tiling.num_rows * tiling.chunk + tl.arange(0, tiling.chunk)[None, :]
    offsets = (tile // tiling.tiles_a_head * tiling.value_dim + values) * tiling.key_dim + keys
    return offsets, (values < tiling.value_dim) & (keys < tiling.key_dim)


@triton.jit
def find_entry(
    log: tl.tuple,
    log_row: tl.tensor,
    buffer: tl.tensor,
    draft: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:
    """Pointers to a draft's key, decay and update. `log_row` counts layers, then requests."""
    buffered = (log_row * 2 + buffer) * tiling.max_drafts + draft
    key_head = buffered * tiling.key_heads + head // (tiling.value_heads // tiling.key_heads)
    value_head = (log_row * tiling.max_drafts + draft) * tiling.value_heads + head
    return (
        log.keys + key_head * tiling.key_dim + keys,
        log.decays + buffered * tiling.value_heads + head,
        log.updates + value_head * tiling.value_dim + values,
    )


@triton.jit
def replay(
    state: tl.tensor,
    log: tl.tuple,
    log_row: tl.tensor,
    buffer: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """Applies the first `count` entries of a request's draft log to a tile."""
    for draft in range(count):
        key, decay, update = find_entry(log, log_row, buffer, draft, head, values, keys, tiling)
        key = tl.load(key, keys < tiling.key_dim, 0.0).to(tl.float32)
        state = state * tl.load(decay) + tl.load(update, values < tiling.value_dim, 0.0) * key
    return state
