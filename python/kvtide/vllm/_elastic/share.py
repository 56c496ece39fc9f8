"""An engine's part of one device: extents on one side, the ledger's bytes on the other."""

from collections.abc import Sequence

from vllm.utils.math_utils import cdiv

from kvtide._native import Account, Footprint
from kvtide.vllm._elastic.geometry import Geometry


class Share:
    def __init__(self, account: Account, geometries: Sequence[Geometry], extent_size: int) -> None:
        """There is a geometry for each of the engine's workers on this device."""
        self.account = account
        self._workers = [(it, Footprint(it.page_size)) for it in geometries]
        self._extent_size, self._num_extents = extent_size, 0
        self._block_bytes = sum(it.block_bytes for it in geometries)
        self._most_bytes = sum(it.most_bytes(extent_size) for it in geometries)
        self._target = 0

    def bytes_to_guarantee(self, num_extents: int) -> int:
        """Enough for any `num_extents` extents, wherever they lie."""
        whole_pool = sum(it.most_bytes(it.num_blocks) for it, _ in self._workers)
        return min(num_extents * self._most_bytes, whole_pool)

    def set_terms(
        self, floor: int, step_blocks: int, ceiling: int, overhead: int, capacity: int
    ) -> None:
        """`floor` counts extents, and the last three bytes."""
        stride = self.bytes_to_guarantee(cdiv(step_blocks, self._extent_size))
        self.account.set_terms(self.bytes_to_guarantee(floor), ceiling, overhead, capacity, stride)

    def report(self, num_held: int, num_cached: int, num_needed: int, is_busy: bool) -> None:
        """`num_needed` counts extents, and the others blocks."""
        more = num_needed - self._num_extents
        each = self._most_bytes if more > 0 else self._extent_size * self._block_bytes
        needed = max(self.account.mapped + more * each, 0)
        in_use, cached = num_held * self._block_bytes, num_cached * self._block_bytes
        self.account.report(in_use, cached, needed, is_busy)

    def num_extents_allowed(self) -> int:
        self._target = self.account.target()
        room = self._target - self.account.mapped
        return self._num_extents + room // (self._extent_size * self._block_bytes)

    def charge(self, extent: int, is_owed: bool) -> bool:
        """An extent that `is_owed`, as part of the floor, may pass the latest target."""
        spans = [(pages, it.ranges(extent, self._extent_size)) for it, pages in self._workers]
        cost = sum(pages.cost(ranges) for pages, ranges in spans)
        is_wanted = is_owed or self.account.mapped + cost <= self._target
        if not (is_wanted and self.account.charge(cost)):
            return False
        for pages, ranges in spans:
            pages.add(ranges)
        self._num_extents += 1
        return True

    def credit(self, extent: int) -> None:
        for geometry, pages in self._workers:
            pages.remove(geometry.ranges(extent, self._extent_size))
        self._num_extents -= 1
        still_mapped = sum(pages.mapped_bytes for _, pages in self._workers)
        self.account.credit(self.account.mapped - still_mapped)
