"""An idle engine's polls. A worker cannot call its engine, so the engine has to ask."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.logger import init_logger
from vllm.v1.engine import EngineCoreRequestType

from kvtide._elastic.controller import Controller
from kvtide._elastic.messages import POLL_SECONDS
from kvtide._native import NudgeListener
from kvtide.vllm._elastic.auto_sleep import AutoSleep

logger = init_logger("vllm.kvtide")

# The message that makes vLLM's loop look for work again.
_WAKEUP = (EngineCoreRequestType.WAKEUP, None)
# The time after which the listening thread checks that its engine runs and its folder is in place.
_LISTEN_MILLISECONDS = 5000


class IdleHooks:
    """Hooks that keep an idle engine polling: by the clock, and when a neighbour nudges it."""

    def __init__(self, engine: Any, controller: Controller, auto_sleep: AutoSleep | None) -> None:
        self._engine, self._controller, self._auto_sleep = engine, controller, auto_sleep
        self._reported: object = None
        self._is_waiting = False

    def listen_for_nudges(self, member_ids: list[str]) -> None:
        try:
            listener = NudgeListener(member_ids)
        except OSError as error:
            logger.info("kvtide cannot watch its ledger, so it polls only by the clock: %s", error)
            return
        thread = threading.Thread(None, self._listen, "kvtide-nudges", (listener,), daemon=True)
        thread.start()

    def get(self, stock: Callable[..., object], block: bool = True) -> object:
        """Waits on the engine's input queue, and polls in between."""
        while block:
            self._poll_if_idle()
            if self._engine.scheduler.has_requests():
                return _WAKEUP
            self._is_waiting = True
            try:
                with suppress(queue.Empty):
                    return stock(timeout=self._seconds_to_wait())
            finally:
                self._is_waiting = False
        return stock(block=False)

    def execute_dummy_batch(self, stock: Callable[[], None]) -> None:
        """Polls in a rank of a mixture of experts, which never waits while another has work."""
        stock()
        self._poll_if_idle()

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        """Polls in an engine that steps only for its disk tier, which can be minutes behind."""
        stock(model_executed)
        if model_executed or not self._controller.is_poll_due():
            return
        # With asynchronous scheduling, one of the empty steps is always in flight.
        in_flight = (step for _, step, _ in self._engine.batch_queue or ())
        is_computing = any(step.total_num_scheduled_tokens for step in in_flight)
        if not (is_computing or self._engine.scheduler.has_unfinished_requests()):
            self._controller.poll(has_work=False)

    def _listen(self, listener: NudgeListener) -> None:
        while self._engine.is_running():
            if listener.wait(_LISTEN_MILLISECONDS):
                self._controller.hasten()
                if self._is_waiting:
                    self._engine.input_queue.put_nowait(_WAKEUP)
                # Several neighbours may nudge at each of their polls.
                time.sleep(POLL_SECONDS)

    def _seconds_to_wait(self) -> float:
        is_under_way = self._auto_sleep is not None and self._auto_sleep.is_under_way
        if is_under_way or not self._engine.is_running():
            return POLL_SECONDS
        return self._controller.seconds_to_poll()

    def _poll_if_idle(self) -> None:
        engine, controller, scheduler = self._engine, self._controller, self._engine.scheduler
        if scheduler.has_requests() or engine.batch_queue or not engine.is_running():
            return
        if controller.is_poll_due():
            controller.poll(has_work=False)
            scheduler.turns.free_parked_blocks()
        if self._auto_sleep is not None:
            self._auto_sleep.poll()
        # vLLM itself tells routers and dashboards of changes only after a step.
        scheduler.publish_events()
        usage = scheduler.kv_cache_manager.usage
        figures = controller.mapped_bytes, controller.bounds, len(scheduler.requests), usage
        if figures != self._reported:
            self._reported = figures
            scheduler.send_stats(engine.output_queue)
