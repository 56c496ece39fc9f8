"""A worker's maps and unmaps. It charges the ledger before a map, and credits it after an unmap.

A call's extents are handled as one batch: with one charge or credit, and with one request to the
driver, in which adjacent pages share their calls.
"""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count, filterfalse
from typing import Protocol

from kvtide._elastic.geometry import BufferGeometry, Ranges
from kvtide._elastic.messages import (
    Allowance,
    BlockUsage,
    Bounds,
    ByteUsage,
    Claim,
    Claims,
    ExtentOp,
    Reply,
    SleepRequest,
    Turn,
)
from kvtide._native import Account, ByteAllowance, Footprint
from kvtide._sizes import cdiv, format_size

# vLLM shows only the loggers under its own name.
logger = logging.getLogger("vllm.kvtide")


class Pages(Protocol):
    """The memory behind a worker's KV buffer."""

    def map_extents(self, extents: Mapping[int, Ranges]) -> bool:
        """Maps all of the extents or none. Returns whether it mapped them."""

    def unmap_extents(self, extents: Sequence[int]) -> None: ...


class ExtentMapper:
    """Converts between the engine's extents and the ledger's bytes."""

    def __init__(self, account: Account, geometry: BufferGeometry, extent_size: int, pages: Pages):
        self.account = account
        self._geometry, self._extent_size, self._pages = geometry, extent_size, pages
        self._charged: set[int] = set()
        self._footprint = Footprint(geometry.page_size)
        self._block_bytes = geometry.block_bytes
        self._most_bytes = geometry.most_bytes(extent_size)
        self._logged: tuple[str, Bounds] | None = None
        self.buffer_bytes = geometry.leading_bytes(geometry.num_blocks)
        """The bytes that mapping the whole pool takes."""
        self._min_extents = self._min_bytes = 0

    def set_min(self, num_extents: int) -> int:
        """Returns the bytes of a `min` of this many extents, which the core keeps at the start."""
        self._min_extents = num_extents
        self._min_bytes = self._geometry.leading_bytes(num_extents * self._extent_size)
        return self._min_bytes

    def bytes_to_guarantee(self, num_extents: int) -> int:
        """The bytes that are enough for this many extents, wherever those past the `min` lie."""
        if (num_more := num_extents - self._min_extents) < 0:
            return self._geometry.leading_bytes(num_extents * self._extent_size)
        return min(self._min_bytes + num_more * self._most_bytes, self.buffer_bytes)

    def execute(self, operations: Sequence[ExtentOp], usage: BlockUsage) -> Reply:
        """Carries out the controller's call, and answers it."""
        started, has_mapped = time.perf_counter(), True
        if operations:
            # An undo can name extents whose map failed on this rank.
            self._unmap([it for it, is_map in operations if not is_map and it in self._charged])
            has_mapped = self._map({it: self._ranges(it) for it, is_map in operations if is_map})
        seconds = time.perf_counter() - started
        allowance = self.account.poll(self._in_bytes(usage), self._claims_in_bytes(usage.claims))
        self._log_changes(bounds := Bounds(allowance.budget, allowance.limit))
        mapped_bytes = self._footprint.mapped_bytes
        return Reply(has_mapped, self._in_extents(allowance), mapped_bytes, seconds, bounds)

    def charge_first_extent(self) -> bool:
        return self._charge({0: self._ranges(0)})

    def _charge(self, extents: Mapping[int, Ranges]) -> bool:
        """Charges for those extents that are not yet charged. Returns whether there was room."""
        if ranges := _joined(it for extent, it in extents.items() if extent not in self._charged):
            if not self.account.charge(self._footprint.cost(ranges)):
                return False
            self._footprint.add(ranges)
            self._charged.update(extents)
        return True

    def _credit(self, extents: Sequence[int]) -> None:
        self._charged.difference_update(extents)
        self._footprint.remove(_joined(map(self._ranges, extents)))
        self.account.credit(self.account.mapped - self._footprint.mapped_bytes)

    def _map(self, extents: Mapping[int, Ranges]) -> bool:
        if not self._charge(extents):
            return False
        if extents and not self._pages.map_extents(extents):
            self._credit(list(extents))
            return False
        return True

    def _unmap(self, extents: Sequence[int]) -> None:
        if extents:
            self._pages.unmap_extents(extents)
            self._credit(extents)

    def _in_bytes(self, usage: BlockUsage) -> ByteUsage:
        num_in_use, num_evictable, num_needed, num_wanted, is_busy, is_asleep, may_sleep, _ = usage
        in_use, cached = num_in_use * self._block_bytes, num_evictable * self._block_bytes
        needed, wanted = self._bytes_with(num_needed), self._bytes_with(num_wanted)
        return ByteUsage(in_use, cached, needed, wanted, is_busy, is_asleep, may_sleep)

    def _claims_in_bytes(self, claims: Claims) -> Claims:
        alone = [Claim(ticket, self.bytes_to_guarantee(size)) for ticket, size in claims.alone]
        if (running := claims.running) is None:
            return Claims(alone)
        return Claims(alone, Claim(running.ticket, self._bytes_with(running.size)))

    def _num_guaranteed(self, num_bytes: int) -> int:
        """The inverse of `bytes_to_guarantee`."""
        if num_bytes >= self.buffer_bytes:
            return cdiv(self._geometry.num_blocks, self._extent_size)
        return self._min_extents + (num_bytes - self._min_bytes) // self._most_bytes

    def _num_with(self, num_bytes: int) -> int:
        """An upper bound on the extents, were the worker to have this many bytes mapped."""
        more = num_bytes - self._footprint.mapped_bytes
        return len(self._charged) + more // (self._extent_size * self._block_bytes)

    def _bytes_with(self, num_extents: int) -> int:
        """An upper bound on the mapped bytes, were the worker to have this many extents."""
        num_more = num_extents - len(self._charged)
        each = self._most_bytes if num_more > 0 else self._extent_size * self._block_bytes
        return max(self._footprint.mapped_bytes + num_more * each, 0)

    def _in_extents(self, allowance: ByteAllowance) -> Allowance:
        allowed = allowance.target + allowance.spare
        unused = allowed - self._footprint.mapped_bytes
        # The pool's last extent can be a short one.
        num_allowed = max(self._num_with(allowed), self._num_guaranteed(allowed))
        num_obtainable = self._num_that_fit(min(unused, allowance.max_charge))
        request = SleepRequest.NONE
        if allowance.should_sleep_for_wake:
            request = SleepRequest.FOR_WAKE
        elif allowance.should_sleep_for_start:
            request = SleepRequest.FOR_START
        granted, passing = map(self._num_guaranteed, (allowance.granted, allowance.passing))
        turn = Turn(allowance.blocked_ticket, granted, passing, allowance.is_over_share)
        num_in_reach = self._num_with(allowance.reach)
        return Allowance(
            num_allowed, num_obtainable, allowance.is_frozen, request, num_in_reach, turn
        )

    def _num_that_fit(self, room: int) -> int:
        """The number of further extents that are sure to fit in `room` bytes.

        It must never be too high, or the other ranks would map an extent only to undo it.
        """
        if room >= self._most_bytes:
            return room // self._most_bytes
        # The core maps the lowest extent first, which may share pages with those that are mapped.
        extent = next(filterfalse(self._charged.__contains__, count()))
        exists = extent * self._extent_size < self._geometry.num_blocks
        return int(exists and self._footprint.cost(self._ranges(extent)) <= room)

    def _log_changes(self, bounds: Bounds) -> None:
        """Logs what an operator's command or a neighbour's exit has changed."""
        name = self.account.name
        if (name, bounds) == self._logged:
            return
        old_name, old_bounds = self._logged or (name, Bounds(bounds.budget))
        self._logged = name, bounds
        if name != old_name:
            logger.info("kvtide's engine %r is now named %r", old_name, name)
        for what, old, new in zip(Bounds._fields, old_bounds, bounds, strict=True):
            if new != old:
                sizes = ("none" if it is None else format_size(it) for it in (old, new))
                logger.info("kvtide's %s for engine %r changed from %s to %s", what, name, *sizes)

    def _ranges(self, extent: int) -> Ranges:
        return self._geometry.ranges(extent, self._extent_size)


def _joined(extents: Iterable[Ranges]) -> Ranges:
    return list(chain.from_iterable(extents))
