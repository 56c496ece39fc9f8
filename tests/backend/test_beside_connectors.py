"""Dedup and moves beside vLLM's own connectors. The oracle checks all that they store and load."""

import random
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig
from vllm.v1.core.sched.output import SchedulerOutput

from kvtide.vllm._cache import remaps
from kvtide.vllm._cache.fence import Fence
from support.bare_scheduler import BLOCK_BYTES, attention_group
from support.oracle import transfers
from support.oracle.elastic import CrowdedTraffic, Device
from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation
from support.oracle.models import hybrid, window_group
from support.oracle.traffic import random_engine


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


SIZE = {"cpu_bytes_to_use": 200 * BLOCK_BYTES}
OFFLOADING = connector("OffloadingConnector", **SIZE)
SIMPLE = connector("SimpleCPUOffloadConnector", **SIZE)
OFFLOADERS = {
    "offloading": (OFFLOADING, transfers.Offloading),
    # It stores a block only once its chunk is full, and its answers too.
    "in chunks": (
        connector("OffloadingConnector", blocks_per_chunk=2, offload_prompt_only=False, **SIZE),
        transfers.Offloading,
    ),
    "simple": (SIMPLE, transfers.SimpleOffloading),
    "multi": (
        connector("MultiConnector", connectors=[SIMPLE, OFFLOADING]),
        partial(transfers.Multi, kinds=[transfers.SimpleOffloading, transfers.Offloading]),
    ),
}


class MovingTraffic(CrowdedTraffic):
    most_idle_steps = 200

    def _step(self):
        in_use = set().union(*map(self.engine.held_by, self.scheduler.requests))
        step = super()._step()
        if remaps.waits_for_copies(step):
            sources = {source for source, _ in step.kv_cache_block_copies}
            self.seen["moves"] += len(sources)
            self.seen["moves in use"] += len(sources & in_use)


def run_elastic(name, model, seed, **fixed):
    fields, worker = OFFLOADERS[name]
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"memory": "elastic"}}
    fixed |= {"kv_transfer_config": KVTransferConfig(**fields), "additional_config": chosen}
    engine = random_engine(model, seed, pool_factors=(2, 3), **fixed)
    sides = getattr(worker(engine), "children", [engine.transfers])
    for side in sides:
        side.chance_of_ending = 0.1
    return sum((side.seen for side in sides), MovingTraffic(engine).run(500))


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("model", ["dense", "window", "hybrid", "hybrid, hits inside blocks"])
@pytest.mark.parametrize("name", OFFLOADERS)
def test_random_traffic_with_merges_and_moves_beside_offloading(name, model, pytestconfig):
    seen, num_seeds = Counter(), pytestconfig.getoption("--oracle-seeds") // 8
    wanted = ("unmaps", "merges", "moves", "moves in use", "blocks stored", "blocks loaded")
    # Loads are rare in this traffic, so a few more seeds run if the first had none.
    for seed in range(num_seeds + 6):
        if seed < num_seeds or not all(seen[key] for key in wanted):
            print("seed", seed)
            seen += run_elastic(name, model, seed)
    assert min(seen[key] for key in wanted) > 0, seen


SIZES = {"block_size": 4, "max_model_len": 96, "max_num_batched_tokens": 96, "max_num_seqs": 4}


def twins(**settings):
    """Two requests that have each published the prompt's last block."""
    engine = CheckedEngine("kvtide", 80, **SIZES, **settings)
    for name in "ab":
        engine.add(name, range(8), 40)
    return engine


def steps(engine, count):
    for _ in range(count):
        engine.step()


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_duplicate_is_merged_only_once_its_transfer_has_ended(is_pinned):
    engine = twins()
    engine.step()
    core = engine.manager.core
    canonical, duplicate = (core.blocks(name)[0][1] for name in "ab")
    (core.pin if is_pinned else core.set_being_copied)([duplicate])
    steps(engine, 10)
    assert core.blocks("b")[0][1] == duplicate != canonical
    core.unpin([duplicate]) if is_pinned else core.set_being_copied([])
    steps(engine, 2)
    assert core.blocks("b")[0][1] == canonical


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("is_copied", [True, False])
def test_a_block_in_use_moves_only_once_its_transfer_has_ended(is_copied):
    engine = CheckedEngine("kvtide", 120, **SIZES)
    device = Device(engine, extent_size=4, budget=120)
    for token, name in enumerate("abcd"):
        engine.add(name, [token], 90 if name == "a" else 60)
    steps(engine, 62)
    (row,) = engine.manager.get_block_ids("a")
    engine.manager.core.set_being_copied(row if is_copied else [])
    device.keep_at_most(28)
    steps(engine, 18)
    assert (engine.held_by("a") >= set(row)) == is_copied
    engine.manager.core.set_being_copied([])
    steps(engine, 6)
    assert engine.held_by("a")
    assert not engine.held_by("a") >= set(row)


def test_offloading_learns_of_merges_and_its_sources_are_fenced():
    fields, worker = OFFLOADERS["in chunks"]
    engine = twins(kv_transfer_config=KVTransferConfig(**fields))
    (side := worker(engine)).chance_of_ending = 0
    steps(engine, 14)
    scheduler = engine.scheduler.connector.connector_scheduler
    assert engine.manager.num_merged_blocks > 0
    assert (
        scheduler._req_status["b"].group_states[0].block_ids == engine.manager.core.blocks("b")[0]
    )
    assert side.under_way
    told = []
    core = SimpleNamespace(set_being_copied=told.extend)
    Fence.around(engine.scheduler.connector, core)
    assert set(engine.manager.core.blocks("a")[0][:4]) <= set(told)


def test_a_worker_ends_a_steps_moves_before_any_load_can_start(monkeypatch):
    """There is no CUDA here, so this sees only that the wait is asked for, and when."""
    calls, runner = [], SimpleNamespace(device=SimpleNamespace(type="cuda"))
    stream = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    monkeypatch.setattr("torch.accelerator.current_stream", lambda _: stream)
    for waits in (False, True):
        remaps.attach(step := SchedulerOutput.make_empty(), remaps.StepMetadata(1, [], waits))
        remaps.update_requests(runner, lambda _: calls.append("copy"), step)
    assert calls == ["copy", "copy", "wait"]


# Disaggregated prefill

LAYOUTS = {
    "dense": [attention_group(8)],
    "window": [attention_group(8), window_group(8, 12)],
    "hybrid": hybrid(8, num_states=2),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_ends_of_nixl_merge_duplicates(layout, is_async):
    def engine(seed):
        transfer = KVTransferConfig(**connector("NixlConnector"))
        sizes = {"max_num_batched_tokens": 48, "max_num_seqs": 6, "max_model_len": 96}
        sizes |= {"long_prefill_token_threshold": 16, "async_scheduling": is_async}
        made = CheckedEngine(
            "kvtide", 80, LAYOUTS[layout], seed, block_size=8, kv_transfer_config=transfer, **sizes
        )
        made.scheduler.kv_cache_config.hash_block_size = made.scheduler.hash_block_size
        return made

    prefiller, decoder, rng = engine(0), engine(1), random.Random(0)
    transfers.Nixl(decoder).peer = transfers.Nixl(prefiller)
    prompts, in_prefill = {}, []
    for step in range(600):
        if step < 400 and len(prefiller.scheduler.requests) < 3 and rng.random() < 0.2:
            prompt = rng.choices(range(100), k=rng.randint(40, 70))
            for sample in range(3):
                prompts[name := f"{step}.{sample}"] = prompt
                to_decoder = {"kv_transfer_params": {"do_remote_decode": True}}
                prefiller.add(name, prompt, 1, xargs=to_decoder)
                in_prefill.append(name)
        prefiller.step()
        for name in [name for name in in_prefill if name in prefiller.outputs]:
            in_prefill.remove(name)
            handover = {"kv_transfer_params": prefiller.outputs[name].kv_transfer_params}
            decoder.add(name, prompts[name], 12, xargs=handover)
        decoder.step()
    for end in (prefiller, decoder):
        end.drain()
        end.manager.check_integrity()
        assert end.manager.usage == 0
    # A hybrid's samples wait for the first one's state, and so prefill no duplicates.
    assert prefiller.manager.num_merged_blocks > 0 or layout == "hybrid"
    assert decoder.manager.num_merged_blocks > 0
    assert decoder.answers == {name: continuation(prompt, 12) for name, prompt in prompts.items()}
