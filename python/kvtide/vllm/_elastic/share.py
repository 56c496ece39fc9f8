"""A worker's part of its device: extents on one side, the ledger's bytes on the other."""

import time
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple, Protocol

from vllm.utils.math_utils import cdiv

from kvtide._native import Account, Footprint
from kvtide.vllm._elastic.geometry import Geometry


class Usage(NamedTuple):
    """What the engine tells its workers."""

    num_held_blocks: int
    num_cached_blocks: int
    num_needed_extents: int
    is_busy: bool


class Standing(NamedTuple):
    """What a worker's ledger says, in extents."""

    num_allowed: int
    """Its fair share."""
    num_obtainable: int
    """How many more it could have now. Neighbours may still hold the rest of its share."""
    is_held: bool
    """Whether a neighbour wants all mappings to stay as they are."""


class Reply(NamedTuple):
    outcomes: list[bool]
    """Failure is a value, so that the engine hears from every rank."""
    standing: Standing
    mapped_bytes: int
    seconds: float
    """What the commands took."""


class Pages(Protocol):
    def map_extent(self, extent: int, ranges: list[tuple[int, int]]) -> bool: ...

    def unmap_extent(self, extent: int) -> None: ...


class Share:
    def __init__(self, account: Account, geometry: Geometry, extent_size: int, pages: Pages):
        self.account = account
        self._geometry, self._extent_size, self._pages = geometry, extent_size, pages
        self._charged: set[int] = set()
        self._footprint = Footprint(geometry.page_size)
        self._block_bytes = geometry.block_bytes
        self._most_bytes = geometry.most_bytes(extent_size)

    def bytes_to_guarantee(self, num_extents: int) -> int:
        return self._geometry.bytes_to_guarantee(num_extents, self._extent_size)

    def set_terms(
        self, floor: int, step_blocks: int, ceiling: int, overhead: int, capacity: int
    ) -> None:
        """`floor` counts extents, and the last three bytes."""
        stride = self.bytes_to_guarantee(cdiv(step_blocks, self._extent_size))
        self.account.set_terms(self.bytes_to_guarantee(floor), ceiling, overhead, capacity, stride)

    def carry_out(self, commands: Sequence[tuple[int, bool]], usage: Usage) -> Reply:
        """A command is an extent, and whether to map it."""
        started = time.perf_counter()
        outcomes = [self._map(it) if is_map else self._unmap(it) for it, is_map in commands]
        seconds = time.perf_counter() - started
        self._report(usage)
        return Reply(outcomes, self._standing(), self.account.mapped, seconds)

    def charge(self, extent: int) -> bool:
        """Pay for an extent, unless that is done."""
        if extent not in self._charged:
            ranges = self._ranges(extent)
            if not self.account.charge(self._footprint.cost(ranges)):
                return False
            self._footprint.add(ranges)
            self._charged.add(extent)
        return True

    def _credit(self, extent: int) -> None:
        self._charged.remove(extent)
        self._footprint.remove(self._ranges(extent))
        self.account.credit(self.account.mapped - self._footprint.mapped_bytes)

    def _map(self, extent: int) -> bool:
        if not self.charge(extent):
            return False
        if not (is_mapped := self._pages.map_extent(extent, self._ranges(extent))):
            self._credit(extent)
        return is_mapped

    def _unmap(self, extent: int) -> bool:
        """Also sent to undo a map that failed on some rank, which may be this one."""
        if extent in self._charged:
            self._pages.unmap_extent(extent)
            self._credit(extent)
        return True

    def _report(self, usage: Usage) -> None:
        more, block = usage.num_needed_extents - len(self._charged), self._block_bytes
        each = self._most_bytes if more > 0 else self._extent_size * block
        needed = max(self.account.mapped + more * each, 0)
        in_use, cached = usage.num_held_blocks * block, usage.num_cached_blocks * block
        self.account.report(in_use, cached, needed, usage.is_busy)

    def _standing(self) -> Standing:
        account = self.account
        headroom = account.target() - account.mapped
        num_allowed = len(self._charged) + headroom // (self._extent_size * self._block_bytes)
        room = min(headroom, account.room())
        return Standing(num_allowed, self._num_that_fit(room), account.is_held())

    def _num_that_fit(self, room: int) -> int:
        """Never too many, or the other ranks would map an extent only to undo it."""
        if room >= self._most_bytes:
            return room // self._most_bytes
        # The core maps the lowest first, which may share pages with those that are mapped.
        extent = next(it for it in count() if it not in self._charged)
        exists = extent * self._extent_size < self._geometry.num_blocks
        return int(exists and self._footprint.cost(self._ranges(extent)) <= room)

    def _ranges(self, extent: int) -> list[tuple[int, int]]:
        return self._geometry.ranges(extent, self._extent_size)
