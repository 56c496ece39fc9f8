"""One engine: a real scheduler, and a stand-in for the workers that would answer its steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from kvtide.replay._requests import digest
from kvtide.simulate._clients import Turn
from kvtide.simulate._engine import Engine
from kvtide.simulate._link import Link
from kvtide.vllm._patches import patched
from kvtide.vllm._scheduler import Scheduler

# Admission and the tiers decide by the time. So a scheduler that has work but computes nothing is
# asked again this soon, and one that has waiting requests beside its decodes this soon.
_IDLE_SECONDS, _MAX_SKIP_SECONDS = 0.1, 1.0
# Blocks are taken and stored only at the end of repeats, so this many chunks late at most.
_MAX_REPEATED_CHUNKS = 32


class Counts(NamedTuple):
    """What an engine tells vLLM's balancer."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0


class Output(NamedTuple):
    """A request's first token, its last, or both."""

    name: str
    num_hit_tokens: int | None
    """Comes with the first token."""
    is_finished: bool


class Rank:
    def __init__(
        self, scheduler: Any, engine: Engine, link: Link, clock: Callable[[], float]
    ) -> None:
        self.scheduler, self.link, self._engine, self._clock = scheduler, link, engine, clock
        if isinstance(scheduler, Scheduler):
            manager = scheduler.kv_cache_manager
            for timed in (manager, manager.host, scheduler.admission):
                if timed is not None:
                    timed.clock = clock
        self._is_dense = engine.geometry.is_dense
        # A prefill's step can be repeated if it has this many tokens. Admission times each such
        # step, and windows and states depend on where chunks end, so with those none can.
        is_repeatable = self._is_dense and not isinstance(scheduler, Scheduler)
        self._chunk_size = is_repeatable * scheduler.scheduler_config.long_prefill_token_threshold
        self.counts = Counts()
        self.num_prefilled_tokens = 0
        # An engine reads its messages only between steps.
        self._inbox: list[Callable[[], object]] = []
        self._hits: dict[str, int] = {}
        self._step: Any = None
        self._stepping: list[Request] = []
        self._num_plain_steps = 0
        # A connector can act a step late, so one plain step does not show that it is done.
        self._num_plain_steps_needed = 1 if scheduler.connector is None else 2

    def submit(self, name: str, turn: Turn) -> None:
        request = Request(
            name,
            np.zeros(turn.num_tokens, np.int32),
            SamplingParams(max_tokens=turn.num_output_tokens, ignore_eos=True),
            None,
            arrival_time=self._clock(),
            block_hasher=partial(_new_hashes, turn.hashes, self._engine.geometry.hash_size),
        )
        self._inbox.append(partial(self.scheduler.add_request, request))

    def abort(self, name: str) -> None:
        self._inbox.append(partial(self._abort, name))

    def _abort(self, name: str) -> None:
        self._hits.pop(name, None)
        self.scheduler.finish_requests([name], RequestStatus.FINISHED_ABORTED)

    # A step

    def begin_step(self) -> float:
        """Returns the seconds that the step computes for, which are 0 if it is empty."""
        if self._inbox:
            for deliver in self._inbox:
                deliver()
            self._inbox.clear()
            self._publish_counts()
            self._num_plain_steps = 0
        chunks = self._schedule()
        return self._engine.costs.seconds(chunks) if chunks else 0

    def _schedule(self) -> list[range]:
        step = self._step = self.scheduler.schedule()
        requests = self.scheduler.requests
        for new in step.scheduled_new_reqs:
            if not requests[new.req_id].num_preemptions:
                self._hits[new.req_id] = new.num_computed_tokens
        self._stepping, chunks = [], []
        for name, num_tokens in step.num_scheduled_tokens.items():
            self._stepping.append(request := requests[name])
            end = request.num_computed_tokens
            chunks.append(range(end - num_tokens, end))
            if num_tokens > 1 or not request.num_output_tokens:
                self.num_prefilled_tokens += num_tokens
        return chunks

    def start_copies(self, step_start: float, step_end: float) -> None:
        if self._step.kv_connector_metadata is not None:
            self.link.start(self._step.kv_connector_metadata, step_start, step_end)

    def end_step(self) -> list[Output]:
        step, requests = self._step, self._stepping
        sampled = [[] if request.is_prefill_chunk else [0] for request in requests]
        answer = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        answer.kv_connector_output = self.link.report(self._clock())
        self.scheduler.update_from_output(step, answer)
        self._publish_counts()
        is_plain = self._is_plain(answer.kv_connector_output)
        self._num_plain_steps = self._num_plain_steps + 1 if is_plain else 0
        outputs = []
        for request, tokens in zip(requests, sampled, strict=True):
            name = request.request_id
            if tokens and (name in self._hits or request.is_finished()):
                outputs.append(Output(name, self._hits.pop(name, None), request.is_finished()))
        return outputs

    def _is_plain(self, copies: KVConnectorOutput | None) -> bool:
        """Whether the step that has ended only took each running request a usual amount further."""
        step, requests = self._step, self._stepping
        if step.preempted_req_ids or len(requests) != len(self.scheduler.running):
            return False
        for request in requests:
            usual = self._chunk_size if request.is_prefill_chunk else 1
            if step.num_scheduled_tokens[request.request_id] != usual:
                return False
        if not self._is_prefilling:
            return copies is None
        # Each chunk starts a store, so stores are reported late here. Loads never are.
        statuses = (request.status for request in self.scheduler.requests.values())
        has_loaded = copies is not None and copies.finished_recving
        return not has_loaded and RequestStatus.WAITING_FOR_REMOTE_KVS not in statuses

    @property
    def _is_prefilling(self) -> bool:
        return any(request.is_prefill_chunk for request in self._stepping)

    def _publish_counts(self) -> None:
        scheduler = self.scheduler
        num_running, num_waiting = scheduler.get_request_counts()
        self.counts = Counts(num_running, num_waiting, scheduler.kv_cache_manager.usage)

    def next_decision(self) -> float:
        """The time by which the scheduler must be asked again, even if no request comes."""
        if not self._stepping:
            seconds = _IDLE_SECONDS if self.scheduler.has_requests() else math.inf
        else:
            seconds = _MAX_SKIP_SECONDS if self.counts.num_waiting else math.inf
        return min(self._clock() + seconds, math.inf if self._is_prefilling else self.link.next_end)

    # Steps that would only repeat the last

    def max_repeats(self) -> float:
        """How often the last step can be repeated before a block fills or a request moves on."""
        if self._inbox or self._num_plain_steps < self._num_plain_steps_needed:
            return 0
        size, most = self._engine.geometry.hash_size, math.inf
        # A state is kept at a boundary only if the scheduler sees the step that reaches it.
        margin = 0 if self._is_dense else 1
        for request in self._stepping:
            if request.is_prefill_chunk:
                num_left = request.num_tokens - request.num_computed_tokens
                most = min(most, (num_left - 1) // self._chunk_size, _MAX_REPEATED_CHUNKS)
            else:
                num_left = request.max_tokens - request.num_output_tokens
                most = min(most, num_left - 1, -request.num_computed_tokens % size - margin)
        return most

    def repeat_seconds(self, num_steps: int) -> float:
        """The mean time of this many repeats, which is that of the middle one."""
        chunks = []
        for request in self._stepping:
            size = self._chunk_size if request.is_prefill_chunk else 1
            start = request.num_computed_tokens + size * (num_steps - 1) // 2
            chunks.append(range(start, start + size))
        return self._engine.costs.seconds(chunks) if chunks else 0

    def repeat(self, num_steps: int) -> None:
        """Gives each request the tokens of some steps.

        The scheduler never sees those of the answers. Prefills need blocks, so with any of those
        it gets the last step, and gives them all their chunks as one.
        """
        decodes = [request for request in self._stepping if not request.is_prefill_chunk]
        num_prefills = len(self._stepping) - len(decodes) if num_steps else 0
        for request in decodes:
            request.append_output_token_ids([0] * (num_steps - bool(num_prefills)))
            request.num_computed_tokens += num_steps - bool(num_prefills)
        if num_prefills:
            chunk_size, config = num_steps * self._chunk_size, self.scheduler.scheduler_config
            budget = len(decodes) + num_prefills * chunk_size
            with (
                patched(self.scheduler, "max_num_scheduled_tokens", budget),
                patched(config, "max_num_batched_tokens", budget),
                patched(config, "long_prefill_token_threshold", chunk_size),
            ):
                self._schedule()
            self.start_copies(self._clock(), self._clock())
            with patched(self, "_chunk_size", chunk_size):
                outputs = self.end_step()
            assert not outputs, "repeats end before any first or last token"
        # Such a step has no room for a waiting request, which gets its chance in a usual one.
        if not num_prefills or self.counts.num_waiting:
            self._num_plain_steps = min(self._num_plain_steps, self._num_plain_steps_needed - 1)


def _new_hashes(known: list[bytes], hash_size: int, request: Request) -> list[Any]:
    """A request's hasher. Past the known hashes, it gives ones that no prompt has."""
    start, end = len(request.block_hashes), request.num_tokens // hash_size
    if start == end:
        return []
    unknown = range(max(start, len(known)), end)
    name = request.request_id.encode()
    return known[start:end] + [digest(b"block %d of %b" % (block, name)) for block in unknown]
