"""The kernels' operands, with their layouts."""

from dataclasses import asdict, dataclass
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)

HISTORY = 3
"""The number of earlier inputs that a token's convolution sees."""

_MAX_KEY_DIM = 256


@dataclass(frozen=True)
class Shape:
    """The sizes of one layer on one tensor-parallel rank."""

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
        """The number of the convolution's channels: all queries, then keys, then values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def split(self, qkv: Tensor, a: Tensor, b: Tensor) -> "Tokens":
        """Splits `qkv`, which is `[token, channel]`, into views of q, k and v."""
        if qkv.shape[1:] != (self.channels,):
            found = list(qkv.shape)
            raise ValueError(f"qkv must have the shape [any, {self.channels}], got {found}")
        if self.key_dim == self.value_dim:  # Equal dims, as is usual, take half the calls to torch.
            heads = qkv.view(qkv.shape[0], 2 * self.key_heads + self.value_heads, self.key_dim)
            q, k, v = heads.split_with_sizes([self.key_heads, self.key_heads, self.value_heads], 1)
            return Tokens(q, k, v, a, b)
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


class GatedNorm(NamedTuple):
    """The gated RMSNorm of each head's output: `o / rms(o) * weight * activation(gate)`."""

    gate: Tensor
    """The projection that the models call z, shaped like `Tokens.v`."""
    weight: Tensor
    """The norm's scale, `[value dim]`."""
    eps: float
    activation: Literal["silu", "sigmoid"] = "silu"


class States(NamedTuple):
    """A layer's state slots. Slot 0 is null."""

    inputs: Tensor
    """The conv states, `[slot, 3 + max drafts, channel]`. The first 3 are the history."""
    matrices: Tensor
    """The recurrent states, `[slot, value head, value dim, key dim]`, contiguous inside a slot."""


class Rows(NamedTuple):
    """The requests of a step. Each has one token and then its drafts, or nothing."""

    starts: Tensor
    """The offset in `tokens` at which each row starts, and then the last row's end."""
    slots: Tensor
    """Each row's state slot, which is 0 or less for a row that is only padding."""
    requests: Tensor
    """Each row's request number, which indexes the draft log."""
    tokens: Tensor | None = None
    """The places of the rows' tokens in the batch, or None if they are in order from its start."""
