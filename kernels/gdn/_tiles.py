"""A program's tile of a state matrix, and the replay of records onto it.

A tile is `[chunk of the key dim, value dim, place in the chunk]`. Triton spreads only the last two
over threads, so most of a sum along the key dim happens inside one thread.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvtide.kernels._operands import Shape

_MAX_ROWS = 64
_CHUNK_BYTES = 128  # A cache line

# With fewer threads than twice a key's length, Triton spreads the key dim over the warps, and a
# token takes six times the instructions.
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


def tiling_of(shape: Shape, states: Tensor) -> Tiling:
    num_rows = min(triton.next_power_of_2(shape.value_dim), _MAX_ROWS)
    width = triton.next_power_of_2(shape.key_dim)
    chunk = min(width, _CHUNK_BYTES // states.itemsize)
    return Tiling(
        **vars(shape),
        tiles_a_head=triton.cdiv(shape.value_dim, num_rows),
        num_rows=num_rows,
        num_chunks=width // chunk,
        chunk=chunk,
    )


@triton.jit
def find_tile(tile: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """Its value head, and its places along the value dim and the key dim."""
    first_row = tile % tiling.tiles_a_head * tiling.num_rows
    values = first_row + tl.arange(0, tiling.num_rows)[None, :, None]
    chunks = tl.arange(0, tiling.num_chunks)[:, None, None]
    keys = chunks * tiling.chunk + tl.arange(0, tiling.chunk)[None, None, :]
    return tile // tiling.tiles_a_head, values, keys


@triton.jit
def in_slot(head: tl.tensor, values: tl.tensor, keys: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """The tile's offsets in a slot, and which of them exist."""
    offsets = (head * tiling.value_dim + values) * tiling.key_dim + keys
    return offsets, (values < tiling.value_dim) & (keys < tiling.key_dim)


@triton.jit
def find_record(
    records: tl.tuple,
    owner: tl.tensor,
    side: tl.tensor,
    draft: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tuple:
    """Pointers to a draft's key, decay and update. `owner` counts layers, then requests."""
    sided = (owner * 2 + side) * tiling.max_drafts + draft
    key_head = sided * tiling.key_heads + head // (tiling.value_heads // tiling.key_heads)
    value_head = (owner * tiling.max_drafts + draft) * tiling.value_heads + head
    return (
        records.keys + key_head * tiling.key_dim + keys,
        records.decays + sided * tiling.value_heads + head,
        records.updates + value_head * tiling.value_dim + values,
    )


@triton.jit
def replay(
    matrix: tl.tensor,
    records: tl.tuple,
    owner: tl.tensor,
    side: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    for draft in range(count):
        key, decay, update = find_record(records, owner, side, draft, head, values, keys, tiling)
        key = tl.load(key, keys < tiling.key_dim, 0.0).to(tl.float32)
        matrix = matrix * tl.load(decay) + tl.load(update, values < tiling.value_dim, 0.0) * key
    return matrix
