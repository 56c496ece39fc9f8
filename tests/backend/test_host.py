"""The host tier under vLLM's scheduler, one situation at a time. The oracle checks every read."""

import dataclasses
import json
import queue
import random

import numpy as np
import pytest
from vllm.config import AuxOutputConfig, KVTransferConfig, replace
from vllm.distributed.aux_output_connector.connector import AuxRequestOutput
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvtide.vllm._host import loop
from kvtide.vllm._host.config import users_connectors
from kvtide.vllm._host.connector import HostTierConnector
from support.bare_scheduler import engine_config
from support.oracle import transfers
from support.oracle.connector import transfer_config
from support.oracle.elastic import Device, Neighbour
from support.oracle.engine import CheckedEngine
from support.oracle.host import HostTransfers, with_host
from support.oracle.memory import continuation

FLAG = ("--kv-cache-backend", "kvtide")
SIZES = {"max_model_len": 96, "max_num_batched_tokens": 96, "max_num_seqs": 4}


def tiered(num_blocks, num_host_blocks, options=None, **settings):
    host = with_host(num_host_blocks, **options or {})
    engine = CheckedEngine("kvtide", 1 + num_blocks, **host, **SIZES | settings)
    return engine, HostTransfers(engine)


def prefix(index):
    """Four blocks, and a token."""
    return [index + 10] * 65


def serve_each(engine, indexes, **fields):
    return [engine.serve(prefix(index), **fields) for index in indexes]


def run_until(engine, is_done):
    for _ in range(200):
        if is_done():
            return
        engine.step()
    raise AssertionError("the engine never got there")


def start_a_load(engine, copies, name="loading"):
    """Leaves the first prefix on its way back to the device."""
    serve_each(engine, range(6))
    copies.is_stalled = True
    request = engine.add(name, prefix(0), 3)
    run_until(engine, lambda: any(kind == "load" for kind, _ in copies.under_way))
    return request


def assert_nothing_is_in_use(engine):
    engine.drain()
    engine.manager.check_integrity()
    assert engine.manager.reset_prefix_cache()
    assert (engine.manager.usage, *engine.manager.host.core.stats[:2]) == (0, 0, 0)


# What it holds


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_the_tiers_add(eviction):
    """Each tier holds 40 blocks and the prefixes have 64, in the order that is worst for LRU."""
    engine, _ = tiered(40, 40, {"eviction": eviction})
    serve_each(engine, range(16))
    for _ in range(3):
        assert serve_each(engine, range(16)) == [64] * 16


def test_an_answer_comes_back_too():
    engine, _ = tiered(12, 40)
    engine.serve(prompt := [1] * 30, max_tokens=40)
    serve_each(engine, range(4))
    assert engine.serve(prompt + continuation(prompt, 40) + [2]) == 64
    assert engine.manager.host.num_hit_tokens == 64


def test_a_hint_reaches_the_host():
    engine, _ = tiered(16, 24)
    engine.serve(prefix(0), xargs={"kvtide_ttl_s": 3600})
    serve_each(engine, range(1, 40))
    assert serve_each(engine, [0, 1]) == [64, 0]


def test_vllms_statistics_count_a_loaded_hit_as_the_hosts():
    engine, _ = tiered(12, 40)
    serve_each(engine, range(6))
    stats, make_stats = [], engine.scheduler.make_stats
    engine.scheduler.make_stats = lambda *a, **k: stats.append(make_stats(*a, **k))
    assert serve_each(engine, [0, 0]) == [64, 64]
    assert sum(it.prefix_cache_stats.hits for it in stats) == 64
    external = [it.connector_prefix_cache_stats for it in stats]
    assert [it.hits_by_source for it in external if it.hits] == [{CacheHitSource.HOST: 64}]


# Loads


def test_requests_with_one_prefix_share_a_load():
    engine, copies = tiered(12, 40)
    serve_each(engine, range(6))
    for name in "abc":
        engine.add(name, prefix(0), 2)
    engine.drain()
    assert [engine.admitted_at[name] for name in "abc"] == [[64]] * 3
    assert copies.seen["blocks loaded"] == 4


@pytest.mark.parametrize("admission", ["adaptive", "stock"])
def test_a_queued_request_is_loaded_while_it_waits_for_a_slot(admission):
    engine, _ = tiered(24, 60, {"admission": admission}, max_num_seqs=1)
    serve_each(engine, range(10))
    engine.add("running", [1] * 5, 40)
    engine.step()
    engine.add("queued", prefix(0), 1)
    run_until(engine, lambda: "running" not in engine.scheduler.requests)
    assert [it.num_computed_tokens for it in engine.step().scheduled_new_reqs] == [64]


def test_a_load_gives_way_to_a_running_request():
    engine, _ = tiered(9, 60, max_num_seqs=1, max_num_batched_tokens=16)
    serve_each(engine, range(4))
    running = engine.add("running", [1] * 5, 90)
    engine.step()
    engine.add("queued", prefix(0), 1)
    run_until(engine, lambda: engine.manager.host.core.stats.num_loaded)
    engine.drain()
    assert (running.num_preemptions, engine.admitted_at["queued"]) == (0, [64])


def test_a_request_waits_for_a_store_and_loses_no_block():
    engine, copies = tiered(8, 40)
    copies.is_stalled = True
    engine.add("first", prefix(0), 1)
    engine.step()
    engine.add("second", prefix(1), 1)
    assert not engine.step().num_scheduled_tokens
    copies.is_stalled = False
    engine.drain()
    assert engine.serve(prefix(0)) == 64


# Faults


def test_an_abort_during_a_load_leaks_nothing():
    engine, copies = tiered(12, 40)
    start_a_load(engine, copies)
    engine.scheduler.finish_requests("loading", RequestStatus.FINISHED_ABORTED)
    copies.is_stalled = False
    engine.drain()
    assert engine.serve(prefix(0)) == 64
    assert_nothing_is_in_use(engine)


def test_a_reset_during_a_load_clears_both_tiers():
    engine, copies = tiered(12, 40)
    start_a_load(engine, copies)
    assert engine.scheduler.reset_prefix_cache()
    copies.is_stalled = False
    engine.drain()
    assert engine.admitted_at["loading"] == [0]
    assert serve_each(engine, [1, 5]) == [0, 0]
    assert_nothing_is_in_use(engine)


def test_a_stalled_copy_costs_hits_and_stops_no_request():
    engine, copies = tiered(12, 40)
    start_a_load(engine, copies)
    for index in range(20, 26):
        engine.add(str(index), prefix(index), 2)
    run_until(engine, lambda: not engine.scheduler.requests)
    assert engine.manager.host.is_stalled
    assert engine.manager.missed_tokens["not_loaded"] == 64
    # An idle engine does not spin for it.
    engine.step()
    assert not engine.scheduler.has_requests()

    copies.is_stalled = False
    engine.drain()
    assert serve_each(engine, [1]) == [64]
    hits = serve_each(engine, range(20, 26))
    assert 0 < engine.manager.missed_tokens["not_stored"] == 6 * 64 - sum(hits)
    assert_nothing_is_in_use(engine)


def test_an_idle_engine_learns_that_a_stalled_copy_has_ended(monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_POLLS", 0)
    engine, copies = tiered(12, 40)
    start_a_load(engine, copies)
    run_until(engine, lambda: not engine.scheduler.has_requests())
    copies.chance_of_ending = 1
    polls = loop.StallPolls(tier := engine.manager.host, inputs := queue.SimpleQueue())
    for is_stalled in (True, True, False):
        copies.is_stalled = is_stalled
        assert tier.is_stalled
        assert not engine.scheduler.has_requests()
        polls.post_step(lambda _: None, model_executed=False)
        inputs.get(timeout=60)
        assert engine.scheduler.has_requests()
        engine.step()
    assert not tier.is_stalled


def test_a_failed_load_is_a_shorter_hit():
    engine, copies = tiered(12, 40)
    serve_each(engine, range(6))
    copies.failure_rate = 1
    engine.add("failed", prefix(0), 3)
    engine.drain()
    assert engine.admitted_at["failed"] == [0]
    assert engine.answers["failed"] == continuation(prefix(0), 3)
    assert copies.seen["failed loads"] == 4, "it is tried once"
    assert engine.manager.host.num_hit_tokens == 0
    copies.failure_rate = 0
    assert serve_each(engine, [1]) == [64]
    assert_nothing_is_in_use(engine)


def test_a_link_that_always_fails_costs_hits_and_lets_the_engine_idle_and_sleep():
    engine, copies = tiered(12, 40)
    copies.failure_rate = 1
    assert serve_each(engine, [*range(6), 5, 0]) == [0] * 6 + [64, 0]
    engine.step()
    assert not engine.scheduler.has_requests()
    assert engine.manager.host.num_failed_copies > 0
    copies.sleep()
    assert serve_each(engine, [0]) == [0]
    assert_nothing_is_in_use(engine)


def test_a_load_that_fails_as_the_engine_pauses_is_not_hit():
    engine, copies = tiered(12, 40)
    serve_each(engine, range(6))
    copies.failure_rate, copies.is_stalled = 1, True
    engine.add("loading", prefix(0), 1)
    run_until(engine, lambda: any(kind == "load" for kind, _ in copies.under_way))
    engine.manager.host.end_copies(copies)
    copies.failure_rate, copies.is_stalled = 0, False
    engine.drain()
    assert engine.admitted_at["loading"] == [0]


def test_a_copy_that_never_ends_lets_the_engine_pause_and_makes_a_sleep_an_error():
    engine, copies = tiered(12, 40)
    start_a_load(engine, copies)
    copies.never_ends, tier = True, engine.manager.host
    run_until(engine, lambda: not engine.scheduler.has_requests())
    tier.end_copies(copies)
    assert engine.scheduler.reset_prefix_cache()
    with pytest.raises(RuntimeError, match="a copy to or from the host tier has not ended"):
        tier.unless_copying(pytest.fail, "the memory went under a copy")
    engine.add("later", prefix(7), 2)
    run_until(engine, lambda: not engine.scheduler.has_requests())
    assert engine.answers["later"] == continuation(prefix(7), 2)

    copies.never_ends = copies.is_stalled = False
    tier.end_copies(copies)
    assert tier.unless_copying(lambda: "asleep") == "asleep"
    assert serve_each(engine, [0]) == [0]
    assert_nothing_is_in_use(engine)


def test_a_long_prompt_is_stored_in_parts():
    sizes = {"max_model_len": 40_000, "max_num_batched_tokens": 2048}
    engine, _ = tiered(2600, 2600, **sizes)
    scheduler = engine.scheduler
    request = engine.add("long", [1] * 36_000, 1)
    assert engine.manager.allocate_slots(request, 36_000)
    scheduler.finish_requests("long", RequestStatus.FINISHED_ABORTED)
    stores = [scheduler.schedule().kv_connector_metadata.store_gpu_blocks for _ in range(4)]
    assert [len(blocks) for blocks in stores] == [1024, 1024, 202, 0]


# What a request may limit


def test_a_load_ends_where_the_scheduler_cuts_the_hit():
    engine, copies = tiered(12, 40)
    serve_each(engine, range(6))
    # The last chunk must then have two tokens.
    engine.scheduler.prefill_chunk_alignment = 2
    assert engine.manager.host.is_loading(engine.add("cut", prefix(0), 1), 0)
    run_until(engine, lambda: copies.seen["blocks loaded"])
    assert engine.manager.host.core.stats.num_loaded == 3


@pytest.mark.parametrize(("store_bytes", "hit"), [(None, 64), (1, 0)])
def test_a_hit_is_loaded_only_if_its_routed_experts_are_kept(store_bytes, hit):
    """vLLM takes any block that the device has to have them."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    engine, _ = tiered(
        12,
        40,
        hf_overrides={"architectures": ["MixtralForCausalLM"]} | experts,
        enable_return_routed_experts=True,
        aux_output_config=AuxOutputConfig(max_bytes=store_bytes),
    )

    def run_with_rows(*args, run=engine.worker.run):
        result, touched = run(*args)
        rows = {name: AuxRequestOutput(0, np.zeros(96)) for name in touched}
        return dataclasses.replace(result, aux_output_connector_output=rows), touched

    engine.worker.run = run_with_rows
    serve_each(engine, range(6))
    assert serve_each(engine, [0]) == [hit]


@pytest.mark.parametrize(("limit", "hit"), [(0, 0), (40, 32), (2**64 - 1, 64), ("junk", 64)])
def test_max_offload_tokens_limits_what_is_stored(limit, hit):
    engine, _ = tiered(12, 40)
    engine.serve(prefix(0), xargs={"kv_transfer_params": {"max_offload_tokens": limit}})
    serve_each(engine, range(1, 6))
    assert serve_each(engine, [0, 1]) == [hit, 64]
    assert not engine.manager.host.hints.limits


def test_a_block_that_one_client_withholds_is_stored_for_the_next():
    engine, _ = tiered(12, 40)
    engine.serve(prefix(0), xargs={"kv_transfer_params": {"max_offload_tokens": 0}})
    assert serve_each(engine, [0, 1, 2, 3, 4, 0]) == [64, 0, 0, 0, 0, 64]


def cpu_hint(kind, **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "m", [KvHintAction("a", kind, "1", payload)])}


@pytest.mark.parametrize(("released", "hit"), [("another's", 64), ("x", 0)])
def test_vllms_leases_pin_a_prefix(released, hit):
    engine, _ = tiered(16, 24)
    engine.serve(prefix(0), **cpu_hint("cpu.retain", lease_id="x", ttl_s=3600))
    engine.serve(prefix(0), **cpu_hint("cpu.release", lease_id=released))
    serve_each(engine, range(1, 60))
    assert serve_each(engine, [0]) == [hit]


@pytest.mark.parametrize("num_between", [0, 4])
def test_an_invalidated_lease_leaves_the_host(num_between):
    engine, _ = tiered(12, 60)
    engine.serve(prefix(0), **cpu_hint("cpu.retain", lease_id="x"))
    engine.serve(prefix(1), **cpu_hint("cpu.invalidate", scope="request"))
    serve_each(engine, range(2, 2 + num_between))
    engine.serve([1] * 3, **cpu_hint("cpu.invalidate", lease_id="x"))
    serve_each(engine, range(6, 10))
    assert serve_each(engine, [0, 1, 6]) == [0, 0, 64]
    assert_nothing_is_in_use(engine)


# With the rest


@pytest.mark.usefixtures("ledger")
def test_what_an_elastic_engine_gives_up_goes_to_the_host():
    engine, _ = tiered(39, 24)
    device = Device(engine, extent_size=4, budget=40)
    serve_each(engine, range(8))
    neighbour = Neighbour(40)
    neighbour.want(20)
    device.idle()
    assert neighbour.want(20)
    assert serve_each(engine, range(8)) == [64] * 8


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("can_move", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_host_smaller_than_what_is_given_up_does_not_empty_the_cache(can_move, seed):
    settings = SIZES | {"max_num_batched_tokens": 16} | with_host(16)
    if can_move:
        HostTransfers(engine := CheckedEngine("kvtide", 160, **settings))
    else:
        engine = CheckedEngine("kvtide", 160, **settings, kv_transfer_config=transfer_config())
        transfers.Multi(engine, kinds=[HostTransfers, transfers.NoTransfers])
        engine.scheduler.connector.loads = engine.scheduler.connector.sub_connectors[1].loads
    device = Device(engine, extent_size=4, budget=160)
    serve_each(engine, range(39))
    serve_each(engine, random.Random(seed).sample(range(39), 10 * seed))
    neighbour = Neighbour(160)
    neighbour.want(60)
    device.idle()
    assert neighbour.want(60)
    num_on_host = engine.manager.host.core.stats.num_only_on_host
    # The device has 99 blocks left. Where none can move, some of those are evicted in vain.
    assert engine.manager.core.num_evictable + num_on_host >= (112 if can_move else 90)


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_sleep_fills_a_host_that_is_smaller_than_the_cache(eviction):
    engine, copies = tiered(60, 16, {"eviction": eviction}, max_num_batched_tokens=16)
    serve_each(engine, range(14))
    copies.sleep()
    assert sum(serve_each(engine, reversed(range(14)))) == 16 * 16


def test_a_sleep_waits_for_an_overdue_copy():
    engine, copies = tiered(12, 40)
    start_a_load(engine, copies)
    run_until(engine, lambda: not engine.scheduler.requests)
    copies.sleep()
    assert engine.manager.usage == 0
    copies.is_stalled = False
    assert serve_each(engine, [1, 0]) == [64, 64]
    assert_nothing_is_in_use(engine)


@pytest.mark.usefixtures("ledger")
def test_a_queued_requests_load_does_not_hold_up_a_shrink():
    engine, _ = tiered(39, 60, max_num_seqs=1, max_num_batched_tokens=16)
    device = Device(engine, extent_size=4, budget=40)
    serve_each(engine, range(12))
    engine.add("running", [1] * 5, 90)
    engine.step()
    engine.add("queued", prefix(0), 1)
    run_until(engine, lambda: engine.manager.host.core.stats.num_loaded)
    for _ in range(5):
        engine.step()
    assert len(device.mapped) == 10
    device.keep_at_most(8)
    for _ in range(10):
        engine.step()
    assert len(device.mapped) == 3, "this is the engine's min"
    engine.drain()
    assert engine.admitted_at["queued"] == [64]


def test_a_users_connector_goes_on_from_what_the_host_has_loaded():
    host = with_host(40)
    engine = CheckedEngine("kvtide", 13, **host, **SIZES, kv_transfer_config=transfer_config())
    tier, users = engine.scheduler.connector.sub_connectors
    assert isinstance(tier, HostTierConnector)
    transfers.Multi(engine, kinds=[HostTransfers, transfers.NoTransfers])
    engine.scheduler.connector.loads = users.loads
    serve_each(engine, range(6))
    users.offers["longer"] = (80, False)
    engine.add("longer", prompt := prefix(0) + [1] * 20, 3)
    engine.drain()
    assert (engine.admitted_at["longer"], engine.manager.host.num_hit_tokens) == ([80], 64)
    assert engine.answers["longer"] == continuation(prompt, 3)


# The option


def test_the_connector_joins_a_users_own_and_leaves_with_the_option():
    nixl = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_consumer")
    config = engine_config("kvtide", **with_host(10), kv_transfer_config=nixl)
    for each in (config, replace(config)):
        joined = each.kv_transfer_config
        names = [it["kv_connector"] for it in joined.kv_connector_extra_config["connectors"]]
        assert names == ["SimpleCPUOffloadConnector", "NixlConnector"]
        assert (joined.engine_id, joined.kv_role) == (nixl.engine_id, "kv_consumer")
    without = replace(config, additional_config={"kv_cache_backend": "default"})
    assert without.kv_transfer_config.kv_connector_extra_config["connectors"] == users_connectors(
        config
    )
    alone = engine_config("kvtide", **with_host(10))
    assert replace(alone, additional_config={}).kv_transfer_config is None


OFFLOADING = json.dumps({"kv_connector": "OffloadingConnector", "kv_role": "kv_both"})


@pytest.mark.parametrize(
    ("size", "flags", "cause"),
    [
        ("2GiB", ["--kv-offloading-size", "8"], "of 2 GiB and --kv-offloading-size of 8 GiB"),
        ("2GiB", ["--kv-transfer-config", OFFLOADING], "OffloadingConnector offloads the same"),
        ("2GiB", ["--no-enable-prefix-caching"], "prefix caching is off"),
        ("2GiB", ["--distributed-executor-backend", "external_launcher"], "they would disagree"),
    ],
)
def test_what_cannot_have_a_host_tier_is_refused(configure, size, flags, cause):
    with pytest.raises(ValueError, match=cause):
        configure(*FLAG, "--kv-cache-backend-config", json.dumps({"host": size}), *flags)


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (150, "of 150 B is less than one block of 4 KiB"),
        ("50%", "'50%' is not a size: write one like 24GiB, 24GB, 512MiB or 1TiB"),
        (0, "more than nothing"),
        ("lots", "is not a size"),
    ],
)
def test_a_wrong_size_is_refused(size, cause):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"host": size}}
    with pytest.raises(ValueError, match=cause):
        CheckedEngine("kvtide", 10, additional_config=chosen, **SIZES)
