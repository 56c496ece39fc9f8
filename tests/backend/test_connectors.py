"""vLLM's own connectors behind the real scheduler. The oracle checks all that they load."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.aux_output_connector.connector import AuxRequestOutput
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import scheduler as mooncake
from vllm.v1.request import RequestStatus

from support.bare_scheduler import BLOCK_BYTES, attention_group
from support.oracle import transfers
from support.oracle.connector import CheckedConnector, transfer_config
from support.oracle.engine import CheckedEngine
from support.oracle.memory import WrongReadError, continuation
from support.oracle.models import hybrid, window_group
from support.oracle.router import EVENTS, Router, cached_prefixes
from support.oracle.traffic import StreamedTraffic, Traffic, random_engine
from support.vllm_releases import needs_0_36

KINDS = ["dense", "window", "hybrid", "hybrid, hits inside blocks", "hybrid, replayed drafts"]
LAYOUTS = {
    "dense": ([attention_group(8)], {}),
    "window": ([attention_group(8), window_group(8, 12)], {}),
    "hybrid": (hybrid(8, num_states=2), {}),
    "inside": (hybrid(8, num_states=2), {"prefix_match_unit": 2}),
    "checkpoints": (hybrid(8, checkpoint_alignment=2), {"prefix_match_unit": 2}),
    "drafts": (hybrid(8, drafts=3), {"drafts": 3}),
}


@pytest.fixture(autouse=True)
def no_lookup_client(monkeypatch):
    monkeypatch.setattr(mooncake, "LookupKeyClient", MagicMock())


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


OFFLOADING = connector("OffloadingConnector", cpu_bytes_to_use=200 * BLOCK_BYTES)
SIMPLE = connector("SimpleCPUOffloadConnector", cpu_bytes_to_use=200 * BLOCK_BYTES)
OFFLOADERS = {
    "offloading": (OFFLOADING, transfers.Offloading),
    "simple": (SIMPLE, transfers.SimpleOffloading),
    "multi": (
        connector("MultiConnector", connectors=[SIMPLE, OFFLOADING]),
        partial(transfers.Multi, kinds=[transfers.SimpleOffloading, transfers.Offloading]),
    ),
}
MOONCAKE = connector("MooncakeStoreConnector", enable_lookup=False)


def using(fields):
    return {"kv_transfer_config": KVTransferConfig(**fields, kv_load_failure_policy="recompute")}


def engine_for(backend, layout, num_blocks, **settings):
    groups, own = LAYOUTS[layout]
    like_stock = {"kv_cache_backend_config": {"eviction": "lru", "dedup": False}}
    options = like_stock if backend == "kvtide" else {}
    settings |= {"additional_config": {"kv_cache_backend": backend, **options}} | own
    sizes = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 96}
    engine = CheckedEngine(backend, num_blocks, groups, block_size=8, **sizes, **settings)
    engine.scheduler.kv_cache_config.hash_block_size = engine.scheduler.hash_block_size
    return engine


def prompts(count, seed=0):
    """Repeats and extensions of a few texts."""
    rng = random.Random(seed)
    texts = [rng.choices(range(100), k=60) for _ in range(5)]
    return [rng.choice(texts)[: rng.choice([13, 24, 35, 59])] for _ in range(count)]


def seeds(pytestconfig):
    return range(pytestconfig.getoption("--oracle-seeds") // 4)


# Offloading


@pytest.mark.parametrize("model", KINDS)
@pytest.mark.parametrize("name", OFFLOADERS)
def test_offloading_under_random_traffic(name, model, pytestconfig):
    fields, worker = OFFLOADERS[name]
    seen = Counter()
    for seed in seeds(pytestconfig):
        print("seed", seed)
        engine = random_engine(model, seed, **using(fields), **(EVENTS if seed % 2 else {}))
        router, worker_side = Router.behind(engine), worker(engine)
        worker_side.failure_rate = 0.1
        seen += Traffic(engine).run(400)
        seen += sum((it.seen for it in getattr(worker_side, "children", [worker_side])), Counter())
        assert not seed % 2 or router.index == cached_prefixes(engine.manager)
    assert seen["blocks stored"] > 100
    assert seen["blocks loaded"] > 5
    assert seen["merges"] > 0


@pytest.mark.parametrize("name", [*OFFLOADERS, "store"])
def test_offloading_under_streamed_sessions(name, pytestconfig):
    """A session can free its blocks between two turns, while the connector still reads them."""
    fields, worker = OFFLOADERS.get(name, (MOONCAKE, transfers.MooncakeStore))
    seen = Counter()
    for seed in seeds(pytestconfig):
        print("seed", seed)
        engine = random_engine(KINDS[seed % len(KINDS)], seed, **using(fields), **EVENTS)
        router, worker_side = Router.behind(engine), worker(engine)
        seen += StreamedTraffic(engine).run(300)
        seen += sum((it.seen for it in getattr(worker_side, "children", [worker_side])), Counter())
        assert router.index == cached_prefixes(engine.manager)
    assert min(seen["blocks stored"], seen["later turns"]) > 10


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["offloading", "simple"])
def test_offloading_restores_as_much_as_under_stock(name, layout):
    def hits(backend):
        fields, worker = OFFLOADERS[name]
        engine = engine_for(backend, layout, 64, **using(fields))
        worker(engine)
        found = []
        for prompt in prompts(12):
            found.append(engine.serve(prompt, 3))
            engine.step()
            engine.drain()
            assert engine.scheduler.reset_prefix_cache()
        return found

    assert any(ours := hits("kvtide"))
    assert ours == hits("default")


@pytest.mark.parametrize("backend", ["default", "kvtide"])
def test_a_load_that_nearly_fills_the_pool_waits_for_no_reserve(backend):
    engine = engine_for(
        backend, "dense", 13, drafts=4, reads_ahead=1, kv_transfer_config=transfer_config()
    )
    engine.scheduler.connector.offers["loaded"] = (88, True)
    engine.add("loaded", range(95), 1)
    engine.step()
    assert bool(engine.held_by("loaded")) == (backend == "kvtide")


def test_the_oracle_catches_a_pin_that_does_not_hold():
    def run(seed):
        engine = random_engine("dense", seed, **using(MOONCAKE))
        pool = engine.manager.block_pool
        pool.touch = lambda blocks: None
        pool.free_blocks = lambda blocks, free=pool.free_blocks: free(
            it for it in blocks if not hasattr(it, "block_id")
        )
        transfers.MooncakeStore(engine)
        Traffic(engine).run(400)

    with pytest.raises(WrongReadError):
        list(map(run, range(8)))


def test_a_connector_from_outside_vllm_that_binds_the_pool_starts_with_a_warning(
    vllm_log, monkeypatch
):
    engine_for("kvtide", "dense", 16, kv_transfer_config=transfer_config())
    engine_for("kvtide", "dense", 16, **using(SIMPLE))
    assert "binds" not in vllm_log.text
    monkeypatch.setattr(CheckedConnector, "bind_gpu_block_pool", lambda self, pool: None)
    engine_for("kvtide", "dense", 16, kv_transfer_config=transfer_config())
    assert "CheckedConnector binds" in vllm_log.text


# A store


@pytest.mark.parametrize("model", KINDS)
def test_a_store_finds_its_pinned_blocks_intact(model, pytestconfig):
    seen = Counter()
    for seed in seeds(pytestconfig):
        print("seed", seed)
        engine = random_engine(model, seed, **using(MOONCAKE))
        store = transfers.MooncakeStore(engine)
        seen += Traffic(engine).run(400)
        seen += store.seen + Counter(states=len(store.puts))
    assert seen["blocks stored"] > 100
    assert seen["merges"] > 0
    assert seen["states"] > 20 or "hybrid" not in model


@pytest.mark.parametrize("layout", ["hybrid", "inside", "checkpoints"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_store_is_handed_the_states_that_stock_hands_it(layout, is_async):
    def states(backend):
        engine = engine_for(backend, layout, 256, async_scheduling=is_async, **using(MOONCAKE))
        store = transfers.MooncakeStore(engine)
        for prompt in prompts(12):
            engine.serve(prompt, 3)
        return sorted(store.puts)

    assert states("kvtide") == states("default") != []


@pytest.mark.parametrize("backend", ["default", "kvtide"])
def test_a_request_that_ends_on_its_last_state_hands_that_over(backend):
    engine = engine_for(backend, "inside", 64, **using(MOONCAKE))
    store = transfers.MooncakeStore(engine)
    request = engine.add("ended", range(13), 1)
    while request.num_computed_tokens < 12:
        engine.step()
    engine.scheduler.finish_requests("ended", RequestStatus.FINISHED_ABORTED)
    engine.step()
    engine.drain()
    assert {("ended", 1, 12), ("ended", 2, 12)} <= set(store.puts)
    assert engine.manager.usage == 0


@pytest.mark.parametrize("backend", ["default", "kvtide"])
def test_a_request_that_ends_with_a_step_in_flight_hands_over_no_tail(backend):
    """That step has yet to write the state, and the store's reads are not ordered with it."""
    engine = engine_for(backend, "inside", 64, async_scheduling=True, **using(MOONCAKE))
    store = transfers.MooncakeStore(engine)
    request = engine.add("ended", range(13), 1)
    while request.num_computed_tokens < 12:
        engine.step()
    assert request.num_computed_tokens == 12
    assert request.num_in_flight_tokens
    engine.scheduler.finish_requests("ended", RequestStatus.FINISHED_ABORTED)
    engine.step()
    engine.drain()
    assert 12 not in {position for *_, position in store.puts}
    assert engine.manager.usage == 0


# Disaggregated prefill


def disaggregate(backends, layout, texts, is_async=False, **extra):
    """Returns the engine that decodes."""
    fields = connector("NixlConnector", **extra)
    prefiller, decoder = (
        engine_for(it, layout, 128, async_scheduling=is_async, **using(fields)) for it in backends
    )
    transfers.Nixl(decoder).peer = transfers.Nixl(prefiller)
    for number, prompt in enumerate(texts):
        name = str(number)
        prefiller.add(name, prompt, 1, xargs={"kv_transfer_params": {"do_remote_decode": True}})
        prefiller.drain()
        assert prefiller.manager.usage > 0, "the free waits for the decoder"
        handover = {"kv_transfer_params": prefiller.outputs[name].kv_transfer_params}
        decoder.add(name, prompt, 10, xargs=handover)
        decoder.drain()
        assert decoder.answers[name] == continuation(prompt, 10)
        prefiller.step()
        prefiller.drain()
        assert prefiller.manager.usage == decoder.manager.usage == 0
    return decoder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("is_async", "backs_off"), [(False, False), (True, False), (True, True)])
def test_nixl_moves_prefills_between_engines_as_under_stock(layout, is_async, backs_off):
    def decoder(*backends):
        # Stock reads a wrong slot for the lengths that are cut here, as the next test shows.
        texts = [it[: len(it) - (len(it) % 8 == 3)] for it in prompts(10)]
        return disaggregate(backends, layout, texts, is_async, mamba_checkpoint_backoff=backs_off)

    ours = decoder("kvtide", "kvtide")
    assert ours.transfers.seen["blocks loaded"] > 0
    # Stock computes all again where it has the attention blocks and so asks for no state.
    for name, starts in decoder("default", "default").admitted_at.items():
        assert ours.admitted_at[name] == starts or (backs_off and starts == [0])


@pytest.mark.parametrize("layout", ["window", "inside"])
@pytest.mark.parametrize("backends", [("kvtide", "default"), ("default", "kvtide")])
def test_nixl_works_between_kvtide_and_stock(backends, layout):
    assert disaggregate(backends, layout, [range(60)]).admitted_at["0"][0] >= 59


@needs_0_36
@pytest.mark.parametrize("layout", LAYOUTS)
def test_kv_checksums_cover_the_blocks_that_nixl_moves(layout, monkeypatch):
    # Only the workers' side needs a GPU.
    supported = "vllm.distributed.kv_transfer.kv_checksum.checksum.kv_checksum_platform_supported"
    monkeypatch.setattr(supported, lambda: True)
    fields = connector("NixlConnector") | {"enable_kv_checksum": True}
    prefiller, decoder = (engine_for("kvtide", layout, 128, **using(fields)) for _ in range(2))
    transfers.Nixl(decoder).peer = transfers.Nixl(prefiller)
    prefiller.add("moved", range(29), 1, xargs={"kv_transfer_params": {"do_remote_decode": True}})
    while not (sent := prefiller.step().kv_checksum_scheduled):
        assert prefiller.scheduler.has_unfinished_requests()
    prefiller.drain()
    handover = {"kv_transfer_params": prefiller.outputs["moved"].kv_transfer_params}
    decoder.add("moved", range(29), 1, xargs=handover)
    step = decoder.scheduler.schedule()
    pull = step.kv_connector_metadata.reqs_to_recv["moved"]
    sources = sent.reqs_to_send["moved"].groups.values()
    for (_, summed), moved in zip(sources, pull.remote.block_ids, strict=True):
        assert set(summed) >= set(moved) - {0} != set()
    targets = step.kv_checksum_scheduled.reqs_to_recv["moved"].groups.values()
    for (_, summed), moved in zip(targets, pull.local_block_ids, strict=True):
        assert summed == [block for block in moved if block]


def test_a_window_arrives_whole_for_the_last_token_which_is_computed_again():
    texts = [range(length, 2 * length) for length in range(25, 42)]
    disaggregate(["kvtide"] * 2, "window", texts)
    with pytest.raises(WrongReadError):
        disaggregate(["default"] * 2, "window", texts)


@pytest.mark.parametrize("layout", ["dense", "window", "hybrid"])
def test_the_decode_benchmark_fills_as_many_blocks_as_under_stock(layout):
    def fills(backend):
        engine = engine_for(backend, layout, 64, **using(connector("DecodeBenchConnector")))
        engine.add("filled", range(30), 1)
        rows, num_tokens = engine.scheduler.schedule().kv_connector_metadata.reqs_to_fill["filled"]
        assert set().union(*rows) <= engine.held_by("filled")
        return [len(row) for row in rows], num_tokens

    assert fills("kvtide") == fills("default")


# Auxiliary output


@pytest.mark.parametrize("layout", ["dense", "window", "inside"])
def test_routed_experts_are_kept_for_the_same_hits_as_under_stock(layout):
    def hits(backend):
        experts = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
        settings = {"hf_overrides": experts, "enable_return_routed_experts": True}
        engine = engine_for(backend, layout, 16 if layout == "dense" else 256, **settings)
        run, kept = engine.worker.run, []

        def run_with_rows(step, released):
            orders = step.aux_output_connector_metadata
            kept.extend(filter(any, [(orders.retained_block_hashes, orders.released_block_hashes)]))
            result, touched = run(step, released)
            rows = {name: AuxRequestOutput(0, np.zeros(96)) for name in touched}
            return replace(result, aux_output_connector_output=rows), touched

        engine.worker.run = run_with_rows
        return [engine.serve(prompt, 3) for prompt in prompts(20)], kept

    ours = hits("kvtide")
    assert any(ours[0])
    assert ours == hits("default")
