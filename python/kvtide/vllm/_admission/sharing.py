"""Shortens a long prefill's chunk, so that decodes and short prefills are in the same step."""

from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from kvtide._native import Admission
from kvtide.vllm._admission.holding import Holding
from kvtide.vllm._compat import releases


class StepSharing:
    def __init__(self, scheduler: Any, core: Admission, holding: Holding) -> None:
        self._scheduler, self._core, self._holding = scheduler, core, holding
        speculation = scheduler.vllm_config.speculative_config
        draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        self._tokens_per_decode = 1 + scheduler.num_spec_tokens + draft_slots
        # vLLM's limit on a chunk applies to verifications and last chunks, which cannot be split.
        last_chunk = scheduler.kv_cache_manager.layout.min_last_chunk
        alignment = releases.prefill_chunk_alignment(scheduler)
        self._min_chunk = max(self._tokens_per_decode, last_chunk + alignment)
        # The first prefill as the latest shortened step began, and how far it had come.
        self._shortened: tuple[Request, int] | None = None

    def max_chunk(self) -> int | None:
        """The most tokens that one request gets in this step, if that is less than usual."""
        scheduler, shortened = self._scheduler, self._shortened
        running, self._shortened = scheduler.running, None
        in_flight = scheduler._inflight_prefills
        prefills = [request for request in in_flight if request.status is RequestStatus.RUNNING]
        is_admitting = self._core.num_waiting and scheduler.pause_state == PauseState.UNPAUSED
        # vLLM serves the running requests in order, so a prefill that is last starves none of them.
        if not prefills or (not is_admitting and prefills == running[-1:]):
            return None
        # A chunk may have to reach the end of a state's block or an image, and then needs it all.
        if shortened is not None and shortened[0].num_computed_tokens == shortened[1]:
            return None

        num_decodes = len(running) - len(prefills)
        budget = scheduler.max_num_scheduled_tokens - num_decodes * self._tokens_per_decode
        num_slots = scheduler.max_num_active_reqs - len(running)
        num_slots -= scheduler.num_waiting_for_streaming_input
        max_chunk = self._core.share_step(
            [(each.request_id, each.num_tokens - each.num_computed_tokens) for each in prefills],
            max(budget, 0),
            scheduler.scheduler_config.long_prefill_token_threshold or scheduler.max_model_len,
            max(num_slots, 0) if is_admitting else 0,
            self._holding.is_allowed(),
        )
        if max_chunk is None:
            return None
        first = min(prefills, key=running.index)
        self._shortened = first, first.num_computed_tokens
        return max(max_chunk, self._min_chunk)
