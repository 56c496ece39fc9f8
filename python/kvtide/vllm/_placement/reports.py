"""What a rank tells the API servers: the size of its tiers, and when it has lost its cache.

A server asks for the next report, and the rank answers once there is one. So a reset is known at
once, an idle rank is never woken, and it all works under --disable-log-stats.
"""

import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvtide._placement import Capacity
from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._cache.manager import CacheManager

CALL = "kvtide_next_report"


class Report(NamedTuple):
    serial: int
    capacity: Capacity
    version: int
    """Changes with each loss of the whole cache. A rank that takes another's place has its own."""
    adapter_changes: list[tuple[str, str, int]]
    """The name and path of each adapter whose weights have changed, and how often they have."""


def capacity_of(scheduler: Any) -> Capacity:
    """An elastic pool counts whole, since it grows with what it is sent."""
    manager: CacheManager = scheduler.kv_cache_manager
    layout, longest = manager.layout, manager.max_model_len
    tokens_per_block = longest / max(manager.core.blocks_to_serve(longest), 1)
    # A connector also keeps copies of what the device has.
    beyond_device = max((manager.connectors.num_blocks_given_back or 0) - layout.num_blocks, 0)
    return Capacity(
        device_tokens=int(layout.num_blocks * tokens_per_block),
        host_tokens=int(max(layout.num_host_blocks, beyond_device) * tokens_per_block),
        shared_tokens=int(manager.num_disk_blocks * tokens_per_block),
        max_requests=scheduler.max_num_running_reqs,
    )


class Reports:
    """Hooks on a rank's cache manager, and on the object that follows its weights."""

    def __init__(self, scheduler: Any, changes: Any) -> None:
        self._manager: CacheManager = scheduler.kv_cache_manager
        self._changes, self._adapter_changes = changes, Counter[Adapter]()
        self._latest = Report(0, capacity_of(scheduler), 1 + secrets.randbits(52), [])
        self._waiting: list[Future[Report]] = []

    def next_report(self, known_serial: int | None) -> Report | Future[Report]:
        if known_serial != self._latest.serial:
            return self._latest
        self._waiting.append(future := Future[Report]())
        return future

    def reset_prefix_cache(self, stock: Callable[[], bool]) -> bool:
        host = self._manager.host
        if (has_reset := stock()) and not (host and host.survives_resets):
            self._publish(has_lost_all=True)
        return has_reset

    def apply(self, stock: Callable[..., None], cause: str, adapter: Adapter | None = None) -> None:
        stock(cause, adapter)
        if self._changes.keeps_cache:
            return
        if adapter is not None:
            self._adapter_changes[adapter] += 1
        self._publish(has_lost_all=adapter is None)

    def _publish(self, has_lost_all: bool) -> None:
        serial, capacity, version, _ = self._latest
        adapters = [(name, path, count) for (name, path), count in self._adapter_changes.items()]
        self._latest = Report(serial + 1, capacity, version + has_lost_all, adapters)
        while self._waiting:
            self._waiting.pop().set_result(self._latest)
