"""Elastic engines on simulated GPUs, in virtual time and in one thread.

vLLM's engine loop, its scheduler and its executor's sleep mode are real, and so are kvtide's hooks
and the ledger. No model runs: a worker only counts its bytes, and fails if its GPU has too few.
"""

import queue
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequestType
from vllm.v1.engine import core as engine_core
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

from kvtide._elastic.client import DeviceClient, SharingOptions
from kvtide._native import NudgeListener
from kvtide.vllm._elastic.idle import IdleHooks
from kvtide.vllm._install import hook_engine_and_workers
from support.bare_scheduler import build_scheduler, engine_config, new_request, stock_hasher

MIB, GIB = 2**20, 2**30
STEP_SECONDS = 0.02
BLOCK_SIZE = 16


@dataclass
class Gpu:
    name: str
    capacity: int
    taken: Counter[object] = field(default_factory=Counter)
    copying_until: float = 0.0
    """The time when the weights that are on their way to or from the host will have arrived."""

    def take(self, owner: object, num_bytes: int) -> None:
        self.taken[owner] = num_bytes
        assert self.taken.total() <= self.capacity, f"{self.name} is out of memory: {self.taken}"


@dataclass(frozen=True)
class Model:
    """Its sizes on each of its GPUs. By default it is Llama 3.1 8B in bfloat16."""

    weight_bytes: int = 15 * GIB
    headroom_bytes: int = 2 * GIB
    context_bytes: int = GIB
    """What stays on the GPU while it sleeps."""
    block_bytes: int = 2 * MIB
    extent_size: int = 32
    max_model_len: int = 131_072
    copy_seconds: float = 0.8
    """The time to copy the weights, either way."""


class Worker:
    """Stands for vLLM's worker, its KV buffer and kvtide's view of its device."""

    def __init__(self, gpu: Gpu, model: Model, client: DeviceClient, num_blocks: int) -> None:
        self.gpu, self._model, self.extents, self.has_weights = gpu, model, set[int](), True
        self.granularity = model.extent_size * model.block_bytes
        cache = SimpleNamespace(
            buffer=self,
            commit=lambda num_blocks: None,
            segment_offsets=[0],
            segment_strides=[model.block_bytes],
            num_committed_blocks=num_blocks,
            min_committed_blocks=1,
        )
        tables = SimpleNamespace(input_block_tables=[])
        self.model_runner = SimpleNamespace(extensible_kv_cache=cache, block_tables=tables)
        self.kvtide_elastic = SimpleNamespace(device=self, client=client, rpc_queue=None)

    def measure_and_cap(self, _: object) -> tuple[int, int]:
        return self._model.context_bytes + self.lendable_bytes(self), self.gpu.capacity

    def lendable_bytes(self, _: object) -> int:
        return self._model.weight_bytes + self._model.headroom_bytes

    def free_bytes(self) -> int:
        return self.gpu.capacity - self.gpu.taken.total()

    def map_extents(self, extents: Mapping[int, object]) -> bool:
        self.extents.update(extents)
        self._count()
        return True

    def unmap_extents(self, extents: Sequence[int]) -> None:
        self.extents.difference_update(extents)
        self._count()

    def sleep(self, level: int) -> None:
        self._copy_weights(has_weights=False)

    def wake_up(self, tags: list[str] | None) -> None:
        if tags is None or "weights" in tags:
            self._copy_weights(has_weights=True)

    def probe_forward(self) -> None:
        assert self.has_weights, "the model ran while it was asleep"
        assert 0 in self.extents, "the model ran with no KV memory"

    def end_warm_up(self) -> None:
        pass

    synchronize_device = reset_encoder_cache = reset_mm_cache = end_warm_up

    def _copy_weights(self, has_weights: bool) -> None:
        self.has_weights = has_weights
        start = max(self.gpu.copying_until, time.monotonic())
        self.gpu.copying_until = start + self._model.copy_seconds
        self._count()

    def _count(self) -> None:
        overhead = self._model.context_bytes + self.has_weights * self.lendable_bytes(self)
        self.gpu.take(self, overhead + len(self.extents) * self.granularity)


class _Executor(Executor):
    def __init__(self, config: Any, workers: list[Worker]) -> None:
        self.vllm_config, self.workers, self.sleeping_tags = config, workers, set()

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        non_block: bool = False,
    ) -> Any:
        call = getattr(Worker, method) if isinstance(method, str) else method
        answers = [call(worker, *args, **kwargs or {}) for worker in self.workers]
        (future := Future[Any]()).set_result(answers)
        return future if non_block else answers

    def shutdown(self) -> None:
        for worker in self.workers:
            worker.kvtide_elastic.client.leave()
            worker.gpu.taken.pop(worker, None)

    def _init_executor(self) -> None:
        pass

    check_health = _init_executor


class _WouldBlockError(Exception):
    pass


class _InputQueue(queue.Queue[Any]):
    due = 0.0
    """The time until which the engine would have waited."""

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and self.empty():
            self.due = time.monotonic() + (timeout or 0)
            raise _WouldBlockError
        return super().get(block=False)


class SimulatedEngine:
    def __init__(
        self, name: str, gpus: Sequence[Gpu], model: Model, makes_room: bool = False, **options: Any
    ) -> None:
        """Unless it `makes_room`, it starts as it would beside neighbours that are all busy."""
        options = {key: it for key, it in options.items() if it is not None}
        options = {"name": name, "memory": "elastic", "dedup": False, **options}
        config = engine_config(
            "kvtide",
            additional_config={"kv_cache_backend": "kvtide", "kv_cache_backend_config": options},
            block_size=BLOCK_SIZE,
            max_model_len=model.max_model_len,
            max_num_batched_tokens=min(2048, model.max_model_len),
            max_num_seqs=min(64, model.max_model_len),
        )
        sharing = SharingOptions(*map(options.get, SharingOptions._fields))
        num_blocks = (gpus[0].capacity - model.weight_bytes) // model.block_bytes
        self.workers = [
            Worker(it, model, DeviceClient(name, sharing, it.name, it.capacity), num_blocks)
            for it in gpus
        ]
        for worker in self.workers if makes_room else ():
            worker.kvtide_elastic.client.join(worker.measure_and_cap(None)[0])
        self.name, self.scheduler = name, build_scheduler(config, num_blocks)
        self.first_outputs: dict[str, tuple[float, EngineCoreOutput]] = {}
        """Each request's first output, with the time of it."""
        self.last_outputs: dict[str, EngineCoreOutput] = {}
        self.hits: dict[str, int] = {}
        self._numbers, self._hasher = count(), stock_hasher(BLOCK_SIZE)
        self._replies: dict[int, Any] = {}
        self._ready_at = 0.0
        self.core = self._new_core(config)
        self._nudges = NudgeListener([it.kvtide_elastic.client.account.id for it in self.workers])
        hook_engine_and_workers()
        # `run_once` listens instead, with no thread.
        with patch.object(IdleHooks, "listen_for_nudges"):
            self.core.scheduler = self.scheduler

    @property
    def is_asleep(self) -> bool:
        return not self.workers[0].has_weights

    def send(self, prompt: list[int], num_tokens: int = 1) -> str:
        request = new_request(str(next(self._numbers)), prompt, num_tokens, self._hasher)
        self.core.input_queue.put((EngineCoreRequestType.ADD, (request, 0)))
        return request.request_id

    def call(self, method: str, *args: object) -> Any:
        """Makes a utility call as a front end does, and returns its result or its error's text."""
        message = (0, number := next(self._numbers), method, args)
        self.core.input_queue.put((EngineCoreRequestType.UTILITY, message))
        while number not in self._replies:
            self.run_once()
        reply = self._replies.pop(number)
        return reply.failure_message or reply.result.result

    def run_once(self) -> None:
        """Runs one iteration of vLLM's loop, up to where it would wait for input."""
        core, inputs, now = self.core, self.core.input_queue, time.monotonic()
        if self._nudges.wait(0):
            core.scheduler.kv_cache_manager.controller.hasten()
        elif now < inputs.due and inputs.empty() and not core.has_work():
            return
        inputs.due, was_asleep = now, self.is_asleep
        try:
            core._process_input_queue()
            if was_asleep and not self.is_asleep:
                self._ready_at = max(it.gpu.copying_until for it in self.workers)
            if now >= self._ready_at:
                core._process_engine_step()
        except _WouldBlockError:
            pass
        while not core.output_queue.empty():
            self._receive(core.output_queue.get()[1])

    def kill(self) -> None:
        self.core.model_executor.shutdown()

    def _receive(self, outputs: Any) -> None:
        if (reply := outputs.utility_output) is not None:
            self._replies[reply.call_id] = reply
        for output in outputs.outputs:
            self.first_outputs.setdefault(output.request_id, (time.monotonic(), output))
            if output.finish_reason is not None:
                self.last_outputs[output.request_id] = output

    def _step(self) -> tuple[Any, bool]:
        step = self.scheduler.schedule()
        if names := list(step.num_scheduled_tokens):
            self.core.model_executor.collective_rpc("probe_forward")
        for new in step.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
        sampled = [[] if self.scheduler.requests[it].is_prefill_chunk else [1] for it in names]
        output = ModelRunnerOutput(names, sampled_token_ids=sampled)
        return self.scheduler.update_from_output(step, output), bool(names)

    def _new_core(self, config: Any) -> Any:
        core = engine_core.EngineCoreProc.__new__(engine_core.EngineCoreProc)
        vars(core).update(
            vllm_config=config,
            model_executor=_Executor(config, self.workers),
            input_queue=_InputQueue(),
            output_queue=queue.Queue(),
            aborts_queue=queue.Queue(),
            step_fn=self._step,
            shutdown_state=engine_core.EngineShutdownState.RUNNING,
            process_input_queue_block=True,
            _checkpoint_state=engine_core.CheckpointState.RUNNING,  # type: ignore[attr-defined]
            _deferred_inputs=deque(),
            _idle_state_callbacks=[],
            **dict.fromkeys(("batch_queue", "mm_receiver_cache")),
            **dict.fromkeys(("engines_running", "reject_new_requests", "async_scheduling"), False),
            **dict.fromkeys(("check_for_draft_tokens", "_kv_cache_reclaimable"), False),
            _reported_idle=False,
        )
        return core


class Simulation:
    """Some engines and their clock. An engine that waits lets the others run."""

    def __init__(self) -> None:
        self.now = 1000.0
        self.engines: list[SimulatedEngine] = []
        self._running: list[SimulatedEngine] = []

    def start(self, *args: Any, **options: Any) -> SimulatedEngine:
        self.engines.append(SimulatedEngine(*args, **options))
        return self.engines[-1]

    def step(self) -> None:
        self.now += STEP_SECONDS
        for engine in self.engines:
            if engine not in self._running:
                with self.running(engine):
                    engine.run_once()

    def run(self, seconds: float) -> None:
        for _ in range(round(seconds / STEP_SECONDS)):
            self.step()

    def call(self, engine: SimulatedEngine, method: str, *args: object) -> Any:
        with self.running(engine):
            return engine.call(method, *args)

    @contextmanager
    def running(self, engine: SimulatedEngine) -> Iterator[None]:
        """Keeps `step` away from an engine: it is in the middle of a call, or is stopped."""
        self._running.append(engine)
        try:
            yield
        finally:
            self._running.remove(engine)


@contextmanager
def simulation() -> Iterator[Simulation]:
    it = Simulation()
    with (
        patch.object(time, "monotonic", lambda: it.now),
        patch.object(time, "time", lambda: it.now),
        patch.object(time, "sleep", it.run),
    ):
        try:
            yield it
        finally:
            for engine in it.engines:
                engine.kill()
