"""Bounds the wait of a request that vLLM skips, for want of an adapter's slot or encoder room.

vLLM goes on to the requests behind it. If those keep the slot or the room in use, it never comes
free. So once the skipped request is due, they wait too. Requests that need neither still start.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.v1.request import Request, RequestStatus

Bar = Callable[[Request], bool]
"""Says whether a request must wait for the rest of the step."""


class Skips:
    def __init__(self, scheduler: Any, has_fixed_max_wait: bool) -> None:
        self._scheduler, self._has_fixed_max_wait = scheduler, has_fixed_max_wait
        # The request that is next for a slot, and the ids of those that ran when it became so.
        self._next_for_slot: str | None = None
        self._earlier: set[str] = set()

    def bar_for(self, skipped: Request) -> Bar | None:
        """The requests that must not pass one which is due, and which vLLM has just skipped."""
        scheduler = self._scheduler
        if skipped.status not in (RequestStatus.WAITING, RequestStatus.PREEMPTED):
            return None
        # One that waits for its turn at the device's memory may be waiting for those behind it.
        if scheduler.turns is not None and not scheduler.turns.may_start(skipped):
            return None
        if adapter := _adapter_of(skipped):
            num_running = Counter(filter(None, map(_adapter_of, scheduler.running)))
            if adapter not in num_running and len(num_running) >= scheduler.lora_config.max_loras:
                leaving = self._adapter_to_leave(skipped, num_running)
                return lambda request: _adapter_of(request) == leaving
        # With an encoder's connector, the request may only be waiting for its own transfer.
        if skipped.has_encoder_inputs and scheduler.ec_connector is None:
            return lambda request: request.has_encoder_inputs
        return None

    def _adapter_to_leave(self, skipped: Request, num_running: Counter[int]) -> int | None:
        """The adapter whose slot should come free, which is the one with the fewest requests.

        An adapter first serves out the requests that it was running. To change at every request
        would leave batches of one, and the slot could not come free any sooner.
        """
        running = self._scheduler.running
        if self._next_for_slot != skipped.request_id:
            self._next_for_slot = skipped.request_id
            self._earlier = {request.request_id for request in running}
        earlier = (request for request in running if request.request_id in self._earlier)
        staying = set() if self._has_fixed_max_wait else set(map(_adapter_of, earlier))
        return min(sorted(num_running.keys() - staying), key=num_running.__getitem__, default=None)


def _adapter_of(request: Request) -> int:
    """The id of a request's LoRA adapter, or 0."""
    return 0 if request.lora_request is None else request.lora_request.lora_int_id
