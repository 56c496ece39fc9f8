"""Triton kernels for Gated DeltaNet under speculative decoding. They need torch and triton only.

A step reads a request's recurrent state once and writes it once, as it is after the step's first
token, which is never rejected. Each draft leaves a small entry in a draft log (`Records`), and the
next step replays the accepted entries, as a database replays a redo log.
"""

from kvtide.kernels import reference
from kvtide.kernels._check import check
from kvtide.kernels._commit import Committer
from kvtide.kernels._convolution import convolve
from kvtide.kernels._operands import GatedNorm, Gates, Rows, Shape, States, Tokens
from kvtide.kernels._records import Records
from kvtide.kernels._recurrence import recur

__all__ = [
    "Committer",
    "GatedNorm",
    "Gates",
    "Records",
    "Rows",
    "Shape",
    "States",
    "Tokens",
    "check",
    "convolve",
    "recur",
    "reference",
]
