"""vLLM's schedulers, with the cache manager in Rust."""

import time
from functools import partial
from typing import Any
from weakref import WeakSet

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from kvtide import __version__
from kvtide._core.layout import Rswa
from kvtide.vllm import _compat, _install
from kvtide.vllm._admission import queue as _admission
from kvtide.vllm._cache import remaps
from kvtide.vllm._cache.fence import Fence
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._clock import StepClock
from kvtide.vllm._compat import features, releases
from kvtide.vllm._options import Options
from kvtide.vllm._progress import require_progress, safe_step_budget
from kvtide.vllm._record import Recorder
from kvtide.vllm._support import require_supported_config

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.kvtide")


class Scheduler(scheduler.Scheduler):
    """vLLM's scheduler on kvtide's cache. Takes the same arguments."""

    kv_cache_manager: CacheManager  # type: ignore[assignment]
    _session_to_preempt: Request | None = None

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        _compat.require_features(vllm_config)
        require_supported_config(vllm_config)
        with _install.building_manager_with(partial(_build_manager, vllm_config)):
            super().__init__(vllm_config, *args, **kwargs)
        if not isinstance(self.kv_cache_manager, CacheManager):
            raise ValueError(
                f"kvtide cannot run under {type(self).__name__}, which builds a cache manager of "
                "its own. Drop --scheduler-cls or --kv-cache-backend."
            )
        # The streamed sessions that have kept their blocks from an earlier turn.
        self._sessions_with_blocks = WeakSet[Request]()
        layout = self.kv_cache_manager.layout
        budget = min(self.max_num_scheduled_tokens, safe_step_budget(vllm_config, layout))
        require_progress(vllm_config, layout, budget, releases.prefill_chunk_alignment(self))
        self.max_num_scheduled_tokens = budget
        self.kv_cache_manager.reserve_for_drafts = self._spec_decode_step_blocks
        # Even with no prefix caching, the split is where a first chunk loses its padding.
        self.need_mamba_block_aligned_split |= self.has_mamba_layers and self.num_spec_tokens > 0
        if self.kv_cache_manager.has_users_connector:
            name = type(self.connector).__name__
            self.kv_cache_manager.disable_remaps(f"{name} keeps block ids that would go stale")
        if self.kv_cache_manager.host is not None:
            self.kv_cache_manager.host.bind(self)
        self._step_clock: StepClock | None = None
        if vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
            self._step_clock = self.kv_cache_manager.clock = StepClock()
        self.admission = _admission.Admission(self) if _admission.is_wanted(vllm_config) else None
        self._fence = Fence.around(self.connector, self.kv_cache_manager.core)
        self.recorder = self._open_recorder()
        # An engine can name this class as its `scheduler_cls`, without the flag.
        _install.hook_engine_and_workers()
        logger.info(
            "kvtide %s is the KV cache backend: %d blocks of %d tokens, prefix caching %s, "
            "scheduler %s, options %s",
            __version__,
            self.kv_cache_config.num_blocks,
            self.block_size,
            "on" if self.cache_config.enable_prefix_caching else "off",
            type(self).__name__,
            Options.of(vllm_config.additional_config),
        )

    def _open_recorder(self) -> Recorder | None:
        if (path := Options.of(self.vllm_config.additional_config).record) is None:
            return None
        cache, layout = self.kv_cache_config, self.kv_cache_manager.layout
        block_bytes = releases.pool_bytes(cache) // cache.num_blocks
        return Recorder(path, layout, block_bytes, self.max_num_scheduled_tokens)

    def add_request(self, request: Request) -> None:
        # A known id brings the next turn of a session, which holds its blocks.
        is_new = request.request_id not in self.requests
        super().add_request(request)
        if not is_new:
            return
        self.kv_cache_manager.count_hint(request)
        self.kv_cache_manager.enqueue(request)
        if self.recorder is not None and self.kv_cache_manager.prefix_cache_lookup_enabled(request):
            self.recorder.on_arrival(request.request_id, request.num_tokens)

    def _enqueue_waiting_request(self, request: Request) -> None:
        super()._enqueue_waiting_request(request)
        if self.admission is None:
            return
        if self._holds_kv_blocks(request):
            # A preempted session whose turn has ended leaves vLLM's main queue this way.
            self.kv_cache_manager.core.dequeue(request.request_id)
        else:
            self.admission.add(request, has_run=request.request_id in self.requests)

    def _next_waiting_queue(self, take_async_kv: bool) -> Any:
        if self.admission is None or not self.waiting:
            return super()._next_waiting_queue(take_async_kv)
        return self.admission.queue_to_try()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        # The checks here run at every step, so they are inline and cost no call.
        manager = self.kv_cache_manager
        if self._session_to_preempt is not None:
            self._preempt_waiting_session(self._session_to_preempt)
        # A step that only carries copies is no sign that the engine is busy.
        if manager.controller is not None and self.has_unfinished_requests():
            manager.controller.before_step(len(self.running))
        if (admission := self.admission) is not None:
            admission.begin_step()
            if self.waiting and self._pause_state == PauseState.UNPAUSED:
                self._preempt_for_urgent_request(admission)
        manager.refused_request = None
        output = super().schedule(throttle_prefills)
        if not output.total_num_scheduled_tokens and self.waiting and admission is not None:
            # vLLM can skip the steps after an empty one, but a hold ends with time alone.
            self._idle_step = None if admission.core.num_held else self._idle_step
        if self._step_clock is not None:
            self._step_clock.advance(output.total_num_scheduled_tokens)
        if manager.refused_request is not None:
            self._choose_session_to_preempt()
        if (step_id := manager.core.step_to_ack) is not None:
            manager.send_remaps_with(output, step_id)
        if self.recorder is not None:
            for new in output.scheduled_new_reqs:
                self.recorder.on_start(new.req_id, new.num_computed_tokens)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any
    ) -> Any:
        if (metadata := getattr(scheduler_output, remaps.METADATA, None)) is not None:
            self.kv_cache_manager.core.ack(metadata.step_id)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._fence is not None and self.kv_cache_manager.controller is not None:
            self._fence.update()
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self.recorder is not None:
            hashes = request.block_hashes
            if not request.num_output_tokens:
                # A request that was aborted in its prefill has cached only a part of its prompt.
                hashes = hashes[: request.num_computed_tokens // self.hash_block_size]
            self.recorder.on_end(request.request_id, request.num_tokens, hashes)
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        if self.recorder is not None:
            self.recorder.close()
        super().shutdown()

    def has_requests(self) -> bool:
        """Whether the engine should step. A step also carries the moves of an elastic pool."""
        manager = self.kv_cache_manager
        return super().has_requests() or (manager.controller is not None and manager.core.has_moves)

    def _connector_finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        # The host tier needs no word of this, and vLLM would trim a window that is worth keeping.
        if not self.kv_cache_manager.has_users_connector:
            return False, None
        return super()._connector_finished(request)

    def publish_events(self) -> None:
        """Publishes the KV events of an idle engine. vLLM itself does so only after a step."""
        if self.enable_kv_cache_events:
            events = self.kv_cache_manager.take_events()
            if self.connector is not None:
                events += self.connector.take_events() or ()
            if events:
                self.kv_event_publisher.publish(KVEventBatch(time.time(), events))  # type: ignore[arg-type]

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        has_reset = super().reset_prefix_cache(*args, **kwargs)
        self.publish_events()
        host = self.kv_cache_manager.host
        if has_reset and self.recorder is not None and not (host and host.survives_resets):
            self.recorder.on_reset()
        return has_reset

    def set_pause_state(self, pause_state: PauseState) -> None:
        if pause_state != PauseState.UNPAUSED and self.admission is not None:
            self.admission.core.end_holds()
        super().set_pause_state(pause_state)

    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        confirmed = request.num_computed_tokens - request.num_in_flight_tokens
        if num_new_tokens <= 0 or confirmed >= max(
            request.num_prompt_tokens, request.num_tokens - 1
        ):
            return num_new_tokens
        hit = num_new_local_computed_tokens + num_external_computed_tokens
        start = request.num_computed_tokens + hit
        if start == 0:
            # vLLM pads a one-token prompt with drafts, which a first state cannot take back.
            num_new_tokens = min(num_new_tokens, request.num_tokens)
        return self.kv_cache_manager.split(request, start, num_new_tokens)

    def _handle_stopped_request(self, request: Request) -> bool:
        if request.resumable and not _is_last_turn(request):
            if self._can_resume_in_place(request):
                self._sessions_with_blocks.add(request)
            else:
                self._free_session_blocks(request)
        return super()._handle_stopped_request(request)

    def _can_resume_in_place(self, session: Request) -> bool:
        """Whether a streamed session's blocks will be right for its next turn.

        That turn drops this one's last token, and makes the other output tokens part of the prompt.
        """
        # A recurrent state cannot go back over a step in flight or a draft.
        if self.has_mamba_layers and (session.num_in_flight_tokens or self.num_spec_tokens):
            return False
        # A drafter that reads ahead has put the dropped token into its last slots.
        if self.num_hash_lookahead_tokens:
            return False
        # R-SWA has freed the blocks of output tokens that it would now read as prompt.
        return not any(isinstance(it.kind, Rswa) for it in self.kv_cache_manager.layout.groups)

    def _free_session_blocks(self, session: Request) -> None:
        """Makes a session's next turn start from a prefix hit, as a preempted request does."""
        if self.aux_output_connector is not None:
            self.aux_output_connector.request_finished(session)
        self._free_request_blocks(session)
        self._sessions_with_blocks.discard(session)
        session.num_computed_tokens = session.num_output_placeholders = 0
        # Workers and connectors learn from this set that the block ids are stale.
        self.reset_preempted_req_ids.add(session.request_id)

    def _choose_session_to_preempt(self) -> None:
        """Picks the last queued session that has both blocks and its next turn, if nothing runs.

        vLLM preempts only running requests, so such sessions could wait for each other for ever.
        """
        for request in () if self.running else self.kv_holding_waiting:
            if request.status == RequestStatus.WAITING and request in self._sessions_with_blocks:
                self._session_to_preempt = request
                # vLLM can skip the steps after an empty one, until something else happens.
                self._idle_step = None

    def _preempt_waiting_session(self, session: Request) -> None:
        """Preempts the chosen session as a step begins, so that this step tells the workers."""
        self._session_to_preempt = None
        if not session.is_finished():
            self.kv_holding_waiting.remove_request(session)
            session.status = RequestStatus.RUNNING
            self._preempt_request(session, time.monotonic(), drop_stale_output=True)

    def _preempt_for_urgent_request(self, admission: _admission.Admission) -> None:
        if victim := admission.victim_for_urgent_request(self.kv_cache_manager.refused_request):
            self.running.remove(victim)
            self._preempt_request(victim, time.monotonic(), drop_stale_output=True)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # The victim may already have a chunk in the step being built, which now will never run.
        self.kv_cache_manager.withdraw_unwritten(request)
        self.kv_cache_manager.enqueue(request)
        self._sessions_with_blocks.discard(request)
        super()._preempt_request(request, *args, **kwargs)
        if self.admission is not None:
            self.admission.add(request, has_run=True)

    def _handle_invalid_blocks(self, *args: Any, **kwargs: Any) -> set[str]:
        rewound = super()._handle_invalid_blocks(*args, **kwargs)
        # vLLM leaves a failed load findable until its request has computed it again.
        for request_id in rewound:
            self.kv_cache_manager.withdraw_failed_load(self.requests[request_id])
        return rewound


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """vLLM's asynchronous scheduler on kvtide's cache. Takes the same arguments."""


def _is_last_turn(session: Request) -> bool:
    """Whether the client has closed the session, which vLLM queues as `None`."""
    return bool(session.streaming_queue and session.streaming_queue[0] is None)


def _build_manager(
    config: VllmConfig, kv_cache_config: KVCacheConfig, **others: Any
) -> CacheManager:
    for group in kv_cache_config.kv_cache_groups:
        if kind := features.LAYER_KINDS.get(group.manager_cls.__name__):
            _compat.require(kind, config.additional_config)
    if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
        from kvtide.vllm._cache.events import EventManager

        return EventManager(config, kv_cache_config, **others)
    return CacheManager(config, kv_cache_config, **others)
