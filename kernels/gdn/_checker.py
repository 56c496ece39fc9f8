"""The checks of the operands before a launch."""

from collections.abc import Collection

import torch
from torch import Tensor

from kvtide.kernels._operands import FLOATS, HISTORY, INTEGERS, Rows, Shape, Tokens

_MAX_ROWS = 65_535  # CUDA's limit for a grid's second axis

Strides = tuple[int, ...]


class Checker:
    """A checker raises for an operand that a kernel would misread. It reads no tensor's values."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtypes, self._device = shape, (dtype,), device
        self._group = shape.value_heads // shape.key_heads

    def tensor(
        self,
        name: str,
        tensor: Tensor,
        dtypes: Collection[torch.dtype],
        length: int | None,
        *sizes: int,
        is_dense: bool = False,
    ) -> int:
        """Checks that a tensor is `[length, *sizes]`, and returns its length. None allows any."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        found = tensor.shape
        if found != (found[0] if length is None and found else length, *sizes):
            wanted = ", ".join(map(str, ("any" if length is None else length, *sizes)))
            raise ValueError(f"{name} must have the shape [{wanted}], got {list(found)}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != self._device:
            raise ValueError(f"{name} is on {tensor.device}, but the records are on {self._device}")
        if is_dense and not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got the strides {list(tensor.stride())}")
        return found[0]

    def tokens(self, tokens: Tokens) -> tuple[int, tuple[Strides, ...]]:
        """Checks the projections, and returns the number of tokens and each one's strides."""
        q, k, v, a, b = tokens
        shape, dtypes = self._shape, self._dtypes
        length = self.tensor("q", q, dtypes, None, shape.key_heads, shape.key_dim)
        self.tensor("k", k, dtypes, length, shape.key_heads, shape.key_dim)
        return length, (
            q.stride(),
            k.stride(),
            self.by_value_head("v", v, dtypes, length, shape.value_dim),
            self.by_value_head("a", a, FLOATS, length),
            self.by_value_head("b", b, FLOATS, length),
        )

    def by_value_head(
        self, name: str, tensor: Tensor, dtypes: Collection[torch.dtype], length: int, *last: int
    ) -> Strides:
        """Checks a tensor, and returns its strides as `[token, key head, head in group, *last]`."""
        if isinstance(tensor, Tensor) and tensor.ndim == 3 + len(last):
            self.tensor(name, tensor, dtypes, length, self._shape.key_heads, self._group, *last)
            return tensor.stride()
        self.tensor(name, tensor, dtypes, length, self._shape.value_heads, *last)
        strides = tensor.stride()
        return strides[0], self._group * strides[1], *strides[1:]

    def rows(self, rows: Rows) -> int:
        """Checks the rows, and returns their number."""
        num_rows = self.tensor("slots", rows.slots, INTEGERS, None)
        self.requests(rows.requests, num_rows)
        self.tensor("starts", rows.starts, INTEGERS, num_rows + 1, is_dense=True)
        if rows.tokens is not None:
            self.tensor("tokens", rows.tokens, INTEGERS, None, is_dense=True)
        return num_rows

    def requests(self, requests: Tensor, length: int | None = None) -> int:
        """Checks the rows' request numbers, and returns how many there are."""
        num_rows = self.tensor("requests", requests, INTEGERS, length, is_dense=True)
        if num_rows > _MAX_ROWS:
            raise ValueError(f"a step can have up to {_MAX_ROWS} rows, got {num_rows}")
        return num_rows

    def conv_states(self, states: Tensor) -> int:
        """Checks the conv states, and returns the number of slots."""
        length = HISTORY + self._shape.max_drafts
        return self.tensor("inputs", states, FLOATS, None, length, self._shape.channels)

    def recurrent_states(self, states: Tensor) -> int:
        """Checks the recurrent states, and returns the number of slots."""
        sizes = self._shape.value_heads, self._shape.value_dim, self._shape.key_dim
        num_slots = self.tensor("matrices", states, FLOATS, None, *sizes)
        if not states[:1].is_contiguous():
            strides = list(states.stride())
            raise ValueError(f"each slot of matrices must be contiguous, got the strides {strides}")
        return num_slots
