"""Puts the core's choice at the head of vLLM's queue.

The requests stay in vLLM's own queues, so its counts, aborts and statistics are as they were.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from vllm.v1.request import Request

from kvtide.vllm._admission.holding import Holding
from kvtide.vllm._admission.settings import enable_admission
from kvtide.vllm._admission.sharing import StepSharing
from kvtide.vllm._admission.skips import Bar, Skips
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._connectors import is_prefilled_elsewhere
from kvtide.vllm._options import Options

_MAX_PRIORITY = 2**63 - 1


class AdmissionQueue:
    """Stands for the queue in vLLM's loop over waiting requests.

    Under a limit on KV loads, vLLM keeps the requests that may load in a second queue, and knows it
    by its identity. So that one is handed over as it is, and hooks put the choice at its head.
    """

    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        self._scheduler = scheduler
        self._manager: CacheManager = scheduler.kv_cache_manager
        self.core = self._manager.admission = enable_admission(self._manager, config)
        self.clock = self._manager.clock
        self.by_priority = scheduler.scheduler_config.policy == "priority"
        self.holding = Holding(scheduler, self.core)
        self.sharing = StepSharing(scheduler, self.core, self.holding)
        max_wait_s = Options.of(config.additional_config).fixed_max_wait_s
        self._skips = Skips(scheduler, has_fixed_max_wait=max_wait_s is not None)
        self._may_load = WeakSet[Request]()
        # These last for one step.
        self._chosen: Request | None = None
        self._bar: Bar | None = None
        self._num_left_out = 0
        self._uses_stock_order = self._has_left_out_loads = False

    def add(self, request: Request, has_run: bool, may_load: bool = False) -> None:
        """Adds a request that vLLM has queued: in its second queue, if the request `may_load`."""
        # A streamed session's prompt can change while it waits.
        reads_cache = self._manager.prefix_cache_lookup_enabled(request) and not request.resumable
        priority = max(-_MAX_PRIORITY, min(request.priority, _MAX_PRIORITY))
        self.core.add(
            request.request_id,
            request.block_hashes if reads_cache else [],
            request.num_tokens,
            priority if self.by_priority else 0,
            round(request.arrival_time * 1e6) if self.by_priority else None,
            has_run,
            self._manager.has_users_connector and is_prefilled_elsewhere(request),
            self.clock(),
        )
        if may_load:
            self._may_load.add(request)
        elif has_run:
            self._may_load.discard(request)

    def begin_step(self) -> None:
        self._chosen = self._bar = None
        self._num_left_out, self._uses_stock_order, self._has_left_out_loads = 0, False, False
        if self.core.begin_step(now := self.clock()) or self.holding.last_held is not None:
            self.holding.log(now)

    def queue_to_try(self, takes_loads: bool) -> Any:
        """The queue whose head the scheduler should try next, or None if vLLM should choose.

        It is empty if all should wait. Once vLLM `takes_loads` no more, it has none that may load.
        """
        scheduler, loads = self._scheduler, self._scheduler.async_kv_waiting
        # A request can reach vLLM's queue unseen, as after a failed load. vLLM's order then holds
        # for the whole step, since the core is not told which requests vLLM skips in it.
        num_known = self.core.num_waiting + self._num_left_out
        self._uses_stock_order |= len(scheduler.waiting) + len(loads) != num_known
        if self._uses_stock_order:
            return None
        if not (takes_loads or self._has_left_out_loads):
            self._has_left_out_loads = True
            for request in loads if scheduler.waiting else ():
                self._leave_out(request)
        if not (scheduler.waiting or (takes_loads and loads)):
            return ()
        requests, may_hold = scheduler.requests, self.holding.is_allowed()
        while (
            (chosen := requests.get(self.core.choose(may_hold))) and self._bar and self._bar(chosen)
        ):
            self._leave_out(chosen)
        self._chosen = chosen
        if chosen is None:
            return ()
        return loads if loads and chosen in self._may_load else self

    def next_in_line(self) -> Request | None:
        """The request that would be tried next, of those that this step has not passed over."""
        if self._uses_stock_order:
            return None
        name = self.core.next_in_line(self.holding.is_allowed())
        request: Request | None = self._scheduler.requests.get(name)
        return request

    def peek_request(self) -> Request | None:
        return self._chosen

    def pop_request(self) -> Request:
        waiting = self._scheduler.waiting
        return self._pop_chosen(waiting, waiting.pop_request)

    def peek_load(self, stock: Callable[[], Request]) -> Request:
        """A hook on the second queue. With no slot or token left, vLLM takes from that unasked."""
        return self._chosen if self._chosen in self._may_load else stock()  # type: ignore[return-value]

    def pop_load(self, stock: Callable[[], Request]) -> Request:
        if self._chosen not in self._may_load:
            return stock()
        return self._pop_chosen(self._scheduler.async_kv_waiting, stock)

    def _pop_chosen(self, queue: Any, pop_head: Callable[[], Request]) -> Request:
        """vLLM pops a request when it starts it, and when it skips it for the rest of the step."""
        chosen, self._chosen = self._chosen, None
        assert chosen is not None
        if self.by_priority:
            # vLLM's own removal would rebuild the whole heap.
            queue.prepend_requests(list(iter(pop_head, chosen)))
        else:
            queue.remove_request(chosen)
        if self.core.take(chosen.request_id) and self._bar is None:
            self._bar = self._skips.bar_for(chosen)
        return chosen

    def _leave_out(self, request: Request) -> None:
        """Has the core pass over a request for the rest of the step. It stays in vLLM's queue."""
        num_waiting = self.core.num_waiting
        self.core.take(request.request_id)
        self._num_left_out += num_waiting - self.core.num_waiting
