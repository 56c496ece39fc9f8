"""vLLM's real scheduler in virtual time, with clients that wait for each answer.

No model runs. A step takes the time that a roofline model of the GPU gives it, and the scheduler's
own time counts as hidden behind that.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from kvtide.replay._trace import TOKENS_PER_ID, digest
from support.bare_scheduler import build_scheduler, engine_config, new_request
from support.link import Link

BLOCK_SIZE = TOKENS_PER_ID
_IDLE_SECONDS = 0.1
# Admission decides by the time, so the scheduler sees a waiting request at least this often.
_MAX_SKIP_SECONDS = 1.0


class Turn(NamedTuple):
    num_tokens: int
    hashes: list[bytes]
    """The hash of each full block of the prompt."""
    num_output_tokens: int
    pause: float
    """The seconds from its answer to the client's next turn."""


Client = Iterator[Turn]


class Patience(NamedTuple):
    """A client aborts a request that has no first token in time, and sends it again.

    Once its retries are spent the turn has failed, and the client goes on to its next.
    """

    timeout: float = math.inf
    retries: int = 2
    backoff: float = 0.5


_ENDLESS_PATIENCE = Patience()


@dataclass(frozen=True)
class Roofline:
    """By default Qwen3-32B on one H100, with its weights and KV cache in 8 bits.

    The rates are measured ones. docs/benchmarks.md gives their sources.
    """

    pool_tokens: int = 300_000
    linear_flops: float = 1200e12
    attention_flops: float = 675e12
    weight_bytes_per_second: float = 2.4e12
    kv_bytes_per_second: float = 2.65e12
    link_bytes_per_second: float = 38e9
    weight_bytes: float = 32.8e9
    kv_bytes_per_token: int = 128 * 1024
    flops_per_token: float = 64e9
    flops_per_pair: float = 4 * 64 * 64 * 128

    def step_seconds(self, chunks: Sequence[range]) -> float:
        """Each chunk is a request's positions. Either arithmetic or memory bounds each part."""
        seconds = max(
            self.flops_per_token * sum(map(len, chunks)) / self.linear_flops,
            self.weight_bytes / self.weight_bytes_per_second,
        )
        for chunk in chunks:
            num_pairs = len(chunk) * (chunk.start + chunk.stop) / 2
            seconds += max(
                self.flops_per_pair * num_pairs / self.attention_flops,
                self.kv_bytes_per_token * chunk.stop / self.kv_bytes_per_second,
            )
        return seconds


# The tests' GPU, whose prefills are slow enough that short runs reach overload.
_SLOW_GPU = Roofline(
    linear_flops=500e12,
    attention_flops=500e12,
    weight_bytes_per_second=2.8e12,
    kv_bytes_per_second=2.8e12,
    link_bytes_per_second=50e9,
)


@dataclass
class Results:
    seconds: float = 0.0
    num_answered: int = 0
    num_timeouts: int = 0
    num_failed: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)
    """The time from each turn's first attempt to its first token, its failure, or the run's end."""

    @property
    def per_minute(self) -> float:
        return 60 * self.num_answered / self.seconds

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / max(self.prompt_tokens, 1)

    def ttft(self, percentile: float) -> float:
        return float(np.percentile(self.first_token_seconds or [math.nan], percentile))


@dataclass
class _Connection:
    client: Client
    patience: Patience
    tallies: tuple[Results, Results]
    """The results of all clients, and those of this one's class."""
    turn: Turn | None = None
    num_retries: int = 0
    waiting_since: float | None = None


class VirtualServer:
    """With `skips_decodes`, a run adds up the steps that would only repeat a decode."""

    def __init__(
        self,
        backend: str,
        gpu: Roofline = _SLOW_GPU,
        skips_decodes: bool = False,
        **engine_args: Any,
    ) -> None:
        sizes = {"block_size": BLOCK_SIZE, "max_num_batched_tokens": 8192, "max_num_seqs": 256}
        config = engine_config(backend, **sizes | engine_args)
        self._block_size: int = config.cache_config.block_size
        num_blocks = gpu.pool_tokens // self._block_size
        block_bytes = gpu.kv_bytes_per_token * self._block_size
        self.scheduler: Any = build_scheduler(config, num_blocks, block_bytes=block_bytes)
        self._link = Link(block_bytes / gpu.link_bytes_per_second)
        self.now, self.results, self._gpu = 0.0, Results(), gpu
        self.results_by_class = defaultdict[str, Results](Results)
        if admission := getattr(self.scheduler, "admission", None):
            admission.clock = lambda: self.now
        if host := getattr(self.scheduler.kv_cache_manager, "host", None):
            host.clock = lambda: self.now
        self._skips_decodes = skips_decodes
        self._numbers = count()
        self._connections: list[_Connection] = []
        self._due: list[tuple[float, int, _Connection]] = []
        self._answering: dict[str, _Connection] = {}
        self._deadlines: dict[str, float] = {}
        self._num_plain_decodes = 0

    def connect(
        self,
        client: Client,
        after: float = 0.0,
        client_class: str = "",
        patience: Patience = _ENDLESS_PATIENCE,
    ) -> None:
        """Has a client send its next turn after some seconds."""
        tallies = self.results, self.results_by_class[client_class]
        self._connections.append(connection := _Connection(client, patience, tallies))
        self._send_later(connection, after)

    def run(self, num_answers: float = math.inf, seconds: float = math.inf) -> Results:
        """Steps until there have been this many answers or seconds in all, or no client is left."""
        while self.results.num_answered < num_answers and self.now < seconds:
            if not (self._due or self._answering):
                break
            # A connector can act a step late, so one plain step does not show that it is done.
            if self._skips_decodes and self._num_plain_decodes >= 2:
                self._skip_decodes()
            self.step()
        for connection in self._connections:
            if connection.waiting_since is not None:
                self._count_wait(connection)
        for results in (self.results, *self.results_by_class.values()):
            results.seconds = self.now
        return self.results

    def step(self) -> None:
        while self._due and self._due[0][0] <= self.now:
            self._send(*heapq.heappop(self._due))
        for name in [name for name, time in self._deadlines.items() if time <= self.now]:
            self._time_out(name)
        step = self.scheduler.schedule()
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        for new in step.scheduled_new_reqs:
            request, connection = (
                self.scheduler.requests[new.req_id],
                self._answering.get(new.req_id),
            )
            for results in connection.tallies if connection and not request.num_preemptions else ():
                results.prompt_tokens += request.num_prompt_tokens
                results.hit_tokens += new.num_computed_tokens
        ends = (request.num_computed_tokens for request in requests)
        counts = step.num_scheduled_tokens.values()
        chunks = [range(end - n, end) for end, n in zip(ends, counts, strict=True)]
        step_end = self.now + (self._gpu.step_seconds(chunks) if chunks else 0)
        if step.kv_connector_metadata is not None:
            self._link.start(step.kv_connector_metadata, self.now, step_end)
        if chunks:
            self.now = step_end
        else:
            is_idle = self._due and not self._answering
            next_turn = self._due[0][0] if is_idle else self.now + _IDLE_SECONDS
            self.now = min(next_turn, self._link.next_end)
        sampled = [[] if request.is_prefill_chunk else [0] for request in requests]
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        output.kv_connector_output = self._link.report(self.now)
        self.scheduler.update_from_output(step, output)
        for request in requests:
            self._deliver(request)
        is_plain = (
            0 < step.total_num_scheduled_tokens == len(requests) == len(self.scheduler.running)
            and all(sampled)
            and not (step.preempted_req_ids or output.kv_connector_output)
        )
        self._num_plain_decodes = self._num_plain_decodes + 1 if is_plain else 0

    def _skip_decodes(self) -> None:
        """Repeats the last step without the scheduler, and stops short of the next event."""
        running = self.scheduler.running
        times = [self._link.next_end, *self._deadlines.values()]
        times += [self._due[0][0]] if self._due else []
        times += [self.now + _MAX_SKIP_SECONDS] if len(self._answering) > len(running) else []
        seconds = self._gpu.step_seconds(
            [range(r.num_computed_tokens, r.num_tokens) for r in running]
        )
        limits = [(min(times) - self.now) / seconds]
        for request in running:
            limits.append(request.max_tokens - request.num_output_tokens - 1)
            limits.append(-request.num_computed_tokens % self._block_size - 2)
        if (num_steps := int(min(limits))) > 0:
            self.now += num_steps * seconds
            for request in running:
                request.append_output_token_ids([0] * num_steps)
                request.num_computed_tokens += num_steps

    def _send_later(self, connection: _Connection, seconds: float) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._numbers), connection))

    def _send(self, time: float, number: int, connection: _Connection) -> None:
        if connection.turn is None:
            if (turn := next(connection.client, None)) is None:
                return
            connection.turn, connection.num_retries, connection.waiting_since = turn, 0, time
        name, turn = str(number), connection.turn
        prompt = np.zeros(turn.num_tokens, np.int32)
        fields: dict[str, Any] = {"block_hashes": list(turn.hashes), "arrival_time": time}
        request = new_request(name, prompt, turn.num_output_tokens, self._hash_answer, **fields)
        self.scheduler.add_request(request)
        self._answering[name] = connection
        self._deadlines[name] = time + connection.patience.timeout
        self._num_plain_decodes = 0

    def _time_out(self, name: str) -> None:
        self.scheduler.finish_requests([name], RequestStatus.FINISHED_ABORTED)
        del self._deadlines[name]
        connection = self._answering.pop(name)
        has_failed = connection.num_retries == connection.patience.retries
        for results in connection.tallies:
            results.num_timeouts += 1
            results.num_failed += has_failed
        if has_failed:
            self._end_wait(connection)
            self._end_turn(connection)
        else:
            connection.num_retries += 1
            self._send_later(connection, connection.patience.backoff)
        self._num_plain_decodes = 0

    def _deliver(self, request: Request) -> None:
        name = request.request_id
        if request.num_output_tokens and self._deadlines.pop(name, None) is not None:
            self._end_wait(self._answering[name])
        if request.is_finished():
            connection = self._answering.pop(name)
            for results in connection.tallies:
                results.num_answered += 1
            self._end_turn(connection)

    def _count_wait(self, connection: _Connection) -> None:
        assert connection.waiting_since is not None
        for results in connection.tallies:
            results.first_token_seconds.append(self.now - connection.waiting_since)

    def _end_wait(self, connection: _Connection) -> None:
        self._count_wait(connection)
        connection.waiting_since = None

    def _end_turn(self, connection: _Connection) -> None:
        assert connection.turn is not None
        self._send_later(connection, connection.turn.pause)
        connection.turn = None

    def _hash_answer(self, request: Request) -> list[bytes]:
        """Hashes that no prompt has, since a trace does not say what its answers were."""
        blocks = range(len(request.block_hashes), request.num_tokens // self._block_size)
        return [
            digest(f"block {block} of answer {request.request_id}".encode()) for block in blocks
        ]
