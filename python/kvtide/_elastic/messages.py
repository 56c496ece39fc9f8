"""The messages between an engine's controller and its workers."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from enum import IntEnum
from typing import NamedTuple

# The time between polls of the ledger, for an engine that is waiting for something.
POLL_SECONDS = 0.02


class ExtentOp(NamedTuple):
    """A map or an unmap of one extent."""

    extent: int
    is_map: bool


class Claim(NamedTuple):
    """The memory in which a long request could run alone. `ledger/claims.rs` has the rules."""

    ticket: int
    """The request's time of arrival, in microseconds."""
    size: int


class Claims(NamedTuple):
    """An engine's claims. Their sizes are in extents, until a worker converts them to bytes."""

    alone: Sequence[Claim] = ()
    """Those of single requests, from the oldest, without the ones that an older claim covers."""
    running: Claim | None = None
    """That of the running long requests together."""


class Turn(NamedTuple):
    """The long requests that an engine may start. Sizes are in extents."""

    blocked_ticket: int = 0
    """The ticket of the oldest claim on the device that must wait."""
    granted: int = 0
    """The largest claim that a request up to that ticket may have."""
    passing: int = 0
    """The largest claim that any request may have."""
    is_over_share: bool = False
    """Whether running requests keep the engine above its fair share, so that none may start."""

    def covers(self, claim: Claim) -> bool:
        is_granted = claim.ticket <= self.blocked_ticket and claim.size <= self.granted
        return (is_granted or claim.size <= self.passing) and not self.is_over_share

    @classmethod
    def of_all(cls, ranks: Iterable["Turn"]) -> "Turn":
        tickets, granted, passing, are_over = zip(*ranks, strict=True)
        return cls(min(tickets), min(granted), min(passing), any(are_over))


class BlockUsage(NamedTuple):
    """What the engine uses and needs. Its workers write this in the ledger."""

    num_blocks_in_use: int
    num_evictable_blocks: int
    num_needed_extents: int
    num_wanted_extents: int
    """The extents that its blocks fill, plus those that it wants from a neighbour's cache."""
    is_busy: bool
    is_asleep: bool = False
    may_sleep: bool = False
    """Whether it would go to sleep for a neighbour."""
    claims: Claims = Claims()


class ByteUsage(NamedTuple):
    """A worker's part of the `BlockUsage`, as the ledger takes it."""

    in_use: int
    cached: int
    needed: int
    wanted: int
    is_busy: bool
    is_asleep: bool
    may_sleep: bool


class SleepRequest(IntEnum):
    """The reason why a neighbour asks an engine to sleep. A greater one is more pressing."""

    NONE = 0
    FOR_START = 1
    FOR_WAKE = 2


class Allowance(NamedTuple):
    """What a worker's ledger allows it, in extents."""

    num_allowed: int
    """The worker's fair share, and the memory that is nobody's share."""
    num_obtainable: int
    """The extents that it could map now. Neighbours may not yet have freed all of its share."""
    is_frozen: bool
    """Whether a neighbour needs all mappings on the device to stay as they are."""
    sleep_request: SleepRequest = SleepRequest.NONE
    num_in_reach: int = 0
    """The extents that it would get if its requests needed all the memory there is."""
    turn: Turn = Turn()

    @classmethod
    def of_all(cls, ranks: Iterable["Allowance"]) -> "Allowance":
        """What every one of an engine's workers is allowed."""
        allowed, obtainable, are_frozen, requests, in_reach, turns = zip(*ranks, strict=True)
        turn = Turn.of_all(turns)
        return cls(
            min(allowed), min(obtainable), any(are_frozen), max(requests), min(in_reach), turn
        )


class Bounds(NamedTuple):
    """The bytes that an operator allows a worker. None sets no bound."""

    budget: int | None = None
    limit: int | None = None


class Reply(NamedTuple):
    """A worker's answer to a call."""

    has_mapped: bool
    """Whether the maps succeeded: all do, or none.

    A failure is not raised, because the engine needs every rank's reply in order to undo the maps.
    """
    allowance: Allowance
    mapped_bytes: int
    seconds: float
    """The time that the operations took."""
    bounds: Bounds


Send = Callable[[list[ExtentOp], BlockUsage], Future[list[Reply]]]
"""A function that calls `ExtentMapper.execute` on every rank."""
