"""The messages between the command and its engines' processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NUM_CANDIDATES = 5
"""How many of the likeliest tokens are compared at each position."""


@dataclass(frozen=True)
class Model:
    name: str
    """The name in the report."""
    path: str
    """What vLLM loads."""
    tiny: str | None = None
    """Which of the tiny models to build at `path`."""


@dataclass(frozen=True)
class Setup:
    """How an engine differs from the one that the user's flags describe."""

    name: str
    options: dict[str, Any] | None
    """kvtide's options, laid over the user's. None starts stock."""
    drafts: bool = False
    """Whether a tiny model drafts with its MTP head."""


@dataclass
class Answer:
    """A greedy answer, with the logprobs of the likeliest tokens at each of its positions."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)
    num_cached_tokens: int = 0
    is_finished: bool = False


@dataclass(frozen=True)
class Job:
    """One engine's work: rows to run on kvtide, or answers for stock to score."""

    model: Model
    flags: list[str]
    setup: Setup
    folder: Path
    rows: list[str] = field(default_factory=list)
    answers: dict[str, list[Answer]] = field(default_factory=dict)


@dataclass(frozen=True)
class Started:
    """What a running engine turned out to be."""

    device: str
    dtype: str
    cuda_graphs: str
    block_size: int
    max_model_len: int
    has_prefix_caching: bool
    uses_dedup: bool
    has_extra_checkpoints: bool
    has_gdn_layers: bool
    can_draft: bool
    pipeline_stages: int
    user_options: dict[str, Any]


@dataclass(frozen=True)
class Ran:
    """A row's event happened, and `evidence` describes it."""

    row: str
    evidence: str
    answers: list[Answer]


@dataclass(frozen=True)
class Unproven:
    """A row ran without an error, but its event did not happen."""

    row: str
    reason: str


@dataclass(frozen=True)
class Calibrated:
    """Stock's largest differences from itself, in logprob."""

    noise: float
    """Between decoding in a batch and one prefill."""
    signal: float
    """Between the right context and a wrong one."""


@dataclass(frozen=True)
class Scored:
    """Stock's logprobs for the candidates of a row's answers."""

    row: str
    logprobs: list[list[list[float]]]


@dataclass(frozen=True)
class Stopped:
    """The engine ended before its job did."""

    reason: str
    log: str = ""


Message = Started | Ran | Unproven | Calibrated | Scored | Stopped
