"""The option `sleep_after_s`: an engine that sleeps when it is idle, and wakes for a request.

`rust/memory/src/ledger/sleep.rs` decides which engine wakes next, and which must sleep for it.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum, auto
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineHealthState, FinishReason
from vllm.v1.request import RequestStatus

from kvtide._elastic.client import DeviceClient
from kvtide._elastic.controller import Controller
from kvtide._elastic.messages import POLL_SECONDS, SleepRequest
from kvtide.vllm._elastic.sleep import no_room_message, seconds_to_wait
from kvtide.vllm._elastic.workers import Workers
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

# The time for which a busy engine goes on taking requests while a neighbour waits for its room.
_TURN_SECONDS = 10
# The time for which a waiting neighbour's request to sleep may lapse, with the turn still running.
# A neighbour stops asking whenever a long step makes this engine look stalled.
_GRACE_SECONDS = 1
# The calls from a front end that need no weights. Any other wakes the engine first.
_CALLS_THAT_NEED_NO_WEIGHTS = frozenset(
    {
        "check_health_generate",
        "checkpoint_state",
        "get_kv_cache_group_metadata",
        "get_supported_tasks",
        "get_weight_version",
        "is_inference_ready",
        "is_scheduler_paused",
        "is_sleeping",
        "kvtide_next_report",
        "list_loras",
        "reset_encoder_cache",
        "reset_mm_cache",
        "reset_prefix_cache",
        "sleep",
    }
)


class Phase(Enum):
    """How far an engine has got with a sleep of its own.

               it is idle,            its running              its cache is reset, and
               or is asked            requests end             it has the device lock
        AWAKE ────────────▶ DRAINING ─────────────▶ PAUSING ─────────────────────────▶ ASLEEP
          ▲                    │                       │                      a request │  ▲ none
          ├────────────────────┴─ its reason is gone ──┘                        arrives ▼  │ is left
          └───────────────────────────── it has its room back ──────────────────────── WAKING

    In all phases but AWAKE the scheduler is paused, and keeps new requests in its queue. An engine
    that is paused or asleep by hand counts as AWAKE, so that nothing here wakes it.
    """

    AWAKE = auto()
    DRAINING = auto()
    PAUSING = auto()
    ASLEEP = auto()
    WAKING = auto()


class AutoSleep:
    """Moves an engine through the phases, on the engine's own thread.

    To its clients the engine is awake throughout, so that a router goes on sending it requests.
    """

    def __init__(
        self,
        engine: Any,
        workers: Workers,
        controller: Controller,
        options: Options,
        has_loop: bool,
    ) -> None:
        self._engine, self._workers, self._controller = engine, workers, controller
        self._options = options
        # An engine with no loop runs only while it generates.
        self._has_loop = controller.may_sleep = has_loop
        self.phase = Phase.AWAKE
        self._last_request = time.monotonic()
        self._asked_since: float | None = None
        self._unasked_since: float | None = None
        self._pause: Future[None] | None = None
        # When each queued request began to wait for a wake-up: by the clock, and as a ticket.
        self._waiting: dict[str, tuple[float, float]] = {}

    @property
    def is_under_way(self) -> bool:
        """Whether the engine is between sleeping and being awake, and so should poll often."""
        return self.phase not in (Phase.AWAKE, Phase.ASLEEP)

    @property
    def _is_asleep(self) -> bool:
        return self.phase in (Phase.ASLEEP, Phase.WAKING)

    def poll(self) -> None:
        """Moves on as far as it can without waiting. No step is due, and none is in flight."""
        if not self._is_asleep:
            self._drain_or_resume()
        if self.phase is Phase.DRAINING and not self._engine.scheduler.has_requests():
            self._begin_sleep()
        if self.phase is Phase.PAUSING and self._has_paused():
            self._try_to_sleep()
        if self._is_asleep:
            self._try_to_wake()

    def start_asleep(self, scheduler: Any) -> None:
        """Puts a new engine to sleep, since it does not fit beside those that are awake."""
        scheduler.set_pause_state(PauseState.PAUSED_NEW)
        self._fall_asleep()
        self._controller.poll(has_work=False)
        if not self._has_loop:
            # Its caller is about to use it.
            self._engine.model_executor.wake_up()
            scheduler.set_pause_state(PauseState.UNPAUSED)
            self.phase = Phase.AWAKE

    # Hooks on the engine

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        stock(model_executed)
        if self._is_asleep and not self._has_loop:
            self._try_to_wake()
            time.sleep(POLL_SECONDS if self.is_under_way else 0)
        elif not self._is_asleep and self._has_loop:
            self._drain_or_resume()
        elif model_executed:
            self._last_request = time.monotonic()

    def is_sleeping(self, stock: Callable[[], bool]) -> bool:
        return self.phase is Phase.AWAKE and stock()

    is_scheduler_paused = is_sleeping

    def is_inference_ready(self, stock: Callable[[], bool]) -> bool:
        return self.phase is not Phase.AWAKE or stock()

    def check_health_generate(self, stock: Callable[[], EngineHealthState]) -> EngineHealthState:
        """vLLM would run the model. A health check must not keep every engine awake."""
        return stock() if self.phase is Phase.AWAKE else EngineHealthState.OK

    def _handle_shutdown(self, stock: Callable[[], bool]) -> bool:
        """vLLM drains only a scheduler that is not paused, and would drop the queued requests."""
        engine = self._engine
        should_drain = not engine.is_running() and engine.vllm_config.shutdown_timeout
        if should_drain and engine.scheduler.requests and self._has_paused():
            try:
                self._hand_over(wakes=True)
            except TimeoutError:
                self._fail(list(engine.scheduler.requests))
        return stock()

    def _invoke_utility_method(
        self, stock: Callable[..., None], name: str, call: Callable[[], object], *args: Any
    ) -> None:
        def call_when_ready() -> object:
            if name not in _CALLS_THAT_NEED_NO_WEIGHTS:
                self._hand_over(wakes=True)
            return call()

        stock(name, call_when_ready, *args)

    def sleep(
        self, stock: Callable[..., object], level: int = 1, *args: Any, **kwargs: Any
    ) -> object:
        """A sleep by hand. Level 0 only pauses, and so expects the weights to be in place."""
        self._hand_over(wakes=level < 1)
        return stock(level, *args, **kwargs)

    # Falling asleep

    def _drain_or_resume(self) -> None:
        """Starts to drain the engine when it has a reason to sleep, and stops when it has none."""
        scheduler, controller, now = self._engine.scheduler, self._controller, time.monotonic()
        is_awake = self.phase is Phase.AWAKE
        is_paused_by_hand = is_awake and scheduler.pause_state != PauseState.UNPAUSED
        # A streamed session keeps its blocks between its turns.
        may_sleep = not (is_paused_by_hand or scheduler.num_waiting_for_streaming_input)
        may_sleep &= not self._has_loop or self._engine.is_running()
        # A sleep is refused under a stuck copy, and that error would end the engine's loop.
        tier = scheduler.kv_cache_manager.host
        may_sleep &= tier is None or not tier.is_stalled
        controller.may_sleep = may_sleep and self._has_loop
        if scheduler.requests or not may_sleep:
            self._last_request = now
        self._note_sleep_request(now)

        should_sleep = may_sleep and self._has_reason_to_sleep(now)
        if is_awake and should_sleep and not controller.allowance.is_frozen:
            scheduler.set_pause_state(PauseState.PAUSED_NEW)
            self.phase = Phase.DRAINING
        elif not (is_awake or should_sleep) and self._has_paused():
            self._stay_awake()
        elif not is_awake:
            self._note_waiting(now)
            self._fail_overdue(now)

    def _note_sleep_request(self, now: float) -> None:
        if self._controller.allowance.sleep_request is SleepRequest.FOR_WAKE:
            self._asked_since, self._unasked_since = self._asked_since or now, None
            return
        self._unasked_since = self._unasked_since or now
        if now - self._unasked_since >= _GRACE_SECONDS:
            self._asked_since = None

    def _has_reason_to_sleep(self, now: float) -> bool:
        if self._asked_since is not None and now - self._asked_since >= _TURN_SECONDS:
            return True
        if self._engine.scheduler.requests:
            return False
        controller = self._controller
        if controller.allowance.sleep_request and not controller.activity.is_busy:
            return True
        assert self._options.sleep_after_s is not None
        return now - self._last_request >= self._options.sleep_after_s

    def _begin_sleep(self) -> None:
        """Asks vLLM to reset the prefix cache. No request runs, and its blocks are still mapped.

        The engine steps until a connector has stored what it wants to keep. The multimodal cache
        stays, since the front end has a copy that it would not know to reset.
        """
        self.phase = Phase.PAUSING
        self._pause = self._engine.pause_scheduler(
            mode="wait" if self._has_loop else "keep",
            clear_cache=True,
            reset_connector=False,
            reset_mm_cache=False,
        )

    def _has_paused(self) -> bool:
        return self._pause is None or self._pause.done()

    def _try_to_sleep(self) -> None:
        if self._pause is not None:
            self._pause.result()
        if self._workers.try_lock():
            self._fall_asleep()
        else:
            # The owner may be loading for minutes, while this engine's other devices stay locked.
            self._workers.unlock()

    def _fall_asleep(self) -> None:
        self._engine.model_executor.sleep(1)
        self.phase, self._pause, self._asked_since = Phase.ASLEEP, None, None
        logger.info("kvtide's engine is asleep, and lends its room. A request will wake it.")

    def _stay_awake(self) -> None:
        self.phase, self._pause, self._waiting = Phase.AWAKE, None, {}
        self._engine.resume_scheduler()

    # Waking

    def _try_to_wake(self) -> None:
        self._note_waiting(now := time.monotonic())
        if not self._waiting:
            if self.phase is Phase.WAKING:
                self._workers.leave_queue()
            self.phase = Phase.ASLEEP
            return
        self.phase = Phase.WAKING
        since, ticket = min(self._waiting.values())
        if self._workers.try_claim_room(ticket):
            self._wake(since)
        else:
            self._fail_overdue(now)

    def _note_waiting(self, now: float) -> None:
        arrival, requests = (now, time.time()), self._engine.scheduler.requests
        queued = (name for name, it in requests.items() if it.status != RequestStatus.RUNNING)
        self._waiting = {name: self._waiting.get(name, arrival) for name in queued}

    def _fail_overdue(self, now: float) -> None:
        deadline = now - seconds_to_wait(self._options)
        if names := [name for name, (start, _) in self._waiting.items() if start < deadline]:
            self._fail(names)

    def _wake(self, since: float) -> None:
        self._engine.wake_up()
        self.phase, self._waiting, self._last_request = Phase.AWAKE, {}, time.monotonic()
        seconds = time.monotonic() - since
        self._controller.wake_seconds.append(seconds)
        self._workers.ask(DeviceClient.report_wake, seconds)
        logger.info("kvtide's engine is awake, after %.2f s.", seconds)

    def _fail(self, names: list[str]) -> None:
        requests = self._engine.scheduler.finish_requests(names, RequestStatus.FINISHED_ERROR)
        message = no_room_message(self._options)
        if not self._has_loop:
            self._workers.leave_queue()
            raise TimeoutError(message)
        logger.warning("%s Requests that failed: %d.", message, len(requests))
        error = RequestError(code="engine_asleep", message=message, retryable=True)
        for request in requests:
            self._engine._send_finish_outputs_to_client(
                [request.request_id], request.client_index, FinishReason.ERROR, error
            )

    def _hand_over(self, wakes: bool) -> None:
        """Leaves the engine to a caller, who expects it awake unless the call is to sleep."""
        if not self._has_paused():
            raise RuntimeError("The engine is storing its cache before it sleeps. Try again.")
        if self._is_asleep and wakes:
            self._wake(time.monotonic())
        elif self._is_asleep:
            self._workers.leave_queue()
            self.phase, self._waiting = Phase.AWAKE, {}
        elif self.phase is not Phase.AWAKE:
            self._stay_awake()
        self._last_request = time.monotonic()
