"""What an engine's controller and its workers say to each other."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

# The time between polls of the ledger, for an engine that is idle or is waiting for something.
POLL_SECONDS = 0.02


class ExtentOp(NamedTuple):
    """A map or an unmap of one extent."""

    extent: int
    is_map: bool


class BlockUsage(NamedTuple):
    """What the engine uses and needs. Its workers write this in the ledger."""

    num_blocks_in_use: int
    num_evictable_blocks: int
    num_needed_extents: int
    is_busy: bool


class Allowance(NamedTuple):
    """What a worker's ledger allows it, in extents."""

    num_allowed: int
    """The worker's fair share, which the ledger calls its target."""
    num_obtainable: int
    """The number that it could add now. Its neighbours may still have the rest of its share."""
    is_frozen: bool
    """Whether a neighbour needs all mappings on the device to stay as they are."""


class Reply(NamedTuple):
    """A worker's answer to a call."""

    outcomes: list[bool]
    """Whether each operation succeeded. A failure is a value, so that every rank is heard."""
    allowance: Allowance
    mapped_bytes: int
    seconds: float
    """The time that the operations took."""


Send = Callable[[list[ExtentOp], BlockUsage], Future[list[Reply]]]
"""A function that calls `ExtentMapper.execute` on every rank."""
