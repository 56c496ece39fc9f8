"""The search for the rows of a step that reached a block boundary, and so need a checkpoint.

It runs on the device, since the host does not yet know how many tokens were accepted:

    boundary = num_computed // block_size * block_size
    count    = boundary - (num_computed - num_accepted)

A row needs a checkpoint if its count is positive. For example, with blocks of 8, a request that
went from 7 tokens to 10 has its checkpoint after the first of the 3, in the block that ends at 8.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_A_PROGRAM = 256


class Boundaries:
    """The boundary search over the block tables of the Mamba groups.

    `columns` has the column of each request's running state. Without prefix caching it is None,
    since there is then one column and no checkpoint.
    """

    def __init__(self, tables: Sequence[Tensor], columns: Tensor | None, block_size: int) -> None:
        self._tables, self._columns, self._block_size = tuple(tables), columns, block_size

    def find(
        self, requests: Tensor, num_accepted: Tensor, num_computed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The slots and counts for `Committer.commit`. `num_computed` already counts the step."""
        num_rows = len(requests)
        running, checkpoints = (
            requests.new_empty(len(self._tables), num_rows, dtype=torch.int32) for _ in range(2)
        )
        counts = requests.new_empty(num_rows, dtype=torch.int32)
        _find[(triton.cdiv(num_rows, _ROWS_A_PROGRAM),)](
            self._tables,
            tuple(table.stride(0) for table in self._tables),
            self._columns,
            requests,
            num_accepted,
            num_computed,
            running,
            checkpoints,
            counts,
            num_rows,
            self._block_size,
            _ROWS_A_PROGRAM,
        )
        return running, checkpoints, counts


@triton.jit(do_not_specialize=["num_rows"])
def _find(
    tables: tl.tuple,
    strides: tl.tuple,
    columns: tl.tensor,
    requests: tl.tensor,
    num_accepted: tl.tensor,
    num_computed: tl.tensor,
    running: tl.tensor,
    checkpoints: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    block_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * block + tl.arange(0, block)
    exists = rows < num_rows
    request = tl.load(requests + rows, exists, 0).to(tl.int64)
    end = tl.load(num_computed + request, exists, 0)
    start = end - tl.maximum(tl.load(num_accepted + rows, exists, 0), 1)
    boundary = end // block_size * block_size
    if columns is None:
        column, is_reached = 0, rows < 0
    else:
        column, is_reached = tl.load(columns + request, exists, 0), exists & (boundary > start)
    tl.store(counts + rows, tl.where(is_reached, boundary - start, 0), exists)
    for group in tl.static_range(len(tables)):
        row, places = tables[group] + request * strides[group], group * num_rows + rows
        tl.store(running + places, tl.load(row + column, exists, 0), exists)
        checkpoint = tl.load(row + boundary // block_size - 1, is_reached, 0)
        tl.store(checkpoints + places, checkpoint, exists)
