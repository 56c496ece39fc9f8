"""Lets the core choose which of the scheduler's waiting requests is tried next.

The requests stay in vLLM's own queue, so its counts, aborts and statistics are as they were.
"""

import time
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request

from kvtide._elastic.controller import Supply
from kvtide.vllm import _compat
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._compat.features import ADMISSION
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

# The time with no request held after which the log says that holding has ended.
_QUIET_SECONDS = 60
# An engine that holds every request sleeps this long between steps, and so does not spin.
_NAP_SECONDS = 0.01
_MAX_PRIORITY = 2**63 - 1


def is_wanted(config: VllmConfig) -> bool:
    """Whether kvtide orders the queue. It leaves that to vLLM if vLLM's own settings reorder it."""
    chosen, settings = config.additional_config, config.scheduler_config
    if Options.of(chosen).admission == "stock" or not _compat.can_run(ADMISSION, chosen):
        return False
    return not (
        settings.cache_aware_admission_window
        or settings.max_num_inflight_kv_loads
        or settings.max_async_kv_loads_per_step
    )


class Admission:
    """Stands for the queue in vLLM's loop over waiting requests, with the core's choice as head."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._manager: CacheManager = scheduler.kv_cache_manager
        self._core = self._manager.core
        self._by_priority = scheduler.scheduler_config.policy == "priority"
        self._chosen: Request
        self.clock: Callable[[], float] = lambda: time.monotonic()
        """The time in seconds. It looks the function up anew, since simulations replace it."""
        self.last_held: float | None = None
        """The last time that a request was held, until the log has said that holding ended."""
        self._manager.enable_admission(
            Options.of(scheduler.vllm_config.additional_config).max_wait_s
        )

    def add(self, request: Request, has_run: bool) -> None:
        # A streamed session's prompt can change while it waits.
        reads_cache = self._manager.prefix_cache_lookup_enabled(request) and not request.resumable
        priority = max(-_MAX_PRIORITY, min(request.priority, _MAX_PRIORITY))
        self._core.add_waiter(
            request.request_id,
            request.block_hashes if reads_cache else [],
            request.num_tokens,
            priority if self._by_priority else 0,
            has_run,
            self.clock(),
        )

    def queue_to_try(self) -> Any:
        """The queue whose head the scheduler should try next. It is empty if all should wait."""
        waiting = self._scheduler.waiting
        # A request can reach vLLM's queue unseen, as after a failed load. vLLM's order then holds.
        if len(waiting) != self._core.num_waiting:
            return waiting
        if (name := self._core.choose_waiter(self._may_hold())) is None:
            return ()
        self._chosen = self._scheduler.requests[name]
        return self

    def peek_request(self) -> Request:
        return self._chosen

    def pop_request(self) -> Request:
        """Takes the chosen request out. vLLM's own removal would rebuild a whole priority queue."""
        waiting, ahead = self._scheduler.waiting, []
        while (request := waiting.pop_request()) is not self._chosen:
            ahead.append(request)
        waiting.prepend_requests(reversed(ahead))
        self._core.take_waiter(request.request_id)
        return self._chosen

    def victim_for_urgent_request(self, was_refused: bool) -> Request | None:
        """The running request to preempt, if a more urgent one cannot get in otherwise."""
        scheduler = self._scheduler
        if not (self._by_priority and scheduler.waiting) or scheduler.deferred_frees:
            return None
        urgent = scheduler.waiting.peek_request()
        victims = [it for it in scheduler.running if it.priority > urgent.priority]
        if not victims or urgent in scheduler.deferred_waiting:
            return None
        num_running = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        is_short = was_refused and not self._can_grow()
        if not (is_short or num_running >= scheduler.max_num_active_reqs):
            return None
        rows = (row for it in victims for row in self._manager.get_block_ids(it.request_id))
        num_gained = len(set().union(*rows) - {0})
        if self._core.blocks_to_admit(urgent.request_id) > self._core.num_free + num_gained:
            return None
        victim: Request = max(victims, key=lambda it: (it.priority, it.arrival_time))
        return victim

    def log_holding(self, now: float) -> None:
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
        if not model_executed and self._core.num_held and not self._scheduler.running:
            time.sleep(_NAP_SECONDS)

    def _may_hold(self) -> bool:
        # A connector may have a context that was evicted here, and load it for much less.
        return self._scheduler.connector is None and not self._can_grow()

    def _can_grow(self) -> bool:
        controller = self._manager.controller
        return controller is not None and controller.supply is not Supply.REFUSED
