"""A real engine in this process, which the rows drive a step at a time."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.request import Request

import kvtide.vllm
from kvtide.verify import _probes
from kvtide.verify._arguments import engine_arguments
from kvtide.verify._messages import NUM_CANDIDATES, Answer, Job, Started

# An engine that gives no token for this many steps is stuck. Even small chunks need fewer.
_MOST_STEPS_WITHOUT_OUTPUT = 100_000


class Engine:
    def __init__(self, job: Job) -> None:
        arguments, self._user_options = engine_arguments(job)
        self._is_tiny = job.model.tiny is not None
        self._engine = LLMEngine.from_engine_args(arguments, UsageContext.LLM_CLASS)
        self._config = self._engine.vllm_config
        client: Any = self._engine.engine_core
        self._core = client.engine_core
        self.scheduler = self._core.scheduler
        self.is_kvtide = job.setup.options is not None
        if isinstance(self.scheduler, kvtide.vllm.Scheduler) != self.is_kvtide:
            raise RuntimeError(
                f"The {job.setup.name} engine runs {type(self.scheduler).__module__}. "
                "`kvtide doctor` checks that vLLM loads kvtide's plugin."
            )
        self.block_size: int = self.scheduler.block_size
        self.max_model_len: int = self._config.model_config.max_model_len
        self.num_drafts: int = self._config.num_speculative_tokens
        self._random = random.Random(job.setup.name)
        self._names = map(str, count())
        self._unfinished: dict[str, Answer] = {}
        self._answers: list[Answer] = []
        self._steps_without_output = 0

    def describe(self) -> Started:
        config, is_cpu = self._config, current_platform.is_cpu()
        graphs, manager = config.compilation_config.cudagraph_mode, self.scheduler.kv_cache_manager
        return Started(
            device="CPU" if is_cpu else current_platform.get_device_name(),
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            cuda_graphs=graphs.name if graphs else "NONE",
            block_size=self.block_size,
            max_model_len=self.max_model_len,
            has_prefix_caching=config.cache_config.enable_prefix_caching,
            uses_dedup=self.is_kvtide and manager.uses_dedup,
            has_extra_checkpoints=self.is_kvtide and manager.core.has_extra_checkpoints,
            has_gdn_layers=any(self.ask_workers(_probes.has_gdn_layers)),
            can_draft=self._is_tiny or self.num_drafts > 0,
            pipeline_stages=config.parallel_config.pipeline_parallel_size,
            user_options=self._user_options,
        )

    def shutdown(self) -> None:
        self._engine.engine_core.shutdown()

    # Requests

    def prompt(self, length: int) -> list[int]:
        """Random tokens, from below the ids that stand for images and the like."""
        vocabulary = min(self._config.model_config.get_vocab_size(), 20_000)
        return self._random.choices(range(vocabulary // 16, vocabulary), k=length)

    def add(self, prompt: Sequence[int], num_tokens: int) -> Answer:
        """Queues a request. Its answer fills in as the engine steps."""
        if (length := len(prompt) + num_tokens + self.num_drafts) > self.max_model_len:
            raise ValueError(
                f"With blocks of {self.block_size}, this row needs a context of {length} tokens, "
                f"and the engine has {self.max_model_len}. Raise --max-model-len."
            )
        params = SamplingParams(
            temperature=0, max_tokens=num_tokens, ignore_eos=True, logprobs=NUM_CANDIDATES
        )
        name = next(self._names)
        self._engine.add_request(name, tokens_input(list(prompt)), params)
        answer = self._unfinished[name] = Answer(list(prompt))
        self._answers.append(answer)
        return answer

    def abort_once_computed(self, prompt: Sequence[int], num_tokens: int) -> int:
        """Aborts a prefill once it has computed this many tokens, and returns how many it has."""
        name = next(self._names)
        self._engine.add_request(name, tokens_input(list(prompt)), SamplingParams(max_tokens=1))
        (request,) = self.scheduler.waiting
        num_confirmed = 0
        while num_confirmed < num_tokens:
            self._engine.step()
            num_confirmed = request.num_computed_tokens - request.num_in_flight_tokens
        self._engine.abort_request([name])
        return num_confirmed

    def step(self) -> None:
        outputs: list[Any] = self._engine.step()
        self._steps_without_output = 0 if outputs else self._steps_without_output + 1
        if self._steps_without_output > _MOST_STEPS_WITHOUT_OUTPUT:
            raise RuntimeError("The engine has requests, but makes no progress.")
        for output in outputs:
            answer, (completion,) = self._unfinished[output.request_id], output.outputs
            answer.tokens = list(completion.token_ids)
            if output.finished:
                if completion.finish_reason != "length":
                    raise RuntimeError(f"A request ended with {completion.finish_reason!r}.")
                del self._unfinished[output.request_id]
                answer.is_finished, answer.num_cached_tokens = True, output.num_cached_tokens
                for top in completion.logprobs:
                    # The sampled token comes first, so it survives the cut.
                    answer.candidates.append(list(top)[:NUM_CANDIDATES])
                    answer.logprobs.append([top[it].logprob for it in answer.candidates[-1]])

    def finish(self) -> None:
        while self._unfinished:
            self.step()

    def generate(self, prompts: Sequence[Sequence[int]], num_tokens: int) -> list[Answer]:
        answers = [self.add(prompt, num_tokens) for prompt in prompts]
        self.finish()
        return answers

    def settle(self) -> None:
        """Steps until no batch and no copy is under way, as a server's loop does."""
        while self.scheduler.has_requests() or self._core.batch_queue:
            self.step()

    def idle(self, seconds: float) -> None:
        """Waits with no request, and then polls as a server's loop would have."""
        self.settle()
        time.sleep(seconds)
        self._core.kvtide_auto_sleep.poll()

    def drain_answers(self) -> list[Answer]:
        """Returns every answer since the last call, so that no row can skip comparing one."""
        self.finish()
        answers, self._answers = self._answers, []
        return answers

    def score(self, answers: Sequence[Answer]) -> list[list[list[float]]]:
        """The logprobs of the answers' candidates, each from a prefill that reads no cache."""
        names = [next(self._names) for _ in answers]
        scores: dict[str, Any] = {}
        for name, answer in zip(names, answers, strict=True):
            params = SamplingParams(
                temperature=0,
                max_tokens=1,
                prompt_logprob_token_ids=np.array(answer.candidates),
                prompt_logprob_start=len(answer.prompt) - 1,
                skip_reading_prefix_cache=True,
            )
            self._engine.add_request(name, tokens_input(answer.prompt + answer.tokens), params)
        while self._engine.has_unfinished_requests():
            outputs: list[Any] = self._engine.step()
            scores |= {it.request_id: it.prompt_token_id_logprobs for it in outputs if it.finished}
        if any(scores.get(name) is None for name in names):
            raise RuntimeError("vLLM gave no prompt logprobs for this model and these flags.")
        return [scores[name].tolist() for name in names]

    # Evidence

    def ask_workers(self, probe: Callable[[Any], Any]) -> list[Any]:
        return self._engine.collective_rpc(probe)

    def counter(self, name: str) -> int:
        metrics: list[Any] = self._engine.get_metrics()
        return sum(it.value for it in metrics if it.name == f"vllm:{name}")

    def blocks_in_use(self) -> set[int]:
        """The running requests' blocks, without the null block."""
        tables = self.block_tables().values()
        return {block for groups in tables for blocks in groups for block in blocks if block}

    def block_tables(self) -> dict[str, Sequence[list[int]]]:
        """Each running request's block ids, by KV cache group."""
        manager = self.scheduler.kv_cache_manager
        names = (request.request_id for request in self.scheduler.running)
        return {name: manager.get_block_ids(name) for name in names}

    def batch_order(self, step: SchedulerOutput) -> list[str]:
        """The step's requests, in the order in which a worker lays out their tokens."""
        # Not at the top: workers may be forked from this process, and must load this themselves.
        from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

        drafts = step.scheduled_spec_decode_tokens
        return sort_batch_req_ids(step.num_scheduled_tokens, drafts, 1 + self.num_drafts)

    @contextmanager
    def watching(self, observe: Callable[[SchedulerOutput], None]) -> Iterator[None]:
        """Calls `observe` with each step, once it is scheduled and before it runs."""
        schedule = self.scheduler.schedule

        def observed(*args: Any, **kwargs: Any) -> Any:
            observe(step := schedule(*args, **kwargs))
            return step

        self.scheduler.schedule = observed
        try:
            yield
        finally:
            self.scheduler.schedule = schedule

    @contextmanager
    def chunks_of(self, num_tokens: int) -> Iterator[None]:
        """Keeps steps to this many tokens, so that a short prompt is split as a long one is."""
        budget = self.scheduler.max_num_scheduled_tokens
        self.scheduler.max_num_scheduled_tokens = min(budget, num_tokens)
        try:
            yield
        finally:
            self.scheduler.max_num_scheduled_tokens = budget

    @contextmanager
    def holding_blocks(self) -> Iterator[Callable[[], None]]:
        """Yields a function that fills a pool of any size, with requests that never run."""
        holders: list[Request] = []
        try:
            yield lambda: holders.extend(self._take_free_blocks())
        finally:
            for holder in holders:
                self.scheduler.kv_cache_manager.free(holder)

    def _take_free_blocks(self) -> Iterator[Request]:
        manager = self.scheduler.kv_cache_manager
        groups = tuple(range(len(manager.layout.groups)))
        length = min(self.max_model_len - 1, self.scheduler.max_num_scheduled_tokens)
        while length:
            name, params = f"holder-{next(self._names)}", SamplingParams(max_tokens=1)
            holder = Request(name, [0] * length, params, None)
            blocks = manager.allocate_slots(
                holder,
                length,
                delay_cache_blocks=True,
                has_scheduled_reqs=False,
                skip_zeroing_group_ids=groups,
            )
            if blocks is None:
                length //= 2
            else:
                # A checkpoint's block would be free again after the next step.
                manager.withdraw_unwritten(holder)
                yield holder
