"""Keeps a user's connector from giving back blocks of old weights.

A reset at the change is not enough. A connector goes on storing the blocks of the requests that
run across the change, and can refuse a reset while it copies. So it gives no hits until the device
has no old block left, and one more reset has succeeded. One that offers no reset gives no more
hits for the weights that changed.
"""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.logger import init_logger
from vllm.v1.request import Request

from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._compat import releases
from kvtide.vllm._connectors import is_prefilled_elsewhere
from kvtide.vllm._patches import patched

logger = init_logger("vllm.kvtide")


def users_connectors_in(connector: Any) -> Iterator[Any]:
    """The connectors under a scheduler's, without the host tier and any `MultiConnector`."""
    if hasattr(connector, "sub_connectors"):
        for child in connector.sub_connectors:
            yield from users_connectors_in(child)
    elif connector is not None and not type(connector).__module__.startswith("kvtide."):
        yield connector


def offers_reset(connector: Any) -> bool:
    return type(connector).reset_cache is not KVConnectorBase_V1.reset_cache


class ConnectorReset:
    """Hooks on one connector that offers a reset, and on its scheduler."""

    def __init__(self, connector: Any, manager: CacheManager) -> None:
        self.connector, self._manager = connector, manager
        self._is_due = False

    def on_change(self) -> None:
        """Resets at once, since a connector expects a block that it stores to keep its hash."""
        self._is_due = not self._reset() or self._manager.core.has_old_blocks
        if self._is_due:
            name = type(self.connector).__name__
            logger.info("kvtide takes no hits from %s until the old weights' blocks are gone", name)

    def schedule(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if self._is_due and not self._manager.core.has_old_blocks:
            self._is_due = not self._reset()
            if not self._is_due:
                logger.info("kvtide takes hits from %s again", type(self.connector).__name__)
        return stock(*args, **kwargs)

    def get_num_new_matched_tokens(
        self, stock: Callable[[Request, int], object], request: Request, num_computed_tokens: int
    ) -> object:
        self._is_due |= self._manager.adapters.is_outdated(request)
        if not self._is_due:
            return stock(request, num_computed_tokens)
        return _no_hit(stock, request, num_computed_tokens)

    def _reset(self) -> bool:
        return releases.reset_connector(self.connector, self._manager.get_block_ids)


class ConnectorWithoutReset:
    """A hook on one connector that may keep blocks, and offers no reset."""

    def __init__(self, connector: Any, manager: CacheManager) -> None:
        self.connector, self._manager = connector, manager
        # None stands for the model's own weights.
        self._changed: set[Adapter | None] = set()

    def on_change(self, adapter: Adapter | None) -> None:
        if self._changed.isdisjoint((None, adapter)):
            logger.warning(
                "%s offers no reset, so kvtide takes no more hits from it for %s. To have them "
                "again, clear its store and restart the engine.",
                type(self.connector).__name__,
                "any request" if adapter is None else f"the adapter {adapter.name!r}",
            )
        self._changed.add(adapter)
        self._manager.has_stale_connector = True

    def get_num_new_matched_tokens(
        self, stock: Callable[[Request, int], object], request: Request, num_computed_tokens: int
    ) -> object:
        adapter = None if request.lora_request is None else Adapter.of(request.lora_request)
        # What a prefill engine hands over has been computed for this very request.
        if self._changed.isdisjoint((None, adapter)) or is_prefilled_elsewhere(request):
            return stock(request, num_computed_tokens)
        return _no_hit(stock, request, num_computed_tokens)


def _no_hit(
    stock: Callable[[Request, int], object], request: Request, num_computed_tokens: int
) -> tuple[int, bool]:
    # The connector must still see the request, as it does one that may not read the cache.
    with patched(request, "prefix_cache_hit_limit", 0):
        stock(request, num_computed_tokens)
    return 0, False
