"""A worker's maps and unmaps. It charges the ledger before a map, and credits it after an unmap."""

import time
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from kvtide._elastic.geometry import BufferGeometry
from kvtide._elastic.messages import Allowance, BlockUsage, ExtentOp, Reply
from kvtide._native import Account, Footprint
from kvtide._sizes import cdiv


class Pages(Protocol):
    """The memory behind a worker's KV buffer. A range is an offset and a length in bytes."""

    def map_extent(self, extent: int, ranges: list[tuple[int, int]]) -> bool: ...

    def unmap_extent(self, extent: int) -> None: ...


class ExtentMapper:
    """Converts between the engine's extents and the ledger's bytes."""

    def __init__(self, account: Account, geometry: BufferGeometry, extent_size: int, pages: Pages):
        self.account = account
        self._geometry, self._extent_size, self._pages = geometry, extent_size, pages
        self._charged: set[int] = set()
        self._footprint = Footprint(geometry.page_size)
        self._block_bytes = geometry.block_bytes
        self._most_bytes = geometry.most_bytes(extent_size)

    def bytes_to_guarantee(self, num_extents: int) -> int:
        return self._geometry.bytes_to_guarantee(num_extents, self._extent_size)

    def set_quota(
        self, min_extents: int, step_blocks: int, max_bytes: int, overhead: int, capacity: int
    ) -> None:
        """Writes the worker's bounds in the ledger. `overhead` and `capacity` are in bytes."""
        min_bytes = self.bytes_to_guarantee(min_extents)
        step_bytes = self.bytes_to_guarantee(cdiv(step_blocks, self._extent_size))
        self.account.set_quota(min_bytes, max_bytes, overhead, capacity, step_bytes)

    def execute(self, operations: Sequence[ExtentOp], usage: BlockUsage) -> Reply:
        """Carries out the controller's call, and answers it."""
        started = time.perf_counter()
        outcomes = [self._map(it) if is_map else self._unmap(it) for it, is_map in operations]
        seconds = time.perf_counter() - started
        self._report(usage)
        return Reply(outcomes, self._allowance(), self.account.mapped, seconds)

    def charge(self, extent: int) -> bool:
        """Charges the ledger for an extent, unless that is done. Returns whether there was room."""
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
        """Unmaps an extent if it is mapped. An undo can name one whose map failed on this rank."""
        if extent in self._charged:
            self._pages.unmap_extent(extent)
            self._credit(extent)
        return True

    def _report(self, usage: BlockUsage) -> None:
        num_more, block = usage.num_needed_extents - len(self._charged), self._block_bytes
        each = self._most_bytes if num_more > 0 else self._extent_size * block
        needed = max(self.account.mapped + num_more * each, 0)
        in_use, cached = usage.num_blocks_in_use * block, usage.num_evictable_blocks * block
        self.account.report(in_use, cached, needed, usage.is_busy)

    def _allowance(self) -> Allowance:
        account = self.account
        unused_share = account.target() - account.mapped
        num_allowed = len(self._charged) + unused_share // (self._extent_size * self._block_bytes)
        room = min(unused_share, account.max_charge())
        return Allowance(num_allowed, self._num_that_fit(room), account.is_frozen())

    def _num_that_fit(self, room: int) -> int:
        """The number of further extents that are sure to fit in `room` bytes.

        It must never be too high, or the other ranks would map an extent only to undo it.
        """
        if room >= self._most_bytes:
            return room // self._most_bytes
        # The core maps the lowest extent first, which may share pages with those that are mapped.
        extent = next(it for it in count() if it not in self._charged)
        exists = extent * self._extent_size < self._geometry.num_blocks
        return int(exists and self._footprint.cost(self._ranges(extent)) <= room)

    def _ranges(self, extent: int) -> list[tuple[int, int]]:
        return self._geometry.ranges(extent, self._extent_size)
