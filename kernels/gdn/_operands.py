"""What the kernels work on, and the checks that come before a launch."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)

HISTORY = 3
"""The inputs before a token that its convolution sees."""

_MAX_KEY_DIM = 256
_MAX_ROWS = 65_535  # CUDA's limit for a grid's second axis


@dataclass(frozen=True)
class Shape:
    """One rank's share of a layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    max_drafts: int

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}")
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
            )
        if self.key_dim > _MAX_KEY_DIM:
            raise ValueError(f"key_dim can be up to {_MAX_KEY_DIM}, got {self.key_dim}")

    @property
    def channels(self) -> int:
        """The convolution's: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def split(self, qkv: Tensor, a: Tensor, b: Tensor) -> "Tokens":
        """Views of `qkv`, which is `[token, channel]`."""
        if qkv.shape[1:] != (self.channels,):
            found = list(qkv.shape)
            raise ValueError(f"qkv must have the shape [any, {self.channels}], got {found}")
        keys, values = (self.key_heads, self.key_dim), (self.value_heads, self.value_dim)
        q, k, v = qkv.split_with_sizes([prod(keys), prod(keys), prod(values)], dim=1)
        return Tokens(q.view(len(q), *keys), k.view(len(k), *keys), v.view(len(v), *values), a, b)


class Tokens(NamedTuple):
    """A batch's projections, as views of any strides.

    `q` and `k` are `[token, key head, key dim]`, `v` is `[token, value head, value dim]`, and `a`
    and `b` are `[token, value head]`. Where a projection interleaves them by key head, as
    Qwen3-Next's does, `value head` can be two dimensions: `[key head, value head in its group]`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor


class Gates(NamedTuple):
    """A layer's weights for its gates, each `[value head]`."""

    a_log: Tensor
    dt_bias: Tensor
    beta_scale: float = 1.0


class States(NamedTuple):
    """A layer's state slots. Slot 0 is null."""

    inputs: Tensor
    """The convolution's, `[slot, 3 + max drafts, channel]`. The first 3 are the history."""
    matrices: Tensor
    """`[slot, value head, value dim, key dim]`, contiguous inside a slot."""


class Rows(NamedTuple):
    """The requests of a step. Each has one token and then its drafts, or nothing."""

    starts: Tensor
    """`[row + 1]`: where each row starts in `tokens`."""
    slots: Tensor
    """`[row]`: where its state is. 0 or less for a row that is only padding."""
    requests: Tensor
    """`[row]`: the number under which its records are kept."""
    tokens: Tensor | None = None
    """Where the rows' tokens are in the batch, if not in order from its start."""


class Checker:
    """Raises for an operand that a kernel would misread. It never looks at a tensor's values."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device

    def tensor(
        self,
        name: str,
        tensor: Tensor,
        dtypes: Collection[torch.dtype],
        *sizes: int | None,
        is_dense: bool = False,
    ) -> None:
        """A size of None stands for any."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        found = tuple(tensor.shape)
        if len(found) != len(sizes) or any(
            wanted not in (None, size) for wanted, size in zip(sizes, found, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            raise ValueError(f"{name} must have the shape [{wanted}], got {list(found)}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != self._device:
            raise ValueError(f"{name} is on {tensor.device}, but the records are on {self._device}")
        if is_dense and not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got the strides {list(tensor.stride())}")

    def tokens(self, tokens: Tokens) -> Tokens:
        """The same views, with the value heads grouped by key head."""
        q, k, v, a, b = tokens
        shape, dtypes = self._shape, (self._dtype,)
        self.tensor("q", q, dtypes, None, shape.key_heads, shape.key_dim)
        self.tensor("k", k, dtypes, *q.shape)
        return Tokens(
            q,
            k,
            self.by_value_head("v", v, dtypes, len(q), shape.value_dim),
            self.by_value_head("a", a, FLOATS, len(q)),
            self.by_value_head("b", b, FLOATS, len(q)),
        )

    def by_value_head(
        self, name: str, tensor: Tensor, dtypes: Collection[torch.dtype], length: int, *last: int
    ) -> Tensor:
        heads = self._shape.key_heads, self._shape.value_heads // self._shape.key_heads
        if isinstance(tensor, Tensor) and tensor.dim() == 3 + len(last):
            self.tensor(name, tensor, dtypes, length, *heads, *last)
            return tensor
        self.tensor(name, tensor, dtypes, length, self._shape.value_heads, *last)
        return tensor.view(length, *heads, *last)

    def rows(self, rows: Rows) -> None:
        self.tensor("slots", rows.slots, INTEGERS, None)
        self.requests(rows.requests, len(rows.slots))
        self.tensor("starts", rows.starts, INTEGERS, len(rows.slots) + 1, is_dense=True)
        if rows.tokens is not None:
            self.tensor("tokens", rows.tokens, INTEGERS, None, is_dense=True)

    def requests(self, requests: Tensor, length: int | None = None) -> None:
        self.tensor("requests", requests, INTEGERS, length, is_dense=True)
        if len(requests) > _MAX_ROWS:
            raise ValueError(f"a step can have up to {_MAX_ROWS} rows, got {len(requests)}")

    def inputs(self, inputs: Tensor) -> None:
        length = HISTORY + self._shape.max_drafts
        self.tensor("inputs", inputs, FLOATS, None, length, self._shape.channels)

    def matrices(self, matrices: Tensor) -> None:
        shape = self._shape
        sizes = shape.value_heads, shape.value_dim, shape.key_dim
        self.tensor("matrices", matrices, FLOATS, None, *sizes)
        if not matrices[:1].is_contiguous():
            strides = list(matrices.stride())
            raise ValueError(f"each slot of matrices must be contiguous, got the strides {strides}")
