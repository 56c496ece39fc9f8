"""An elastic engine as it idles, sleeps and gives memory back, from its hooks in vLLM downwards.

The scheduler, the worker's calls and the ledger are real. The executor and the pages are stand-ins.
"""

import queue
import time
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu.block_table import BlockTables

from kvtide._elastic.client import DeviceClient, SharingOptions
from kvtide.vllm._install import hook_engine_and_workers
from support.oracle.elastic import DEVICES, PLENTY, Neighbour
from support.oracle.engine import CheckedEngine
from support.oracle.router import EVENTS, Router, cached_prefixes

pytestmark = pytest.mark.usefixtures("ledger")
BLOCK_BYTES, PAGE_BYTES, NUM_BLOCKS = 2**20, 4 * 2**20, 64
BUDGET = NUM_BLOCKS * BLOCK_BYTES


class Pages(set):
    """A worker's KV buffer, as the extents that it has mapped."""

    granularity = PAGE_BYTES

    def __init__(self, table):
        self._table = table
        self.ids_at_each_unmap = []

    def end_warm_up(self):
        self._note_unmap()

    def map_extents(self, extents):
        self.update(extents)
        return True

    def unmap_extents(self, extents):
        self._note_unmap()
        self.difference_update(extents)

    def _note_unmap(self):
        self.ids_at_each_unmap.append(set(self._table.flatten().tolist()) - {0})


class SlowAnswer(Future):
    """The answer to a call that the workers get to only once the engine waits for it."""

    def __init__(self, call):
        super().__init__()
        self._call = call

    def result(self):
        if not self.done():
            self.set_result(self._call())
        return super().result()


class Executor:
    """An executor with one worker."""

    def __init__(self, worker):
        self._worker, self._answers, self.sleeping_tags = worker, [], set()
        self.before_call = self.on_sleep = lambda: None

    @property
    def num_unanswered(self):
        return sum(not answer.done() for answer in self._answers)

    def collective_rpc(self, method, timeout=None, args=(), non_block=False):
        self.before_call()
        self._answers.append(answer := SlowAnswer(lambda: [method(self._worker, *args)]))
        return answer if non_block else answer.result()

    def sleep(self, level=1):
        self.on_sleep()

    def discard(self, tags):
        self.on_sleep()

    def wake_up(self, tags=None):
        pass

    def add_lora(self, lora_request):
        raise AssertionError("these engines have no adapters")

    remove_lora = add_lora


class InputQueue:
    """An engine's input, where a message arrives once `is_due` says so."""

    def __init__(self):
        self.is_due, self._num_waits = None, 0

    def get(self, block=True, timeout=None):
        if self.is_due():
            return "a message"
        self._num_waits += 1
        assert self._num_waits < 1000, "the idle engine never got there"
        time.sleep(min(timeout, 0.01))
        raise queue.Empty

    def put_nowait(self, message):
        pass


class ElasticEngine(CheckedEngine):
    def __init__(self):
        options = {"memory": "elastic", "dedup": False}
        config = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
        sizes = {"max_model_len": 48, "max_num_batched_tokens": 16, "max_num_seqs": 8}
        super().__init__("kvtide", NUM_BLOCKS, additional_config=config, **sizes, **EVENTS)
        self.router = Router.behind(self)
        # vLLM's warm-up has left these ids.
        self.table = torch.arange(NUM_BLOCKS).reshape(8, -1)
        self.pages = Pages(self.table)
        self.client = DeviceClient("engine", SharingOptions(budget=BUDGET), DEVICES[0], PLENTY)
        self.executor = Executor(self._new_worker())
        self.core = core = EngineCore.__new__(EngineCore)
        vars(core).update(
            vllm_config=self.config,
            model_executor=self.executor,
            input_queue=InputQueue(),
            output_queue=queue.Queue(),
            batch_queue=None,
            is_running=lambda: True,
        )
        hook_engine_and_workers()
        core.scheduler = self.scheduler

    def _new_worker(self):
        tables = BlockTables.__new__(BlockTables)
        tables.input_block_tables = [self.table]
        cache = SimpleNamespace(
            buffer=self.pages,
            commit=lambda num_blocks: None,
            segment_offsets=[0],
            segment_strides=[BLOCK_BYTES],
            num_committed_blocks=NUM_BLOCKS,
            min_committed_blocks=1,
        )
        device = SimpleNamespace(measure_and_cap=lambda worker: (0, PLENTY))
        return SimpleNamespace(
            model_runner=SimpleNamespace(extensible_kv_cache=cache, block_tables=tables),
            kvtide_elastic=SimpleNamespace(device=device, client=self.client, rpc_queue=None),
        )

    def dispatch(self):
        """Leaves ids in the table as vLLM does, which never clears the end of a row."""
        step = super().dispatch()
        for row, name in zip(self.table, step.num_scheduled_tokens, strict=False):
            (blocks,) = self.manager.get_block_ids(name)
            row[: len(blocks)] = torch.tensor(blocks)
        return step

    def fill_the_cache(self):
        for index in range(16):
            self.serve([index] * 33)
        # This step tells the worker that the last request has ended.
        self.step()

    def idle_until(self, is_done):
        self.core.input_queue.is_due = is_done
        while self.core.input_queue.get(block=True) != "a message":
            # The engine has blocks to move.
            self.step()


@pytest.fixture
def engine():
    engine = ElasticEngine()
    yield engine
    engine.client.leave()


def give_memory_back(engine):
    """A neighbour asks an idle engine for most of the device."""
    engine.idle_until(partial(Neighbour(BUDGET).want, BUDGET * 3 // 4))


def test_no_block_id_is_left_in_the_workers_tables_when_pages_are_unmapped(engine):
    """A kernel that loads whole tiles would follow such an id into unmapped memory."""
    assert engine.pages.ids_at_each_unmap == [set()], "warm-up's pages go as the engine starts"
    engine.fill_the_cache()
    assert engine.table.any()
    give_memory_back(engine)
    assert len(engine.pages.ids_at_each_unmap) > 1
    assert not any(engine.pages.ids_at_each_unmap)


def test_routers_hear_of_the_prefixes_that_an_idle_engine_gives_up(engine):
    engine.fill_the_cache()
    before = set(engine.router.index)
    give_memory_back(engine)
    assert engine.router.index == cached_prefixes(engine.manager) < before


@pytest.mark.parametrize(("method", "argument"), [("sleep", 1), ("discard", ("kv_cache",))])
def test_every_map_and_unmap_is_answered_before_the_workers_sleep(engine, method, argument):
    engine.fill_the_cache()
    # Serving goes on until it leaves a call to the workers unanswered.
    for index in range(100, 200):
        if engine.executor.num_unanswered:
            break
        engine.serve([index] * 17)
    assert engine.executor.num_unanswered
    assert engine.scheduler.reset_prefix_cache()
    seen = []
    engine.executor.on_sleep = lambda: seen.append(
        (engine.executor.num_unanswered, {*engine.pages})
    )
    getattr(engine.executor, method)(argument)
    assert seen == [(0, set())]
    engine.executor.wake_up()
    engine.fill_the_cache()
    engine.manager.check_integrity()


def test_an_engine_sleeps_only_once_a_neighbour_has_started(engine):
    """Both measure the device, and each would count what the other frees or takes."""

    def finish_starting_soon():
        calls.append("call")
        if len(calls) == 3:
            neighbour.unlock_device()

    neighbour, calls, seen = Neighbour(BUDGET).account, [], []
    neighbour.lock_device(reclaim=False)
    engine.executor.before_call = finish_starting_soon
    engine.executor.on_sleep = lambda: seen.append((len(calls) >= 3, neighbour.is_frozen()))
    engine.executor.sleep()
    assert seen == [(True, True)]
    assert not neighbour.is_frozen()
