"""The lookup of a program's row and its tokens, with a bounds check on every index."""

import triton
import triton.language as tl

from kvtide.kernels._operands import Rows

UNSPECIALIZED = [
    *("starts", "slots", "requests", "index"),
    *("slot_stride", "num_slots", "num_indexed", "num_tokens"),
]
"""The arguments that change while serving. Triton would compile again for each new alignment."""


def row_arguments(rows: Rows, num_slots: int, num_tokens: int) -> tuple[int, int, int, int]:
    """The rows' scalar arguments. Unpack them, since Triton specializes on a tuple's parts."""
    num_indexed = num_tokens if rows.tokens is None else len(rows.tokens)
    return rows.slots.stride(0), num_slots, num_indexed, num_tokens


@triton.jit
def find_row(
    starts: tl.tensor,
    slots: tl.tensor,
    requests: tl.tensor,
    slot_stride: tl.tensor,
    limits: tl.tuple,
    max_drafts: tl.constexpr,
) -> tl.tuple:
    """This program's row: its start, stop, slot and request, and whether all are in range."""
    num_indexed, num_slots, max_requests = limits
    row = tl.program_id(1).to(tl.int64)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    slot = tl.load(slots + row * slot_stride).to(tl.int64)
    request = tl.load(requests + row).to(tl.int64)
    is_live = (start >= 0) & (start < stop) & (stop <= num_indexed)
    is_live &= stop - start <= 1 + max_drafts
    is_live &= (slot > 0) & (slot < num_slots) & (request >= 0) & (request < max_requests)
    return tl.maximum(start, 0), tl.minimum(stop, num_indexed), slot, request, is_live


@triton.jit
def find_token(index: tl.tensor, position: tl.tensor, num_tokens: tl.tensor) -> tl.tuple:
    """A token's place in the batch, and whether it exists. All of its operands use this index."""
    token = position if index is None else tl.load(index + position)
    return token.to(tl.int64), (token >= 0) & (token < num_tokens)
