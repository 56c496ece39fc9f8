"""vLLM's schedulers, with the cache manager in Rust."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from kvtide.replay._recording import Origin
from kvtide.vllm import _compat, _install
from kvtide.vllm._admission.preemption import victim_for_urgent_request
from kvtide.vllm._admission.queue import AdmissionQueue
from kvtide.vllm._admission.settings import why_no_admission
from kvtide.vllm._cache import remaps
from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._cache.layout import may_add_splits
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._clock import StepClock
from kvtide.vllm._compat import features, releases
from kvtide.vllm._config_checks import require_supported_config
from kvtide.vllm._elastic.turns import Turns
from kvtide.vllm._in_force import log_features
from kvtide.vllm._options import Options
from kvtide.vllm._patches import patched
from kvtide.vllm._record import Recorder, Server
from kvtide.vllm._sessions import Sessions
from kvtide.vllm._step_checks import require_progress, safe_step_budget

logger = init_logger("vllm.kvtide")


class Scheduler(scheduler.Scheduler):
    """vLLM's scheduler on kvtide's cache. Takes the same arguments."""

    kv_cache_manager: CacheManager  # type: ignore[assignment]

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
        self.options = Options.of(vllm_config.additional_config)
        self.has_loop = True
        """Whether its engine has a loop to idle in. One in its caller's process has none."""
        self.sessions = Sessions(self)
        self.turns: Turns | None = None
        """The long requests of an elastic engine."""
        layout = self.kv_cache_manager.layout
        budget = min(self.max_num_scheduled_tokens, safe_step_budget(vllm_config, layout))
        require_progress(vllm_config, layout, budget, releases.prefill_chunk_alignment(self))
        self.max_num_scheduled_tokens = budget
        self.kv_cache_manager.reserve_for_drafts = self._spec_decode_step_blocks
        # Even with no prefix caching, the split is where a first chunk loses its padding.
        self.need_mamba_block_aligned_split |= self.has_mamba_layers and self.num_spec_tokens > 0
        if self.kv_cache_manager.host is not None:
            self.kv_cache_manager.host.bind(self)
        self._step_clock: StepClock | None = None
        if vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
            self._step_clock = self.kv_cache_manager.clock = StepClock()
        self._shares_steps = may_add_splits(vllm_config)
        if not self._shares_steps:
            logger.info(
                "kvtide splits no prompt that stock would not, since chunked prefill is off or "
                "videos are pruned. Long prefills share no steps, and recurrent layers get only "
                "stock's checkpoints."
            )
        self.admission: AdmissionQueue | None = None
        if self.options.admission == "adaptive" and not why_no_admission(vllm_config):
            self.admission = AdmissionQueue(self)
            _install.hook_load_queue(self.async_kv_waiting, self.admission)
        # A PrefixLM's blocks past its prefix differ although their hashes are equal.
        if type(self)._get_local_prefix_cache_hit is not Scheduler._get_local_prefix_cache_hit:
            self.kv_cache_manager.disable_dedup(
                f"{type(self).__name__} limits hits by a rule of its own, so equal hashes may not "
                'mean equal blocks. Set "dedup" to false'
            )
        self._fence = self.kv_cache_manager.bind_connector(self.connector)
        self.recorder = self._open_recorder()
        # An engine can name this class as its `scheduler_cls`, without the flag.
        _install.hook_engine_and_workers()
        self.features = log_features(self, already_logged=[])

    def _open_recorder(self) -> Recorder | None:
        if (path := self.options.record) is None:
            return None
        cache, layout = self.kv_cache_config, self.kv_cache_manager.layout
        block_bytes = releases.pool_bytes(cache) // cache.num_blocks
        # An engine that names this class as its `scheduler_cls` is told of no other ranks.
        server = getattr(self.scheduler_config, "server", None) or Server()
        origin = Origin(
            self.parallel_config.data_parallel_index,
            server.num_ranks,
            server.key_id,
            self.max_num_running_reqs,
            self.num_spec_tokens,
        )
        step_tokens = self.max_num_scheduled_tokens
        executor = self.parallel_config.distributed_executor_backend
        computes_inline = current_platform.is_cpu() and executor in ("uni", "external_launcher")
        return Recorder(path, layout, block_bytes, step_tokens, origin, server.key, computes_inline)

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
        num_loads = len(self.async_kv_waiting)
        super()._enqueue_waiting_request(request)
        if self.admission is None:
            return
        if self._holds_kv_blocks(request):
            # A preempted session whose turn has ended leaves vLLM's main queue this way.
            self.kv_cache_manager.core.dequeue(request.request_id)
        else:
            has_run = request.request_id in self.requests
            self.admission.add(request, has_run, may_load=len(self.async_kv_waiting) > num_loads)

    def _next_waiting_queue(self, take_async_kv: bool) -> Any:
        if self.admission is not None and (self.waiting or self.async_kv_waiting):
            queue = self.admission.queue_to_try(take_async_kv)
            if queue is not None:
                return queue
        return super()._next_waiting_queue(take_async_kv)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        is_ready = super()._handle_blocked_waiting_request(request)
        return is_ready and (self.turns is None or self.turns.may_start(request))

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        # The checks here run at every step, so they are inline and cost no call.
        manager, admission, max_chunk = self.kv_cache_manager, self.admission, None
        if self.recorder is not None:
            self.recorder.before_step()
        if self.sessions.to_preempt is not None:
            self.sessions.preempt(self.sessions.to_preempt)
        # A step that only carries copies is no sign that the engine is busy.
        if self.turns is not None and self.has_unfinished_requests():
            self.turns.before_step()
        if admission is not None:
            admission.begin_step()
            is_unpaused = self._pause_state == PauseState.UNPAUSED
            if (
                admission.by_priority
                and is_unpaused
                and (victim := victim_for_urgent_request(self, admission.core))
            ):
                self.running.remove(victim)
                self.preempt_between_steps(victim)
            if self._inflight_prefills and self._shares_steps:
                max_chunk = admission.sharing.max_chunk()
        manager.refused_request = None
        if max_chunk is None:
            output = super().schedule(throttle_prefills)
        else:
            with patched(self.scheduler_config, "long_prefill_token_threshold", max_chunk):
                output = super().schedule(throttle_prefills)
        if (
            not output.total_num_scheduled_tokens
            and admission is not None
            and admission.core.num_waiting
        ):
            # vLLM can skip the steps after an empty one, but a hold ends with time alone.
            self._idle_step = None if admission.core.num_held else self._idle_step
        if self._step_clock is not None:
            self._step_clock.advance(output.total_num_scheduled_tokens)
        if manager.refused_request is not None:
            self.sessions.choose_one_to_preempt()
            self._requeue_if_it_blocks_loads(manager.refused_request)
        if (step_id := manager.core.step_to_ack) is not None:
            manager.send_remaps_with(output, step_id)
        if self.recorder is not None:
            self.recorder.on_step(output, self.requests)
        return output

    def _requeue_if_it_blocks_loads(self, refused: Request) -> None:
        """A request whose load has failed has no blocks, but stays ahead of those that have some.

        If it needs their room, vLLM would stop at it in every step, and so never start them.
        """
        holding = self.kv_holding_waiting
        if not (self.running or self._holds_kv_blocks(refused)) and refused in holding:
            holding.remove_request(refused)
            self._enqueue_waiting_request(refused)
            self._idle_step = None

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any
    ) -> Any:
        if self.recorder is not None:
            self.recorder.on_answer(scheduler_output)
        if (metadata := getattr(scheduler_output, remaps.METADATA, None)) is not None:
            self.kv_cache_manager.core.ack(metadata.step_id)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._fence is not None and self.kv_cache_manager.controller is not None:
            self._fence.update()
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        is_aborted = request.status is RequestStatus.FINISHED_ABORTED
        if is_aborted and self.admission is not None and not request.num_output_tokens:
            self.admission.core.abort(request.request_id, self.admission.clock())
        if self.recorder is not None:
            hashes, lora = request.block_hashes, request.lora_request
            if not request.num_output_tokens:
                # A request that was aborted in its prefill has cached only a part of its prompt.
                hashes = hashes[: request.num_computed_tokens // self.hash_block_size]
            adapter = None if lora is None else Adapter.of(lora)
            self.recorder.on_end(request.request_id, request.num_tokens, hashes, adapter)
        return super()._free_request(request, *args, **kwargs)

    def shutdown(self) -> None:
        if self.recorder is not None:
            self.recorder.close()
        super().shutdown()

    def get_num_unfinished_requests(self) -> int:
        """For a pause that drains, vLLM takes every idle session to hold blocks. Not all do."""
        if self._pause_state != PauseState.PAUSED_NEW:
            return super().get_num_unfinished_requests()
        idle = RequestStatus.WAITING_FOR_STREAMING_REQ
        return len(self.running) + sum(it.status != idle for it in self.kv_holding_waiting)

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

    def send_stats(self, output_queue: Any) -> None:
        """Sends the statistics of an idle engine, as `publish_events` does its events."""
        if (stats := self.make_stats()) is not None:
            output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        has_reset = super().reset_prefix_cache(*args, **kwargs)
        self.publish_events()
        host = self.kv_cache_manager.host
        if has_reset and self.recorder is not None and not (host and host.survives_resets):
            self.recorder.on_reset()
        return has_reset

    def on_fault(self, recover: Callable[[Exception], None], exc: Exception) -> None:
        """A hook on vLLM's fault tolerance. A failed step has published blocks that it never wrote.

        vLLM evicts only those that running requests have in their tables. That misses detached
        checkpoints, and the blocks of requests that have ended or been preempted since.
        """
        self.kv_cache_manager.core.invalidate(None)
        logger.warning("kvtide has dropped its cached blocks, since a step may have failed")
        if self.recorder is not None:
            self.recorder.on_reset()
        recover(exc)
        self.publish_events()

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
        if request.resumable:
            self.sessions.end_turn(request)
        return super()._handle_stopped_request(request)

    def preempt_between_steps(self, request: Request) -> None:
        """Preempts a request that has been taken from its list, before a step is built."""
        self._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # The victim may already have a chunk in the step being built, which now will never run.
        self.kv_cache_manager.withdraw_unwritten(request)
        self.kv_cache_manager.enqueue(request)
        self.sessions.forget_blocks(request)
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
