"""KV events: a router that gets nothing else knows exactly what is cached."""

from collections import Counter

import pytest
from vllm.lora.request import LoRARequest

from support.bare_scheduler import attention_group, stock_hasher
from support.oracle.elastic import Device, Neighbour
from support.oracle.engine import CheckedEngine, image
from support.oracle.models import hybrid, window_group
from support.oracle.router import EVENTS, RoutedTraffic, Router, cached_prefixes
from support.oracle.traffic import MODELS, random_engine


def routed(groups, num_blocks=64, backend="kvtide", **settings):
    settings = {"max_num_batched_tokens": 64, "max_num_seqs": 4} | EVENTS | settings
    block_size = min(group.block_size for group in groups)
    engine = CheckedEngine(backend, num_blocks, groups, block_size=block_size, **settings)
    return engine, Router.behind(engine)


@pytest.mark.parametrize("model", [it for it in MODELS if "uncached" not in it])
def test_the_index_equals_the_cache_after_every_step(model, pytestconfig, monkeypatch):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
    seen = Counter()
    for seed in range(pytestconfig.getoption("--oracle-seeds") // 4):
        print("seed", seed)
        traffic = RoutedTraffic(random_engine(model, seed, **EVENTS))
        seen += traffic.run(300) + traffic.router.seen
    assert min(seen["BlockStored"], seen["BlockRemoved"]) > 10
    assert seen["rehashed"] > 10 or model != "dense"


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("model", ["dense", "hybrid, hits inside blocks", "window"])
def test_the_index_follows_a_pool_that_shrinks(model):
    traffic = RoutedTraffic(random_engine(model, 0, pool_factors=(3,), **EVENTS))
    budget = -(-traffic.scheduler.kv_cache_config.num_blocks // 2) * 2
    device, neighbour = Device(traffic.engine, 2, budget), Neighbour(budget)
    for _ in range(3):
        neighbour.want(0)
        traffic.run(150)
        num_cached = len(traffic.router.index)
        neighbour.want(budget)
        device.idle()
        traffic.scheduler.publish_events()
        assert traffic.router.index == cached_prefixes(traffic.engine.manager)
        assert len(traffic.router.index) < num_cached


@pytest.mark.parametrize("reads_ahead", [0, 1])
@pytest.mark.parametrize("as_integers", ["0", "1"])
@pytest.mark.parametrize(
    "groups", [[attention_group(16)], [attention_group(16), window_group(16, 128)]]
)
def test_stored_events_are_vllms_field_by_field(groups, as_integers, reads_ahead, monkeypatch):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", as_integers)

    def events(backend):
        settings = {
            "drafts": reads_ahead,
            "reads_ahead": reads_ahead,
            "max_num_batched_tokens": 256,
        }
        engine, router = routed(groups, backend=backend, **settings)
        router._apply = lambda event: None
        engine.add_encoder(cache_size=64)
        engine.serve(range(70), session_id="chat")
        engine.serve(range(100), cache_salt="tenant", mm_features=[image("cat", 20, 30)])
        engine.serve(range(40), lora_request=LoRARequest("adapter", 7, "unused"))
        engine.serve(range(70), xargs={"kv_cache_report_mode": "full"})
        return [it for it in router.events if it.block_hashes]

    assert events("kvtide") == events("default") != []


def test_a_state_is_announced_with_its_own_tokens_only():
    engine, router = routed(hybrid(16))
    request = engine.add("prefill", range(50), 1)
    engine.drain()
    attention, state = router.events
    assert (state.group_idx, state.token_ids) == (1, list(range(32, 48)))
    assert [state.parent_block_hash, *state.block_hashes] == attention.block_hashes[1:]
    assert len(attention.block_hashes) == len(request.block_hashes)
    assert router.index == cached_prefixes(engine.manager)


def test_a_prefix_is_announced_until_its_last_copy_goes():
    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"dedup": False}}
    engine, router = routed([attention_group(16)], additional_config=options)
    for name in "ab":
        engine.add(name, range(32), 1)
    engine.dispatch()
    first, second = (engine.manager.get_block_ids(name)[0][1] for name in "ab")
    engine.drain()
    for block, num_left in ((first, 2), (second, 1)):
        engine.manager.evict_blocks({block})
        engine.scheduler.publish_events()
        assert len(router.index) == num_left


def test_a_reset_is_published_without_waiting_for_a_step():
    engine, router = routed([attention_group(16)])
    engine.serve(range(40))
    assert router.index
    assert engine.scheduler.reset_prefix_cache()
    assert (router.index, router.seen["BlockRemoved"]) == (set(), 0)


def test_a_short_hash_is_removed_as_it_was_stored():
    engine, router = routed([attention_group(16)], prefix_caching_hash_algo="xxhash")
    engine._hasher, router._check_tokens = stock_hasher(16, "xxhash"), lambda event: None
    engine.serve(range(40))
    assert len(router.index) == 2
    engine.manager.evict_blocks(range(64))
    engine.scheduler.publish_events()
    assert not router.index


def test_with_events_off_nothing_is_recorded():
    engine = CheckedEngine("kvtide", 64)
    engine.serve(range(40))
    assert engine.manager.core.take_events() == []
