"""Seeded random traffic on seeded random engines."""

import random
from collections import Counter

from vllm.v1.request import RequestStatus

from support.bare_scheduler import attention_group, state_group
from support.oracle import models
from support.oracle.connector import CheckedConnector, transfer_config
from support.oracle.engine import CheckedEngine, checked_config, image
from support.oracle.memory import continuation
from support.vllm_releases import IS_0_35, STATE_INTERVAL

MAX_LENGTH = 96
HINTS = {
    1: {"kvtide_ttl_s": 3600},
    3: {"kvtide_ttl_s": 3600, "kvtide_prefix_tokens": 17, "kvtide_release": 1},
    5: {"kvtide_release": 1},
}

# Each gives the groups, and any engine arguments, for a number of drafts and a source of chance.
MODELS = {
    "dense": lambda drafts, rng: ([attention_group(4)], {}),
    "dense, uncached": lambda drafts, rng: ([attention_group(4)], {"enable_prefix_caching": False}),
    "hybrid": lambda drafts, rng: (
        models.hybrid(rng.choice([4, 8]), drafts, rng.choice([None, 2, 4]), rng.choice([1, 2])),
        {},
    ),
    "hybrid, hits inside blocks": lambda drafts, rng: (
        models.hybrid(8, drafts, rng.choice([None, 2, 4])),
        {"prefix_match_unit": 2, "enable_mamba_shared_prefix_checkpoint": rng.random() < 0.5},
    ),
    "hybrid, replayed drafts": lambda drafts, rng: (
        models.hybrid(8, 0, rng.choice([None, 2, 4]), rng.choice([1, 2])),
        rng.choice([{}, {"prefix_match_unit": 2}]),
    ),
    "hybrid, unequal blocks": lambda drafts, rng: (
        [attention_group(rng.choice([4, 16])), state_group(8, drafts, rng.choice([None, 4]))],
        {},
    ),
    "hybrid, uncached": lambda drafts, rng: (
        [attention_group(4), state_group(MAX_LENGTH, drafts, is_cached=False)],
        {"enable_prefix_caching": False},
    ),
    "states alone": lambda drafts, rng: ([state_group(4, drafts, rng.choice([None, 2]))], {}),
    "states and a window": lambda drafts, rng: (
        [*models.hybrid(4, drafts), models.window_group(4, 9), models.circular_group(4)],
        {},
    ),
    "window": lambda drafts, rng: (
        [attention_group(rng.choice([4, 8])), models.window_group(4, rng.randint(2, 14))],
        {},
    ),
    "window alone": lambda drafts, rng: (
        [models.window_group(4, rng.randint(2, 14), extra_retained_tokens=rng.choice([0, 2]))],
        {},
    ),
    "replayed window": lambda drafts, rng: (
        [attention_group(4), models.window_group(4, 8, bounded_replay=True)],
        {},
    ),
    "draft window": lambda drafts, rng: (
        [attention_group(4), models.draft_window_group(4, rng.randint(4, 14), drafts, 3)],
        {},
    ),
    "chunked": lambda drafts, rng: ([models.sink_group(4), models.chunked_group(4, 12)], {}),
    "prompt and window": lambda drafts, rng: ([models.prompt_and_window_group(4, 6)], {}),
}
if not IS_0_35:
    MODELS["convolution window"] = lambda drafts, rng: (
        [attention_group(4), models.window_group(4, rng.randint(2, 14), same_step_hits=False)],
        {},
    )
    MODELS["hybrid, aligned chunks"] = lambda drafts, rng: (
        [attention_group(8), state_group(8, drafts, 4, prefill_chunk_alignment=4)],
        rng.choice([{}, {"prefix_match_unit": 4}]),
    )


def random_engine(model, seed, backend="kvtide", pool_factors=(1,), **fixed):
    rng = random.Random(f"{model} {seed}")
    drafts = fixed.get("drafts", rng.choice([1, 3] if "drafts" in model else [0, 0, 1, 3]))
    groups, settings = MODELS[model](drafts, rng)
    is_sparse = any(word in model for word in ("hybrid", "states", "window"))
    has_states = "hybrid" in model or "states" in model
    intervals = [0, 0, None, STATE_INTERVAL if has_states else 16]
    settings |= {
        "drafts": drafts,
        "reads_ahead": rng.choice([0, 1, drafts]) if drafts else 0,
        "block_size": min(group.block_size for group in groups),
        "max_model_len": MAX_LENGTH,
        "max_num_seqs": 6,
        "max_num_batched_tokens": rng.choice([7, 13, 24, 64]),
        "long_prefill_token_threshold": rng.choice([0, 0, 5, 9]),
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
        "async_scheduling": rng.random() < 0.5,
        "scheduler_reserve_full_isl": rng.random() < 0.8,
        "prefix_cache_retention_interval": rng.choice(intervals) if is_sparse else 0,
    }
    if model == "prompt and window":
        settings["prefix_cache_retention_interval"] = 0
    if "aligned chunks" in model:
        # Smaller steps are refused.
        settings["long_prefill_token_threshold"] = rng.choice([0, 6, 9])
        settings["max_num_batched_tokens"] = max(settings["max_num_batched_tokens"], 13)
    if rng.random() < 0.15:
        settings |= {"pipeline_parallel_size": 2, "pp_microbatch_min_tokens": 8}
    # A load leaves out what these compute for themselves.
    if rng.random() < 0.3 and model not in ("replayed window", "draft window"):
        settings["kv_transfer_config"] = transfer_config(
            "fail" if "alone" in model else "recompute"
        )
    settings |= fixed
    smallest = smallest_pool(checked_config(backend, **settings), groups)
    num_blocks = smallest + rng.choice([0, 2, smallest // 2, 2 * smallest])
    num_blocks *= pool_factors[seed % len(pool_factors)]
    engine = CheckedEngine(backend, num_blocks, groups, seed, **settings)
    if rng.random() < 0.2 and model != "replayed window":
        engine.add_encoder(cache_size=24)
    return engine


def smallest_pool(config, groups):
    """The fewest blocks that vLLM starts with."""
    return 1 + sum(
        group.manager_cls.max_allocated_blocks_per_request(
            group.manager_config, group.block_size, group.dcp_sharded, config
        )
        for group in groups
    )


class Traffic:
    reach = 4
    """A prompt continues one of this many before it."""
    most_idle_steps = 30

    def __init__(self, engine):
        self.engine, self.rng, self.scheduler = engine, engine.rng, engine.scheduler
        self.seen = Counter()
        self._requests, self._aborted = {}, set()
        self._num_idle_steps = 0

    def run(self, num_steps):
        for _ in range(num_steps):
            self._disturb()
            self._step()
        self._finish()
        self.engine.step()
        self.engine.drain()
        assert self.engine.manager.usage == 0
        for name, request in self._requests.items():
            answer, expected = self.engine.answers.get(name, []), self._expected_answer(name)
            assert answer == (expected[: len(answer)] if name in self._aborted else expected), name
            self.seen["preemptions"] += request.num_preemptions
            self.seen["hits"] += any(self.engine.admitted_at.get(name, []))
        self.seen["merges"] += getattr(self.engine.manager, "num_merged_blocks", 0)
        return self.seen

    def _finish(self):
        self.engine.drain()

    def _expected_answer(self, name):
        request = self._requests[name]
        return continuation(request.prompt_token_ids, request.max_tokens)

    def _step(self):
        step = self.engine.step()
        self.seen["copies"] += len(step.kv_cache_block_copies or ())
        self.seen["checkpoints"] += bool(getattr(step, "mamba_prefill_checkpoints", None))
        if hasattr(self.engine.manager, "check_integrity"):
            self.engine.manager.check_integrity()
        is_idle = self.scheduler.get_num_unfinished_requests() and not step.num_scheduled_tokens
        self._num_idle_steps = self._num_idle_steps + 1 if is_idle else 0
        assert self._num_idle_steps < self.most_idle_steps, "the scheduler idles with work waiting"
        return step

    def _disturb(self):
        rng, scheduler = self.rng, self.scheduler
        if len(scheduler.requests) < 6 and rng.random() < 0.3:
            self._add()
            # Repeated sampling.
            while rng.random() < 0.15:
                latest = self._requests[str(len(self._requests) - 1)]
                self._submit(latest.prompt_token_ids, latest.max_tokens)
        if scheduler.requests and rng.random() < 0.02:
            self._aborted.add(name := rng.choice(list(scheduler.requests)))
            scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        # vLLM cannot reset under a load, while it defers frees for one, or between two turns.
        if rng.random() < 0.005 and not (scheduler.connector or scheduler.kv_holding_waiting):
            scheduler.reset_prefix_cache(reset_running_requests=True)
        # vLLM's connectors count on a pinned block to keep its hash.
        if rng.random() < 0.02 and not self.engine.transfers:
            self._evict_by_id()

    def _evict_by_id(self):
        num_blocks = self.scheduler.kv_cache_config.num_blocks
        self.engine.manager.evict_blocks({self.rng.randrange(num_blocks)})

    def _add(self):
        rng, name = self.rng, str(len(self._requests))
        earlier = self._requests.get(str(int(name) - rng.randint(1, self.reach)))
        tokens = list(earlier.all_token_ids) if earlier else []
        # A repeat, the next turn, a sibling or a stranger.
        num_shared, num_added = rng.choice(
            [
                (earlier.num_prompt_tokens if earlier else 0, 0),
                (len(tokens), rng.randint(1, 12)),
                (rng.randint(0, len(tokens)), rng.randint(1, 20)),
                (0, rng.choice([1, 2, rng.randint(1, MAX_LENGTH)])),
            ]
        )
        prompt = (tokens[:num_shared] + rng.choices(range(3), k=num_added))[: MAX_LENGTH - 1] or [0]
        max_tokens = min(rng.randint(1, 20), MAX_LENGTH - len(prompt))
        if isinstance(self.scheduler.connector, CheckedConnector) and rng.random() < 0.5:
            reusable = max(len(prompt) - max(self.scheduler.num_hash_lookahead_tokens, 1), 0)
            end = rng.randint(0, reusable) // self.scheduler.block_size * self.scheduler.block_size
            self.scheduler.connector.offers[name] = (end, rng.random() < 0.6)
            if self.scheduler.recompute_kv_load_failures and rng.random() < 0.2:
                self.engine.failing_loads.add(name)
            self.seen["loads offered"] += end > 0
        self._submit(prompt, max_tokens)

    def _submit(self, prompt, max_tokens):
        name, priority = str(len(self._requests)), self.rng.randrange(4)
        fields = {"priority": priority, "xargs": HINTS.get(len(self._requests) % 7)}
        if self.scheduler.max_num_encoder_input_tokens and self.rng.random() < 0.5:
            offset = self.rng.randrange(len(prompt))
            fields["mm_features"] = [image(name, offset, min(len(prompt) - offset, 20))]
        self._requests[name] = self._start(name, prompt, max_tokens, **fields)

    def _start(self, name, prompt, max_tokens, **fields):
        return self.engine.add(name, prompt, max_tokens, **fields)


class Session:
    """A client of a streamed session. It knows what each turn must answer."""

    def __init__(self, engine, name):
        self._engine, self._name = engine, name
        self.history, self.expected_answer = [], []

    def send(self, prompt, max_tokens, stops_early=False, **fields):
        """Sends a turn. vLLM cannot foresee a stop token, so it runs steps and drafts past one."""
        answer = continuation(self.history + prompt, max_tokens)
        if stops_early:
            fields["stop_token_ids"] = [stop := answer[len(answer) // 2]]
            answer = answer[: answer.index(stop) + 1]
        # The next turn's input replaces this turn's last token.
        self.history += prompt + answer[:-1]
        self.expected_answer += answer
        return self._engine.add(self._name, prompt, max_tokens, resumable=True, **fields)

    def close(self):
        self._engine.add(self._name, [0], 1)


class StreamedTraffic(Traffic):
    """Half the requests are streamed sessions. A turn can arrive before the last has ended."""

    def __init__(self, engine):
        super().__init__(engine)
        self._sessions, self._open = {}, []

    def _start(self, name, prompt, max_tokens, **fields):
        if self.rng.random() < 0.5:
            return super()._start(name, prompt, max_tokens, **fields)
        self._sessions[name] = session = Session(self.engine, name)
        self._open.append(name)
        return session.send(list(prompt), max_tokens, self.rng.random() < 0.5, **fields)

    def _disturb(self):
        super()._disturb()
        self._open = [name for name in self._open if name not in self._aborted]
        for name in list(self._open):
            is_paused = self._requests[name].status == RequestStatus.WAITING_FOR_STREAMING_REQ
            if self.rng.random() < (0.4 if is_paused else 0.02):
                self._continue(name)

    def _continue(self, name):
        rng, session = self.rng, self._sessions[name]
        prompt = rng.choices(range(3), k=rng.choice([1, 2, rng.randint(1, 20)]))
        max_tokens = min(rng.randint(1, 12), MAX_LENGTH - len(session.history) - len(prompt))
        if max_tokens < 1 or rng.random() < 0.15:
            self._open.remove(name)
            session.close()
        else:
            session.send(prompt, max_tokens, stops_early=rng.random() < 0.5)
            self.seen["later turns"] += 1

    def _finish(self):
        for name in self._open:
            self._sessions[name].close()
        super()._finish()

    def _expected_answer(self, name):
        session = self._sessions.get(name)
        return session.expected_answer if session else super()._expected_answer(name)
