"""Tells the core what an urgent request lacks, so that it can name one to preempt."""

from typing import Any

from vllm.v1.request import Request

from kvtide._native import Admission
from kvtide.vllm._admission.holding import can_grow


def victim_for_urgent_request(scheduler: Any, core: Admission) -> Request | None:
    """The running request to preempt, if the most urgent one cannot get in otherwise."""
    # The blocks of the last victim may be about to come free.
    if scheduler.deferred_frees or not (scheduler.waiting or scheduler.async_kv_waiting):
        return None
    manager, queues = scheduler.kv_cache_manager, (scheduler.waiting, scheduler.async_kv_waiting)
    urgent = min(queue.peek_request() for queue in queues if queue)
    num_running = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
    lacks_slot = num_running >= scheduler.max_num_active_reqs
    lacks_blocks = manager.refused_request is urgent and not can_grow(manager)
    if not ((lacks_slot or lacks_blocks) and scheduler._handle_blocked_waiting_request(urgent)):
        return None
    running = [request.request_id for request in scheduler.running]
    name = core.victim_for(urgent.request_id, running, lacks_slot, lacks_blocks)
    victim: Request | None = scheduler.requests.get(name)
    return victim
