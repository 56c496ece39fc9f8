"""Keeps an elastic pool from unmapping the blocks that vLLM's `OffloadingConnector` is storing.

That connector pins nothing. It waits for a store only when the block is handed out again, and an
unmapped block never is.
"""

from collections.abc import Collection, Iterator
from typing import Any, Self

from kvtide._native import Manager


class Fence:
    def __init__(self, pending: list[Collection[int]], core: Manager) -> None:
        self._pending, self._core = pending, core
        self.update()

    @classmethod
    def around(cls, connector: Any, core: Manager) -> Self | None:
        """The fence for a scheduler's connector, if it needs one."""
        pending = list(_blocks_with_pending_stores(connector))
        return cls(pending, core) if pending else None

    def update(self) -> None:
        self._core.set_being_copied([block for blocks in self._pending for block in blocks])


def _blocks_with_pending_stores(connector: Any) -> Iterator[Collection[int]]:
    for child in getattr(connector, "sub_connectors", ()):
        yield from _blocks_with_pending_stores(child)
    if type(connector).__name__ == "OffloadingConnector":
        yield connector.connector_scheduler._block_id_to_pending_jobs
