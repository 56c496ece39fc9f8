"""How a kernel finds its row and the row's tokens. No index that it is given can take it astray."""

import triton
import triton.language as tl

from kvtide.kernels._operands import Rows

UNSPECIALIZED = [
    *("starts", "slots", "requests", "index"),
    *("slot_stride", "num_slots", "num_indexed", "num_tokens"),
]
"""These change while serving. Triton would stop to compile for each new alignment or size of 1."""


def row_arguments(rows: Rows, num_slots: int, num_tokens: int) -> tuple[int, int, int, int]:
    """The four scalars above, to be unpacked: Triton always specializes on a tuple's parts."""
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
    """This program's row: its span in the index, slot and request, and whether all are in range."""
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
    """The one index for q, k, v, both gates and the output, so that none can be left behind."""
    token = position if index is None else tl.load(index + position)
    return token.to(tl.int64), (token >= 0) & (token < num_tokens)
