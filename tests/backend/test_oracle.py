"""Random traffic finds no fault in kvtide, and does find the faults that other caches have had."""

from collections import Counter

import pytest
from vllm.v1.core.block_pool import BlockPool

from support.oracle.memory import BadChunkError, WrongReadError
from support.oracle.traffic import MODELS, Traffic, random_engine
from support.vllm_releases import IS_0_35, take_columns_at_their_word

SIMPLE = {"drafts": 0, "kv_transfer_config": None, "scheduling_policy": "fcfs"}


@pytest.mark.parametrize("model", MODELS)
def test_random_traffic_reads_only_what_a_cold_run_would(model, pytestconfig):
    seen = Counter()
    for seed in range(pytestconfig.getoption("--oracle-seeds")):
        print("seed", seed)
        seen += Traffic(random_engine(model, seed)).run(500)
    assert seen["preemptions"] > 100
    assert seen["hits"] > 100 or "uncached" in model
    never_merges = "uncached" in model or model in ("states alone", "prompt and window")
    assert seen["merges"] == 0 if never_merges else seen["merges"] > 20
    assert seen["copies"] > 100 or "inside" not in model
    orders_checkpoints = model.startswith("hybrid") and "uncached" not in model and not IS_0_35
    assert seen["checkpoints"] > 50 or not orders_checkpoints


def never_split(scheduler):
    scheduler._mamba_block_aligned_split = lambda request, num_tokens, *hit: num_tokens


def split_only_prompts(scheduler):
    def split(request, num_tokens, *hit):
        is_replaying = request.num_computed_tokens + sum(hit) >= request.num_prompt_tokens
        return num_tokens if is_replaying else right_split(request, num_tokens, *hit)

    right_split, scheduler._mamba_block_aligned_split = scheduler._mamba_block_aligned_split, split


def run_with(bug, backend, checks_chunks):
    for seed in range(16):
        engine = random_engine("hybrid", seed, backend, **SIMPLE)
        bug(engine.scheduler)
        for layer in engine.worker.layers:
            layer.checks_chunks = checks_chunks
        if backend == "default":
            for group in engine.manager.coordinator.single_type_managers:
                take_columns_at_their_word(group)
        Traffic(engine).run(500)


@pytest.mark.parametrize("bug", [never_split, split_only_prompts])
def test_a_bad_split_is_caught_by_its_shape(bug):
    with pytest.raises(BadChunkError):
        run_with(bug, "kvtide", checks_chunks=True)


@pytest.mark.parametrize("bug", [never_split, split_only_prompts])
def test_a_bad_split_is_caught_by_its_state_where_a_column_is_taken_at_its_word(bug):
    with pytest.raises(WrongReadError, match="wrong state"):
        run_with(bug, "default", checks_chunks=False)


def test_that_cache_passes_with_the_right_split():
    """So the failures above are the split's."""
    run_with(lambda scheduler: None, "default", checks_chunks=False)


@pytest.mark.parametrize("bug", [never_split, split_only_prompts])
def test_a_bad_split_cannot_make_kvtide_publish_a_wrong_state(bug):
    run_with(bug, "kvtide", checks_chunks=False)


@pytest.mark.parametrize("model", ["dense", "states alone"])
def test_a_stale_hash_is_caught(model, monkeypatch):
    """kvtide's types cannot express one, so vLLM's pool stands in."""

    def forget_only_on_the_block(pool, block):
        block.reset_hash()
        return True

    monkeypatch.setattr(BlockPool, "_maybe_evict_cached_block", forget_only_on_the_block)
    with pytest.raises(WrongReadError):
        Traffic(random_engine(model, 1, "default", **SIMPLE)).run(500)
