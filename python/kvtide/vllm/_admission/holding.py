"""Whether the core may hold requests, and what the engine does while it does."""

import time
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from kvtide._elastic.controller import Supply
from kvtide._native import Admission
from kvtide.vllm._cache.manager import CacheManager

logger = init_logger("vllm.kvtide")

# The time with no request held after which the log says that holding has ended.
_QUIET_SECONDS = 60
# An engine that holds every request sleeps this long between steps, and so does not spin.
_NAP_SECONDS = 0.01


class Holding:
    def __init__(self, scheduler: Any, core: Admission) -> None:
        self._scheduler, self._core = scheduler, core
        self._manager: CacheManager = scheduler.kv_cache_manager
        parallel = scheduler.vllm_config.parallel_config
        self.why_off = self._manager.connectors.why_misses_may_load
        # vLLM leaves a data-parallel size above 1 only to ranks that step together.
        has_own_launcher = parallel.distributed_executor_backend == "external_launcher"
        self._is_waited_for = parallel.data_parallel_size > 1 or has_own_launcher
        self.last_held: float | None = None
        """The last time that a request was held, until the log has said that holding ended."""

    def is_allowed(self) -> bool:
        return self.why_off is None and not can_grow(self._manager)

    def log(self, now: float) -> None:
        """Logs one line when holding starts, and one when it has ended."""
        if self._core.num_held:
            if self.last_held is None:
                logger.info(
                    "kvtide is holding requests back, since they would evict contexts that are "
                    "about to return. More KV memory would let them run."
                )
            self.last_held = now
        elif self.last_held is not None and now - self.last_held > _QUIET_SECONDS:
            self.last_held = None
            logger.info("kvtide is no longer holding requests back")

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        """A hook on the engine, which would otherwise step again within a millisecond."""
        stock(model_executed)
        is_idle = not (model_executed or self._scheduler.running)
        if is_idle and self._core.num_held and not self._is_waited_for:
            time.sleep(_NAP_SECONDS)


def can_grow(manager: CacheManager) -> bool:
    """Whether an elastic pool may yet get more memory, so that nobody need wait for room."""
    return manager.controller is not None and manager.controller.supply is not Supply.REFUSED
