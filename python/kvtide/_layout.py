"""The shape of a cache, as `kvtide._native.Manager` reads it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """The core's `Group`. `sizes` are the fields of its `LayerKind`."""

    kind: str
    sizes: tuple[int, ...]
    block_size: int
    is_cached: bool
    is_zeroed: bool
    max_held: int | None
    same_step_hits: bool = True


@dataclass(frozen=True)
class Layout:
    """The core's `Layout`, `Settings` and `Eviction`."""

    num_blocks: int
    groups: list[Group]
    hash_size: int
    hash_lookahead: int
    hits_inside_blocks: bool
    junctions_inside_blocks: bool
    retention_interval: int | None
    min_last_chunk: int
    max_steps_in_flight: int
    eviction: str
    detached_checkpoints: bool = False
