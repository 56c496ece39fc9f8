"""Gated DeltaNet for one sequence in plain torch, in whatever precision it is given."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from kvtide.kernels._operands import GatedNorm, Gates, Tokens

__all__ = ["convolve", "normalize", "recur"]


def convolve(inputs: Tensor, taps: Tensor) -> Tensor:
    """The causal conv1d with SiLU, from `[history + token, channel]` to `[token, channel]`."""
    return silu((inputs.unfold(0, taps.shape[1], 1) * taps).sum(dim=-1))


def recur(tokens: Tokens, gates: Gates, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The gated delta rule. It yields each token's output, and the state after that token."""
    q, k, v, a, b = tokens
    group = v.shape[1] // k.shape[1]
    queries = _unit(q).repeat_interleave(group, dim=1) * q.shape[-1] ** -0.5
    keys = _unit(k).repeat_interleave(group, dim=1)
    decays = torch.exp(-gates.a_log.exp() * softplus(a + gates.dt_bias))
    strengths = b.sigmoid() * gates.beta_scale
    for query, key, value, decay, strength in zip(queries, keys, v, decays, strengths, strict=True):
        matrix = matrix * decay[:, None, None]
        update = strength[:, None] * (value - _apply(matrix, key))
        matrix = matrix + update[:, :, None] * key[:, None, :]
        yield _apply(matrix, query), matrix


def normalize(outputs: Tensor, norm: GatedNorm) -> Tensor:
    """The gated RMSNorm of `outputs`, which are `[token, value head, value dim]`."""
    gate = silu(norm.gate) if norm.activation == "silu" else norm.gate.sigmoid()
    mean_square = outputs.square().mean(dim=-1, keepdim=True)
    return outputs / (mean_square + norm.eps).sqrt() * norm.weight * gate


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (vectors.square().sum(dim=-1, keepdim=True) + 1e-6).sqrt()


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[:, None, :]).sum(dim=-1)
