"""The engine's loop around the scheduler and the checked worker."""

import random
from collections import deque
from dataclasses import dataclass, field

from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput

from support.bare_scheduler import build_scheduler, engine_config, new_request, stock_hasher
from support.oracle.worker import CheckedWorker


class StallError(AssertionError):
    pass


def checked_config(backend, drafts=0, reads_ahead=0, **engine_args):
    """With `reads_ahead`, the drafter has layers of its own, as EAGLE (1) and MTP (more) do."""
    if drafts:
        ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 2}
        engine_args["speculative_config"] = ngram
    config = engine_config(backend, **engine_args)
    if reads_ahead:
        traits = {"num_lookahead_tokens": drafts, "num_prefill_lookahead_tokens": reads_ahead}
        config.__class__ = type("ConfigWithDrafter", (type(config),), traits)
        config.num_hash_lookahead_tokens = reads_ahead
    return config


def image(identifier, offset, length):
    position = PlaceholderRange(offset=offset, length=length)
    return MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", identifier, position)


@dataclass
class _InFlight:
    step: SchedulerOutput
    result: ModelRunnerOutput
    touched: dict[str, set[int]]
    remapped: set[int] = field(default_factory=set)
    """Duplicates that later steps no longer use."""
    moved: set[int] = field(default_factory=set)
    """Blocks that later steps have copied elsewhere."""


class CheckedEngine:
    def __init__(self, backend, num_blocks, groups=None, seed=0, **settings):
        self.config = config = checked_config(backend, **settings)
        self.scheduler = scheduler = build_scheduler(config, num_blocks, groups)
        self.manager = scheduler.kv_cache_manager
        self.rng = random.Random(seed)
        self.worker = CheckedWorker(scheduler, self.rng)
        self.answers = {}
        self.admitted_at = {}
        """For each request, where each of its admissions started."""
        self.failing_loads = set()
        self.transfers = None
        """Stands for the workers' side of one of vLLM's own connectors."""
        self.outputs = {}
        """Each request's latest."""
        self._hasher = stock_hasher(
            scheduler.hash_block_size, lookahead=config.num_hash_lookahead_tokens
        )
        self._in_flight = deque()
        self.now = 0.0
        """The time that admission sees, so that a run repeats exactly."""
        if admission := getattr(scheduler, "admission", None):
            admission.clock = lambda: self.now
        if host := getattr(self.manager, "host", None):
            host.clock = lambda: self.now

    def add_encoder(self, cache_size):
        """The scheduler then cuts chunks short at images, wherever they are."""
        self.scheduler.max_num_encoder_input_tokens = cache_size
        self.scheduler.encoder_cache_manager = EncoderCacheManager(cache_size)
        for layer in self.worker.layers:
            layer.checks_chunks = False

    def add(self, name, prompt, max_tokens, stop_token_ids=(), **fields):
        request = new_request(name, list(prompt), max_tokens, self._hasher, **fields)
        if stop_token_ids:
            params = request.sampling_params
            request.sampling_params = SamplingParams(
                max_tokens=max_tokens, stop_token_ids=stop_token_ids, extra_args=params.extra_args
            )
        self.scheduler.add_request(request)
        return request

    def serve(self, prompt, max_tokens=1, **fields):
        """Runs one request to its end, and returns the length of its hit."""
        self.add(name := f"served {len(self.admitted_at)}", prompt, max_tokens, **fields)
        self.drain()
        return self.admitted_at[name][0]

    def step(self):
        step = self.dispatch()
        self.settle_one_if_full()
        return step

    def settle_one_if_full(self):
        if len(self._in_flight) >= self.config.max_concurrent_batches:
            self.settle()

    def dispatch(self):
        step = self.scheduler.schedule()
        self.now += 0.001 + 0.0001 * (step.total_num_scheduled_tokens or 10_000)
        for new in step.scheduled_new_reqs:
            self.admitted_at.setdefault(new.req_id, []).append(new.num_computed_tokens)
        held = {name: self.held_by(name) for name in self.scheduler.requests}
        self._check_steps_in_flight(step, held)
        arrived = self._load(is_async=True)
        if self.transfers:
            self.transfers.start(step.kv_connector_metadata)
        self.worker.apply_ops(step)
        self._load(is_async=False)
        unheld = self.worker.memory.blocks.keys() - set().union(*held.values())
        # A connector may go on reading a released block, until it is handed out again.
        released = [it for it in unheld if not (self.transfers or self.is_cached(it))]
        result, touched = self.worker.run(step, released)
        if self.transfers:
            result.kv_connector_output = self.transfers.finish_some()
        if arrived:
            failed = arrived & self.failing_loads
            self.failing_loads -= failed
            transfers = KVConnectorOutput(finished_recving=arrived, failed_recving=failed)
            result.kv_connector_output = transfers
        self._in_flight.append(_InFlight(step, result, touched))
        return step

    def settle(self):
        oldest = self._in_flight.popleft()
        for batch in self.scheduler.update_from_output(oldest.step, oldest.result).values():
            for output in batch.outputs:
                self.outputs[output.request_id] = output
                self.answers.setdefault(output.request_id, []).extend(output.new_token_ids)
        most = self.scheduler.num_spec_tokens
        if most and not self.config.scheduler_config.async_scheduling:
            idle = (it for it in self.scheduler.running if not it.num_in_flight_tokens)
            names = [it.request_id for it in idle if it.request_id in oldest.result.req_ids]
            drafts = [[0] * self.rng.choice([most, self.rng.randint(0, most)]) for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    def drain(self):
        """Run until there is no work."""
        for _ in range(3000):
            is_transferring = self.transfers and (
                self.transfers.under_way or self.scheduler.connector.has_pending_push_work()
            )
            if not (self.scheduler.get_num_unfinished_requests() or is_transferring):
                break
            self.step()
        else:
            raise StallError("the scheduler has stalled")
        while self._in_flight:
            self.settle()

    def full_drafts(self):
        names = [request.request_id for request in self.scheduler.running]
        return DraftTokenIds(names, [[0] * self.scheduler.num_spec_tokens for _ in names])

    @property
    def num_held_blocks(self):
        num_free = self.manager.block_pool.get_num_free_blocks()
        return self.scheduler.kv_cache_config.num_blocks - 1 - num_free

    def held_by(self, name):
        return set().union(*self.manager.get_block_ids(name)) - {0}

    def is_cached(self, block):
        if isinstance(self.manager, KVCacheManager):
            return self.manager.block_pool.blocks[block].block_hash is not None
        return self.manager.core.is_published(block)

    def _check_steps_in_flight(self, step, held):
        """Steps run in order, so an ended request's blocks may go. A running one's may not."""
        ended = step.finished_req_ids | step.preempted_req_ids
        in_rows, remapped, still_read = (
            set().union(*held.values()),
            self.worker.duplicates(step),
            set(),
        )
        for earlier in self._in_flight:
            earlier.remapped |= remapped
            earlier.moved |= {source for source, _ in step.kv_cache_block_copies or ()}
            for name in earlier.touched.keys() & held.keys():
                if name in ended:
                    earlier.touched[f"ended {name}"] = earlier.touched.pop(name)
                    continue
                gone = earlier.touched[name] - held[name]
                assert not gone & earlier.moved & in_rows, "a block was reused before it had moved"
                gone -= earlier.moved
                lost = gone - earlier.remapped
                assert not lost, f"{name} let go of {lost} under a step in flight"
                still_read |= gone
        is_kept = not still_read & in_rows and self.num_held_blocks >= len(in_rows | still_read)
        assert is_kept, f"the cache released a duplicate of {still_read} under a step in flight"

    def _load(self, is_async):
        """An asynchronous load is ordered with nothing, so it comes before the step's zeroing."""
        names = set()
        for load in list(getattr(self.scheduler.connector, "loads", ())):
            request, rows, start, end, load_is_async = load
            if load_is_async != is_async:
                continue
            self.scheduler.connector.loads.remove(load)
            names.add(request.request_id)
            if is_async and request.request_id in self.failing_loads:
                continue
            written = self.worker.load(request, rows, start, end)
            in_use = [blocks for it in self._in_flight for blocks in it.touched.values()]
            assert not (is_async and written & set().union(*in_use)), "a load raced with a step"
        return names
