"""The shape of a cache. The core's types of the same names document each field."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class LayerKind:
    """What a group's layers read. Each subclass is a variant of the core's `LayerKind`."""

    name: ClassVar[str]
    """The kind's name in messages and in the JSON of `kvtide replay`."""


@dataclass(frozen=True)
class FullAttention(LayerKind):
    name = "full attention"


@dataclass(frozen=True)
class Rswa(LayerKind):
    name = "prompt and window"
    window: int


@dataclass(frozen=True)
class SlidingWindow(LayerKind):
    name = "sliding window"
    lookback: int
    extra_retained: int = 0


@dataclass(frozen=True)
class DraftWindow(LayerKind):
    name = "draft window"
    lookback: int
    extra_retained: int
    tail: int


@dataclass(frozen=True)
class ChunkedLocal(LayerKind):
    name = "chunked local"
    chunk: int


@dataclass(frozen=True)
class CrossAttention(LayerKind):
    name = "cross attention"


@dataclass(frozen=True)
class Fixed(LayerKind):
    name = "fixed"
    num_blocks: int


@dataclass(frozen=True)
class State(LayerKind):
    name = "state"
    num_speculative: int = 0
    checkpoint_stride: int | None = None


@dataclass(frozen=True)
class Group:
    """A group of layers that share one block table."""

    kind: LayerKind
    block_size: int
    is_cached: bool
    is_zeroed: bool
    max_blocks_per_request: int | None
    same_step_hits: bool = True


@dataclass(frozen=True)
class Layout:
    """The core's `Layout`, `Settings` and `Eviction`."""

    num_blocks: int
    groups: list[Group]
    hash_block_size: int
    hash_lookahead: int
    partial_hash_hits: bool
    shared_prefix_checkpoint: bool
    retention_interval: int | None
    extra_checkpoints: bool
    """Whether an interval of 0 stands for the core's `StateRetention::AsRoomAllows`."""
    min_last_chunk: int
    max_steps_in_flight: int
    eviction: str
    detached_checkpoints: bool = False
    num_host_blocks: int = 0
