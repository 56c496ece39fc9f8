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
        self._draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
        # vLLM's limit on a chunk applies to verifications and last chunks, which cannot be split.
        last_chunk = scheduler.kv_cache_manager.layout.min_last_chunk
        alignment = releases.prefill_chunk_alignment(scheduler)
        self._min_chunk = max(1 + scheduler.num_spec_tokens, last_chunk + alignment)
        # The first prefill as the latest shortened step began, and how far it had come.
        self._shortened: tuple[Request, int] | None = None

    def max_chunk(self) -> int | None:
        """The most tokens that one request gets in this step, if that is less than usual."""
        scheduler, shortened = self._scheduler, self._shortened
        running, self._shortened = scheduler.running, None
        in_flight = scheduler._inflight_prefills
        prefills = [request for request in in_flight if request.status is RequestStatus.RUNNING]
        is_admitting = self._core.num_waiting and scheduler.pause_state == PauseState.UNPAUSED
        # These have their blocks, and wait only for a share of a step. vLLM starts them first.
        holding = scheduler.kv_holding_waiting
        resuming = list(filter(self._can_resume, holding)) if holding else []
        # vLLM serves the running requests in order, so a prefill that is last starves none of them.
        if not prefills or (not (is_admitting or resuming) and prefills == running[-1:]):
            return None
        # A chunk may have to reach the end of a state's block or an image, and then needs it all.
        if shortened is not None and shortened[0].num_computed_tokens == shortened[1]:
            return None

        budget = scheduler.max_num_scheduled_tokens - self._num_decoding_tokens(prefills)
        # With decodes taking most of the step, there is too little to share.
        if budget < scheduler.max_num_scheduled_tokens // 2:
            return None
        num_slots = scheduler.max_num_active_reqs - len(running) - len(resuming)
        num_slots -= scheduler.num_waiting_for_streaming_input
        max_chunk = self._core.share_step(
            [(request.request_id, _num_left(request)) for request in (*prefills, *resuming)],
            budget,
            scheduler.scheduler_config.long_prefill_token_threshold or scheduler.max_model_len,
            max(num_slots, 0) if is_admitting else 0,
            self._holding.is_allowed(),
        )
        if max_chunk is None:
            return None
        first = min(prefills, key=running.index)
        self._shortened = first, first.num_computed_tokens
        return max(max_chunk, self._min_chunk)

    def _can_resume(self, request: Request) -> bool:
        has_loaded = request.request_id in self._scheduler.finished_recving_kv_req_ids
        return has_loaded or request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)

    def _num_decoding_tokens(self, prefills: list[Request]) -> int:
        scheduler = self._scheduler
        if not scheduler.num_spec_tokens:
            return len(scheduler.running) - len(prefills)
        # A drafter may propose nothing, so each request's own drafts count.
        decodes = (request for request in scheduler.running if request not in prefills)
        return sum(_num_left(request) + self._draft_slots for request in decodes)


def _num_left(request: Request) -> int:
    """The tokens that a request would take of a step with no limit."""
    num_tokens = request.num_tokens_with_spec + request.num_output_placeholders
    return max(num_tokens - request.num_computed_tokens, 1)
