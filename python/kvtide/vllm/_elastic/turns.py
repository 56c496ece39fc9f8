"""The requests that need more than an engine's `min`, which take turns with the neighbours' own.

`rust/memory/src/ledger/claims.rs` has the rules, and why every request ends. This side makes the
claims, has vLLM skip a request until its turn, and frees the blocks that no step would.
"""

import time
from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from kvtide._elastic.controller import Controller
from kvtide._elastic.messages import Claim, Claims
from kvtide.vllm._cache.manager import CacheManager

# A claim is this many tokens ahead of its answer, so that neighbours have time to make room.
_GROWTH_TOKENS = 256
# The time for which a request that holds blocks without running may be in the way.
_PATIENCE_SECONDS = 1.0
# An engine whose requests all wait for their turn sleeps this long between steps.
_NAP_SECONDS = 0.01


class Turns:
    def __init__(self, scheduler: Any, controller: Controller, clock: Callable[[], float]) -> None:
        self._scheduler, self._controller, self._clock = scheduler, controller, clock
        self._in_the_way_since: float | None = None
        self._manager: CacheManager = scheduler.kv_cache_manager
        lengths = range(1, self._manager.max_model_len + 1)
        self._longest_in_min = bisect_right(lengths, controller.min_extents, key=self._extents_for)
        self._growth_blocks = sum(self._manager.blocks_for(_GROWTH_TOKENS))
        # vLLM leaves a data-parallel size above 1 only to ranks that step together.
        self._is_waited_for = scheduler.vllm_config.parallel_config.data_parallel_size > 1

    def before_step(self) -> None:
        self._controller.before_step(len(self._scheduler.running))
        self.free_parked_blocks()

    def claims(self) -> Claims:
        """The engine's claims, in extents. An older claim stands for those that are no larger.

        One that must wait does not stand for those that may pass it, which need room made now.
        """
        scheduler, turn = self._scheduler, self._controller.allowance.turn
        is_paused = scheduler.pause_state != PauseState.UNPAUSED
        alone: list[Claim] = []
        running: list[Claim] = []
        largest = largest_in_turn = self._controller.min_extents
        for request in sorted(scheduler.requests.values(), key=attrgetter("arrival_time")):
            if self._length_of(request) <= self._longest_in_min or not _needs_a_step(request):
                continue
            claim = self._claim_of(request)
            if has_blocks := _has_blocks(scheduler, request):
                running.append(claim)
            if claim.size <= largest_in_turn or (is_paused and not has_blocks):
                continue
            if is_in_turn := turn.covers(claim):
                largest_in_turn = claim.size
            if is_in_turn or claim.size > largest:
                largest = max(largest, claim.size)
                alone.append(claim)
        return Claims(alone, self._together(running) if running else None)

    def may_start(self, request: Request) -> bool:
        """Whether vLLM should try a waiting request. One that it skips holds up no other."""
        if request.num_tokens < self._longest_in_min or _has_blocks(self._scheduler, request):
            return True
        return self._controller.has_turn(self._claim_of(request))

    def free_parked_blocks(self) -> None:
        """Frees the blocks of requests that do not run, once nothing else has room for a while.

        vLLM preempts only running requests. A session between its turns, or a loaded request with
        no room for its first step, could keep the oldest request on the device waiting for ever.
        """
        scheduler = self._scheduler
        if not (scheduler.kv_holding_waiting and (self._is_stuck() or self._is_shrinking())):
            self._in_the_way_since = None
        elif self._in_the_way_since is None:
            self._in_the_way_since = self._clock()
        elif self._clock() - self._in_the_way_since >= _PATIENCE_SECONDS:
            self._in_the_way_since = None
            for request in list(scheduler.kv_holding_waiting):
                if request.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
                    scheduler.sessions.free_between_turns(request)
                elif request is self._manager.refused_request and self._is_stuck():
                    scheduler._unreserve_parked(request)
                    scheduler.sessions.preempt(request)

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        """A hook on the engine, which would otherwise step again within a millisecond."""
        stock(model_executed)
        is_idle = not (model_executed or self._scheduler.running)
        if is_idle and self._controller.awaits_turn and not self._is_waited_for:
            time.sleep(_NAP_SECONDS)

    def _is_stuck(self) -> bool:
        return self._manager.refused_request is not None and not self._scheduler.running

    def _is_shrinking(self) -> bool:
        return (
            self._manager.core.num_leaving_extents > 0 and not self._controller.allowance.is_frozen
        )

    def _length_of(self, request: Request) -> int:
        """The tokens that a request's claim is for."""
        at_end = request.num_prompt_tokens + request.max_tokens
        length = min(request.num_tokens + _GROWTH_TOKENS, at_end)
        lookahead: int = self._scheduler.num_lookahead_tokens
        return min(length + lookahead, self._manager.max_model_len)

    def _extents_for(self, length: int) -> int:
        return self._controller.extents_for(self._manager.blocks_to_serve(length))

    def _claim_of(self, request: Request) -> Claim:
        ticket = max(round(1e6 * request.arrival_time), 0)
        return Claim(ticket, self._extents_for(self._length_of(request)))

    def _together(self, running: list[Claim]) -> Claim:
        """The claim for all the running long requests, which may share a prefix."""
        to_come = self._scheduler._inflight_prefill_reserved_blocks()
        to_come += len(running) * self._growth_blocks
        at_most = self._controller.extents_for(1 + self._manager.core.num_in_use + to_come)
        return Claim(running[-1].ticket, min(sum(claim.size for claim in running), at_most))


def _needs_a_step(request: Request) -> bool:
    return not (request.is_finished() or request.status == RequestStatus.WAITING_FOR_STREAMING_REQ)


def _has_blocks(scheduler: Any, request: Request) -> bool:
    return request.status == RequestStatus.RUNNING or bool(scheduler._holds_kv_blocks(request))
