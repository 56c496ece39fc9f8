"""vLLM's real scheduler in virtual time, with clients that wait for each answer.

No model runs. A step takes the time that a roofline model of the GPU gives it, and the scheduler's
own time counts as hidden behind that.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from kvtide.replay._trace import TOKENS_PER_ID, digest
from support.bare_scheduler import build_scheduler, engine_config, new_request
from support.link import Link

BLOCK_SIZE = TOKENS_PER_ID
_IDLE_SECONDS = 0.1


class Turn(NamedTuple):
    num_tokens: int
    hashes: list[bytes]
    """The hash of each full block of the prompt."""
    num_output_tokens: int
    pause: float
    """The seconds from its answer to the client's next turn."""


Client = Iterator[Turn]


@dataclass(frozen=True)
class Roofline:
    """By default Qwen3-32B on one H100, with its weights and KV cache in 8 bits."""

    pool_tokens: int = 300_000
    flops: float = 500e12
    bytes_per_second: float = 2.8e12
    link_bytes_per_second: float = 50e9
    weight_bytes: float = 32.8e9
    kv_bytes_per_token: int = 128 * 1024
    flops_per_token: float = 64e9
    flops_per_pair: float = 4 * 64 * 64 * 128

    def step_seconds(self, chunks: Sequence[range]) -> float:
        """Each chunk is a request's positions. Either arithmetic or memory bounds each part."""

        def seconds(flops: float, num_bytes: float) -> float:
            return max(flops / self.flops, num_bytes / self.bytes_per_second)

        linear = seconds(self.flops_per_token * sum(map(len, chunks)), self.weight_bytes)
        pairs = (len(it) * (it.start + it.stop) / 2 for it in chunks)
        return linear + sum(
            seconds(self.flops_per_pair * num_pairs, self.kv_bytes_per_token * it.stop)
            for it, num_pairs in zip(chunks, pairs, strict=True)
        )


@dataclass
class Results:
    seconds: float = 0.0
    num_answered: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)
    """The time to each first token. A request that has none at the end counts its wait so far."""

    @property
    def per_minute(self) -> float:
        return 60 * self.num_answered / self.seconds

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens

    def ttft(self, percentile: float) -> float:
        return float(np.percentile(self.first_token_seconds, percentile))


class VirtualServer:
    def __init__(self, backend: str, gpu: Roofline = Roofline(), **engine_args: Any) -> None:
        sizes = {"block_size": BLOCK_SIZE, "max_num_batched_tokens": 8192, "max_num_seqs": 256}
        config = engine_config(backend, **sizes | engine_args)
        num_blocks, block_bytes = gpu.pool_tokens // BLOCK_SIZE, gpu.kv_bytes_per_token * BLOCK_SIZE
        self.scheduler: Any = build_scheduler(config, num_blocks, block_bytes=block_bytes)
        self._link = Link(block_bytes / gpu.link_bytes_per_second)
        self.now, self.results, self._gpu = 0.0, Results(), gpu
        if admission := getattr(self.scheduler, "admission", None):
            admission.clock = lambda: self.now
        if host := getattr(self.scheduler.kv_cache_manager, "host", None):
            host.clock = lambda: self.now
        self._numbers = count()
        self._due: list[tuple[float, int, Client]] = []
        self._answering: dict[str, tuple[Client, Turn]] = {}
        self._arrivals: dict[str, float] = {}

    def connect(self, client: Client, after: float = 0.0) -> None:
        """Has a client send its next turn after some seconds."""
        heapq.heappush(self._due, (self.now + after, next(self._numbers), client))

    def run(self, num_answers: int) -> Results:
        """Steps until there have been this many answers in all."""
        while self.results.num_answered < num_answers:
            self.step()
        self.results.seconds = self.now
        self.results.first_token_seconds += (self.now - it for it in self._arrivals.values())
        return self.results

    def step(self) -> None:
        while self._due and self._due[0][0] <= self.now:
            self._send(*heapq.heappop(self._due))
        step = self.scheduler.schedule()
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        for new in step.scheduled_new_reqs:
            if not (request := self.scheduler.requests[new.req_id]).num_preemptions:
                self.results.prompt_tokens += request.num_prompt_tokens
                self.results.hit_tokens += new.num_computed_tokens
        ends = (it.num_computed_tokens for it in requests)
        counts = step.num_scheduled_tokens.values()
        chunks = [range(end - n, end) for end, n in zip(ends, counts, strict=True)]
        step_end = self.now + (self._gpu.step_seconds(chunks) if chunks else 0)
        if step.kv_connector_metadata is not None:
            self._link.start(step.kv_connector_metadata, self.now, step_end)
        if chunks:
            self.now = step_end
        else:
            next_turn = self.now + _IDLE_SECONDS if self._answering else self._due[0][0]
            self.now = min(next_turn, self._link.next_end)
        sampled = [[] if it.is_prefill_chunk else [0] for it in requests]
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        output.kv_connector_output = self._link.report(self.now)
        self.scheduler.update_from_output(step, output)
        for request in requests:
            self._hear_from(request)

    def _send(self, time: float, number: int, client: Client) -> None:
        if (turn := next(client, None)) is None:
            return
        prompt = np.zeros(turn.num_tokens, np.int32)
        fields: dict[str, Any] = {"block_hashes": list(turn.hashes), "arrival_time": time}
        request = new_request(str(number), prompt, turn.num_output_tokens, _hash_answer, **fields)
        self.scheduler.add_request(request)
        self._answering[request.request_id] = client, turn
        self._arrivals[request.request_id] = time

    def _hear_from(self, request: Request) -> None:
        name = request.request_id
        if request.num_output_tokens and name in self._arrivals:
            self.results.first_token_seconds.append(self.now - self._arrivals.pop(name))
        if request.is_finished():
            self.results.num_answered += 1
            client, turn = self._answering.pop(name)
            self.connect(client, after=turn.pause)


def _hash_answer(request: Request) -> list[bytes]:
    """Hashes that no prompt has, since a trace does not say what its answers were."""
    blocks = range(len(request.block_hashes), request.num_tokens // BLOCK_SIZE)
    return [digest(f"block {it} of answer {request.request_id}".encode()) for it in blocks]
