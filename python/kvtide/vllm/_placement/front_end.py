"""vLLM's balancing client, with kvtide's choice of a rank.

The choice goes into `data_parallel_rank`, as a client's header would. So vLLM still does all the
rest, and keeps the counts by which it chooses whenever placement fails.
"""

import asyncio
import copy
import functools
import itertools
import time
from collections import Counter
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.core_client import DPLBAsyncMPClient, EngineIdentity, _with_packed_prompt

from kvtide._placement import Capacity, Placement, size_of
from kvtide.vllm._placement import reports, sharing
from kvtide.vllm._placement.notes import with_note
from kvtide.vllm._placement.prompts import Context
from kvtide.vllm._placement.settings import log_without_placement, why_no_placement

logger = init_logger("vllm.kvtide")

_HEARTBEAT_SECONDS = 5
_failures = itertools.count(1)


def can_place(client: DPLBAsyncMPClient, config: VllmConfig) -> bool:
    """If not, the log says why."""
    reason = why_no_placement(config)
    if reason is None and type(client) is not DPLBAsyncMPClient:
        # To give it our class would take its own methods away.
        reason = f"{type(client).__qualname__} has replaced vLLM's balancer, and chooses the ranks"
    if reason is None and client.client_count > 1 and not sharing.has_inherited_file():
        reason = "these API servers share no memory. Use `vllm serve`, or --api-server-count 1"
    if reason is not None:
        log_without_placement(reason)
    return reason is None


class PlacingClient(DPLBAsyncMPClient):
    """vLLM's client takes this class while it is being built, so there is no `__init__` here."""

    @functools.cached_property
    def placer(self) -> "Placer":
        return Placer(self)

    def _ensure_stats_update_task(self) -> None:
        # vLLM calls this as soon as it has an event loop, and then for each request.
        super()._ensure_stats_update_task()  # type: ignore[no-untyped-call]
        try:
            self.placer.follow_ranks()
        except Exception:
            _log_failure()

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        # Placement reads the array that vLLM would pack later. It sets the rank, so it gets a copy.
        await super().add_request_async(copy.copy(_with_packed_prompt(request)))

    def get_core_engine_for_request(self, request: EngineCoreRequest) -> EngineIdentity:
        if request.request_id in self.reqs_in_flight:
            return super().get_core_engine_for_request(request)
        engine = super().get_core_engine_for_request(request) if _is_pinned(request) else None
        try:
            pinned = None if engine is None else self.core_engines.index(engine)
            rank, outcome, num_tokens_elsewhere = self.placer.place(request, pinned)
            if engine is None:
                self.lb_engines[rank][0] += self.client_count
                request.data_parallel_rank = rank
        except Exception:
            _log_failure()
            outcome, num_tokens_elsewhere = "failed", 0
        request.trace_headers = with_note(request.trace_headers, outcome, num_tokens_elsewhere)
        return super().get_core_engine_for_request(request) if engine is None else engine

    @staticmethod
    async def process_engine_outputs(self: Any, outputs: EngineCoreOutputs) -> None:
        await DPLBAsyncMPClient.process_engine_outputs(self, outputs)
        try:
            self.placer.on_outputs(outputs)
        except Exception:
            _log_failure()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        # A stop string ends an answer by an abort. Its next turn can come before the rank confirms.
        try:
            for request_id in request_ids:
                self.placer.end(request_id)
        except Exception:
            _log_failure()
        await super().abort_requests_async(request_ids)

    async def commit_elastic_ep(self) -> None:
        await super().commit_elastic_ep()
        self._ensure_stats_update_task()

    def shutdown(self, timeout: float | None = None) -> None:
        if "placer" in vars(self):
            self.placer.stop()
        super().shutdown(timeout)


def _is_pinned(request: EngineCoreRequest) -> bool:
    """Whether the client has chosen the rank, or vLLM must."""
    pooling = request.pooling_params
    is_late_interaction = pooling is not None and pooling.late_interaction_params is not None
    return request.data_parallel_rank is not None or request.resumable or is_late_interaction


def _log_failure() -> None:
    # The 1st, 2nd, 4th and so on, since a fault may come with every request.
    if (count := next(_failures)).bit_count() == 1:
        logger.exception("kvtide's placement has failed (%d so far). vLLM's stands in.", count)


class Placer:
    """Keeps one API server's `Placement` informed of its requests and of the ranks."""

    def __init__(self, client: DPLBAsyncMPClient) -> None:
        self._client, parallel = client, client.vllm_config.parallel_config
        num_ranks, num_servers = len(client.core_engines), client.client_count
        max_ranks = parallel.elastic_ep_max_dp_size if parallel.enable_elastic_ep else num_ranks
        size = size_of(max_ranks, num_servers)
        buffer = sharing.map_inherited_file(size) if num_servers > 1 else None
        in_lockstep = client.vllm_config.model_config.is_moe
        self.placement = Placement(max_ranks, buffer, num_servers, client.client_index, in_lockstep)
        self._contexts: dict[str, Context] = {}
        self._adapter_changes = Counter[tuple[str, str]]()
        self._heartbeat: asyncio.Task[None] | None = None
        self._followers: list[asyncio.Task[None]] = []
        logger.info(
            "kvtide places requests on %d ranks. Its table takes at most %d MiB, for %d API %s.",
            num_ranks,
            size >> 20,
            num_servers,
            "server" if num_servers == 1 else "servers together",
        )

    # Requests

    def place(self, request: EngineCoreRequest, pinned: int | None) -> tuple[int, str, int]:
        """The rank, the outcome to count, and the longest prefix that another rank has."""
        context = self._contexts[request.request_id] = Context(request, self._adapter_changes)
        prompt = context.as_prompt()
        choice = self.placement.place(request.request_id, prompt, time.monotonic(), pinned)
        outcome = choice.outcome if pinned is None else "pinned"
        return choice.rank, outcome, choice.num_tokens_elsewhere

    def on_outputs(self, outputs: EngineCoreOutputs) -> None:
        for output in outputs.outputs:
            if (context := self._contexts.get(output.request_id)) is None:
                continue
            context.answer += output.new_token_ids
            if (stats := output.prefill_stats) is not None:
                self.placement.on_first_token(output.request_id, stats.num_cached_tokens)
            # A streamed session has such a reason at the end of each of its turns.
            if output.finished and output.request_id not in self._client.streaming_reqs:
                self.end(output.request_id)
        for request_id in outputs.finished_requests or ():
            self.end(request_id)

    def end(self, request_id: str) -> None:
        if (context := self._contexts.pop(request_id, None)) is not None:
            num_tokens, now = len(context.answer), time.monotonic()
            self.placement.on_end(request_id, now, num_tokens, context.as_prompt())

    # Ranks

    def follow_ranks(self) -> None:
        """Listens to the ranks that the client has now. They come and go at the end of its list."""
        engines = self._client.core_engines
        self.placement.num_ranks = len(engines)
        self._heartbeat = self._heartbeat or asyncio.create_task(self._beat())
        while len(self._followers) > len(engines):
            self._followers.pop().cancel()
        for rank in range(len(self._followers), len(engines)):
            self._followers.append(asyncio.create_task(self._follow(rank, engines[rank])))

    def stop(self) -> None:
        for task in filter(None, (self._heartbeat, *self._followers)):
            if not task.get_loop().is_closed():
                task.get_loop().call_soon_threadsafe(task.cancel)

    async def _beat(self) -> None:
        while True:
            self.placement.heartbeat(time.monotonic())
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _follow(self, rank: int, engine: EngineIdentity) -> None:
        call, serial = self._client._call_utility_async, None
        try:
            while True:
                serial, capacity, version, changes = await call(reports.CALL, serial, engine=engine)
                self.placement.describe(rank, Capacity(*capacity), version)
                # Each rank counts a change as it loads the adapter, and `|` keeps the highest.
                self._adapter_changes |= Counter({(name, path): n for name, path, n in changes})
        except Exception as error:
            if not self._client.resources.engine_dead:
                logger.warning(
                    "kvtide's placement gets no reports from rank %d, so it will learn of a reset "
                    "there only by the misses: %s",
                    rank,
                    error,
                )
