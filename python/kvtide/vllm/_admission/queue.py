"""Lets the core choose which of the scheduler's waiting requests is tried next.

The requests stay in vLLM's own queue, so its counts, aborts and statistics are as they were.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request

from kvtide._elastic.controller import Supply
from kvtide._native import Admission as CoreAdmission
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
        max_wait_s = Options.of(scheduler.vllm_config.additional_config).max_wait_s
        self.core = self._manager.admission = CoreAdmission(self._manager.core, max_wait_s)
        self._by_priority = scheduler.scheduler_config.policy == "priority"
        self._chosen: Request
        self._uses_stock_order = False
        # The latest request for which a running one gave up its slot.
        self._slot_was_freed_for: str | None = None
        self.clock: Callable[[], float] = self._manager.clock
        # The last time that a request was held, until the log has said that holding ended.
        self._last_held: float | None = None

    def add(self, request: Request, has_run: bool) -> None:
        # A streamed session's prompt can change while it waits.
        reads_cache = self._manager.prefix_cache_lookup_enabled(request) and not request.resumable
        priority = max(-_MAX_PRIORITY, min(request.priority, _MAX_PRIORITY))
        self.core.add(
            request.request_id,
            request.block_hashes if reads_cache else [],
            request.num_tokens,
            priority if self._by_priority else 0,
            round(request.arrival_time * 1e6) if self._by_priority else None,
            has_run,
            self.clock(),
        )

    def begin_step(self) -> None:
        self._uses_stock_order = False
        if self.core.begin_step(now := self.clock()) or self._last_held is not None:
            self._log_holding(now)

    def queue_to_try(self) -> Any:
        """The queue whose head the scheduler should try next. It is empty if all should wait."""
        waiting = self._scheduler.waiting
        # A request can reach vLLM's queue unseen, as after a failed load. vLLM's order then holds
        # for the whole step, since the core does not hear which requests vLLM skips in it.
        self._uses_stock_order |= len(waiting) != self.core.num_waiting
        if self._uses_stock_order:
            return waiting
        if (name := self.core.choose(self._may_hold())) is None:
            return ()
        self._chosen = self._scheduler.requests[name]
        return self

    def next_in_line(self) -> Request | None:
        """The request that would be tried next, of those that this step has not passed over."""
        name = None if self._uses_stock_order else self.core.choose(self._may_hold())
        request: Request | None = self._scheduler.requests.get(name)
        return request

    def peek_request(self) -> Request:
        return self._chosen

    def pop_request(self) -> Request:
        waiting, chosen = self._scheduler.waiting, self._chosen
        if self._by_priority:
            # vLLM's own removal would rebuild the whole heap.
            waiting.prepend_requests(list(iter(waiting.pop_request, chosen)))
        else:
            waiting.remove_request(chosen)
        self.core.take(chosen.request_id)
        return chosen

    def victim_for_urgent_request(self, refused: Request | None) -> Request | None:
        """The running request to preempt, if a more urgent one cannot get in otherwise.

        `refused` is the request that the last step had too few blocks for.
        """
        scheduler = self._scheduler
        if not self._by_priority or scheduler.deferred_frees:
            return None
        urgent = scheduler.waiting.peek_request()
        victims = [it for it in scheduler.running if it.priority > urgent.priority]
        num_running = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        # One slot is enough. If the request still waits, it is for something else, such as a LoRA.
        lacks_slot = num_running >= scheduler.max_num_active_reqs
        lacks_slot &= urgent.request_id != self._slot_was_freed_for
        lacks_blocks = refused is urgent and not self._can_grow()
        if not (victims and (lacks_slot or lacks_blocks)):
            return None
        if not (
            scheduler._handle_blocked_waiting_request(urgent) and self._would_fit(urgent, victims)
        ):
            return None
        self._slot_was_freed_for = urgent.request_id
        victim: Request = max(victims, key=lambda it: (it.priority, it.arrival_time))
        return victim

    def _would_fit(self, request: Request, victims: list[Request]) -> bool:
        def blocks_of(requests: Iterable[Request]) -> set[int]:
            rows = (row for it in requests for row in self._manager.get_block_ids(it.request_id))
            return set().union(*rows) - {0}

        gained = blocks_of(victims) - blocks_of(set(self._scheduler.running) - set(victims))
        needed = self.core.blocks_to_admit(request.request_id)
        return needed <= self._manager.core.num_free + len(gained)

    def _log_holding(self, now: float) -> None:
        """Logs one line when holding starts, and one when it has ended."""
        if self.core.num_held:
            if self._last_held is None:
                logger.info(
                    "kvtide is holding requests back, since they would evict contexts that are "
                    "about to return. More KV memory would let them run."
                )
            self._last_held = now
        elif self._last_held is not None and now - self._last_held > _QUIET_SECONDS:
            self._last_held = None
            logger.info("kvtide is no longer holding requests back")

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        """A hook on the engine, which would otherwise step again within a millisecond."""
        stock(model_executed)
        if not model_executed and self.core.num_held and not self._scheduler.running:
            time.sleep(_NAP_SECONDS)

    def _may_hold(self) -> bool:
        # A user's connector may have a context that was evicted here, and load it for much less.
        return not self._manager.has_users_connector and not self._can_grow()

    def _can_grow(self) -> bool:
        controller = self._manager.controller
        return controller is not None and controller.supply is not Supply.REFUSED
