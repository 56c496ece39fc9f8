"""Keeps vLLM's two offloading connectors right while blocks are merged, moved and unmapped.

Each has its own copy of every request's rows, to which it only appends, and stores from that at a
later step. So a row that changes is corrected there too.

`SimpleCPUOffloadConnector` pins what it copies. `OffloadingConnector` pins nothing: it counts on a
running request to keep its blocks, and waits for a store only when a block is handed out again,
which an unmapped block never is. So the core is told which blocks it is copying.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Self

from kvtide._native import Manager
from kvtide.vllm._connectors import OFFLOADING, SIMPLE_OFFLOADING

_Rows = Iterator[tuple[int, list[int]]]
"""A connector's copy of a request's rows, each with its group."""


class _Offloading:
    def __init__(self, connector: Any) -> None:
        self._scheduler = connector.connector_scheduler
        self.requests = self._scheduler._req_status

    def rows_of(self, state: Any) -> _Rows:
        groups = zip(self._scheduler.config.kv_group_configs, state.group_states, strict=True)
        return ((group.group_idx, row.block_ids) for group, row in groups)

    def unpinned_blocks(self, core: Manager) -> Iterator[int]:
        for job in self._scheduler._job_statuses.values():
            if job.is_store:
                yield from chain(job.fenced_block_ids or (), job.deferred_fence_block_ids or ())
            elif job.req_id in core:
                # The connector does not remember where a load goes.
                yield from chain(*core.blocks(job.req_id))
        for state in self.requests.values():
            # An ended request's stores can begin many steps later, if the host is short of room.
            if state.req.is_finished() and not state.finished_signaled:
                yield from chain.from_iterable(row for _, row in self.rows_of(state))


class _SimpleOffloading:
    def __init__(self, connector: Any) -> None:
        # It has no manager if prefix caching is off.
        self.requests = getattr(connector.scheduler_manager, "_reqs_to_store", {})

    def rows_of(self, state: Any) -> _Rows:
        return enumerate(state.block_ids)

    def unpinned_blocks(self, core: Manager) -> Iterator[int]:
        return iter(())


_KINDS: dict[str, type[_Offloading | _SimpleOffloading]] = {
    OFFLOADING: _Offloading,
    SIMPLE_OFFLOADING: _SimpleOffloading,
}


class Fence:
    def __init__(self, connectors: list[_Offloading | _SimpleOffloading], core: Manager) -> None:
        self._connectors, self._core = connectors, core
        self.update()

    @classmethod
    def around(cls, connector: Any, core: Manager) -> Self | None:
        """The fence for a scheduler's connector, if it needs one."""
        connectors = list(_offloading_connectors(connector))
        return cls(connectors, core) if connectors else None

    def update(self) -> None:
        """Tells the core which blocks are being copied. Call it before any is given up."""
        blocks = (connector.unpinned_blocks(self._core) for connector in self._connectors)
        self._core.set_being_copied(list(chain(*blocks)))

    def correct_rows(self, request_ids: Iterable[str] | None = None) -> None:
        """Gives the connectors the blocks that these requests have now, or that all have."""
        for connector in self._connectors:
            for request_id in connector.requests if request_ids is None else request_ids:
                if request_id not in self._core or request_id not in connector.requests:
                    continue
                rows = self._core.blocks(request_id)
                for group, copy in connector.rows_of(connector.requests[request_id]):
                    # The connector has put the null block where it must not store from.
                    current = [old and new for old, new in zip(copy, rows[group], strict=False)]
                    copy[: len(current)] = current


def _offloading_connectors(connector: Any) -> Iterator[_Offloading | _SimpleOffloading]:
    for child in getattr(connector, "sub_connectors", ()):
        yield from _offloading_connectors(child)
    kind = type(connector)
    if kind.__module__.startswith("vllm.") and kind.__name__ in _KINDS:
        yield _KINDS[kind.__name__](connector)
