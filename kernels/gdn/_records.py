"""The draft log: what each draft did to a state, kept until the draft is accepted or rejected."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.kernels._checker import Checker
from kvtide.kernels._launch import LaunchCache
from kvtide.kernels._operands import FLOATS, INTEGERS, Shape

_ROWS_A_PROGRAM = 256


class DraftLog(NamedTuple):
    """The draft log's tensors. A draft turned the state S into `decay * S + outer(update, key)`.

    Keys and decays are double-buffered, because several programs read one of them while another
    writes the next step's. Updates are not, because only one program touches each.
    """

    keys: Tensor
    """The drafts' keys, `[layer, request, buffer, draft, key head, key dim]`."""
    decays: Tensor
    """The drafts' decays, `[layer, request, buffer, draft, value head]`."""
    updates: Tensor
    """The drafts' updates, `[layer, request, draft, value head, value dim]`."""
    read_buffer: Tensor
    """The buffer, 0 or 1, that holds each request's pending entries."""
    pending: Tensor
    """The number of accepted drafts that each request's stored state still lacks."""


class Records:
    """The draft log of all layers, for requests numbered from 0. `dtype` is that of q, k and v."""

    def __init__(
        self,
        shape: Shape,
        num_layers: int,
        max_requests: int,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> None:
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype}")
        if min(num_layers, max_requests) < 1:
            raise ValueError(f"need a layer and a request, got {num_layers} and {max_requests}")

        def zeros(dtype: torch.dtype, *sizes: int) -> Tensor:
            return torch.zeros(sizes, dtype=dtype, device=device)

        each, drafts = (num_layers, max_requests), shape.max_drafts
        self._shape, self._max_requests = shape, max_requests
        self._buffers = DraftLog(
            keys=zeros(dtype, *each, 2, drafts, shape.key_heads, shape.key_dim),
            decays=zeros(torch.float32, *each, 2, drafts, shape.value_heads),
            updates=zeros(torch.float32, *each, drafts, shape.value_heads, shape.value_dim),
            read_buffer=zeros(torch.int32, max_requests),
            pending=zeros(torch.int32, max_requests),
        )
        self._num_layers = num_layers
        self._checker = Checker(shape, dtype, self._buffers.keys.device)
        self._convolve_cache, self._recur_cache = LaunchCache(), LaunchCache()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def accept(self, starts: Tensor, requests: Tensor, counts: Tensor) -> None:
        """Ends a step, once all layers have run: each row keeps its first `counts[row]` tokens.

        A count is clamped to between 1 and the row's length. An empty row is left as it was.
        """
        self._checker.requests(requests)
        self._checker.tensor("starts", starts, INTEGERS, len(requests) + 1, is_dense=True)
        self._checker.tensor("counts", counts, INTEGERS, len(requests), is_dense=True)
        _accept[(triton.cdiv(len(requests), _ROWS_A_PROGRAM),)](
            self._buffers,
            starts,
            requests,
            counts,
            len(requests),
            self._max_requests,
            self._shape.max_drafts,
            _ROWS_A_PROGRAM,
        )

    def forget(self, request: int) -> None:
        """Drops a request's pending drafts, so that its number can serve another request."""
        if not 0 <= request < self._max_requests:
            raise IndexError(f"there is no request {request} among {self._max_requests}")
        self._buffers.pending[request].zero_()


@triton.jit(do_not_specialize=["num_rows"])
def _accept(
    log: tl.tuple,
    starts: tl.tensor,
    requests: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    max_requests: tl.tensor,
    max_drafts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * block + tl.arange(0, block)
    exists = rows < num_rows
    length = tl.load(starts + rows + 1, exists, 0) - tl.load(starts + rows, exists, 0)
    request = tl.load(requests + rows, exists, -1)
    has_run = (length > 0) & (request >= 0) & (request < max_requests)
    kept = tl.minimum(tl.load(counts + rows, exists, 0), tl.minimum(length, 1 + max_drafts))
    tl.store(log.pending + request, tl.maximum(kept, 1) - 1, has_run)
    tl.store(log.read_buffer + request, 1 - tl.load(log.read_buffer + request, has_run, 0), has_run)
