"""`LLM(..., additional_config=...)` with a real model, in this process so tests can look in."""

import pytest
from vllm import LLM, SamplingParams

import kvtide.vllm
from kvtide.vllm import _hashing
from support.chat import MODEL
from support.reference_model import greedy_params


@pytest.fixture(scope="module")
def llm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        llm = LLM(
            MODEL,
            additional_config={
                "kv_cache_backend": "kvtide",
                "kv_cache_backend_config": {"eviction": "lru"},
            },
            max_model_len=176,
            num_gpu_blocks_override=12,
            max_num_seqs=4,
            max_num_batched_tokens=64,
            long_prefill_token_threshold=32,
            scheduling_policy="priority",
            async_scheduling=False,
        )
    yield llm
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def engine(llm):
    assert llm.reset_prefix_cache()
    return llm.llm_engine.engine_core.engine_core


def test_the_engine_schedules_and_hashes_through_kvtide(engine):
    assert type(engine.scheduler) is kvtide.vllm.Scheduler
    assert engine.request_block_hasher.__module__ == _hashing.__name__
    assert engine.vllm_config.cache_config.effective_attention_block_size == 16


def test_a_salt_and_a_reset_each_prevent_a_hit(llm, engine, reference):
    def cached_tokens(**salt):
        prompt = {"prompt_token_ids": reference.prompt(0, 40), **salt}
        (output,) = llm.generate(prompt, greedy_params(3), use_tqdm=False)
        reference.assert_output_agrees(output)
        return output.num_cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    assert [cached_tokens(cache_salt="tenant"), cached_tokens(cache_salt="tenant")] == [0, 32]
    assert llm.reset_prefix_cache()
    assert cached_tokens() == 0


def test_no_hash_outlives_sleep(llm, engine, reference):
    def cached_tokens():
        (output,) = llm.generate([reference.prompt(7, 50)], greedy_params(3), use_tqdm=False)
        reference.assert_output_agrees(output)
        return output.num_cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 48]
    llm.sleep()
    # A GPU gives the cache's memory up. vLLM's CPU worker does not.
    llm.collective_rpc(lambda worker: [it.zero_().numel() for it in worker.model_runner.kv_caches])
    llm.wake_up()
    assert [cached_tokens(), cached_tokens()] == [0, 48]


def test_requests_in_one_step_share_blocks_that_the_step_writes(llm, engine, reference):
    prompts = [reference.prompt(0, 16) + reference.prompt(start, 4) for start in (50, 60)]
    outputs = llm.generate(prompts, greedy_params(3), use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [0, 16]
    for output in outputs:
        reference.assert_output_agrees(output)


def test_tokens_are_right_after_a_chunk_is_withdrawn(llm, engine, reference):
    def add(name, prompt, priority):
        params = greedy_params(4)
        llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params, priority=priority)

    add("long", reference.prompt(0, 160), priority=9)
    (long,) = engine.scheduler.requests.values()
    outputs = []
    for start in (100, 120):
        add(str(start), reference.prompt(start, 15), priority=0)
        outputs += llm.llm_engine.step()
    while llm.llm_engine.has_unfinished_requests():
        outputs += llm.llm_engine.step()

    assert long.num_preemptions == 1
    finished = [output for output in outputs if output.finished]
    assert len(finished) == 3
    for output in finished:
        reference.assert_output_agrees(output)
    engine.scheduler.kv_cache_manager.check_integrity()


@pytest.mark.long
def test_repeats_are_merged_and_their_duplicates_reused_at_once(
    llm, engine, reference, monkeypatch
):
    """Four answers of five blocks each, in a pool of eleven, with no preemption."""
    monkeypatch.setattr(
        engine.scheduler, "_preempt_request", lambda *_, **__: pytest.fail("preempted")
    )
    manager = engine.scheduler.kv_cache_manager
    before = manager.num_merged_blocks
    outputs = llm.generate([reference.prompt(30, 14)] * 4, greedy_params(54), use_tqdm=False)
    for output in outputs:
        reference.assert_output_agrees(output)
    assert manager.num_merged_blocks - before == 3 * 4
    manager.check_integrity()


def test_sampling_follows_its_seed(llm):
    params = [SamplingParams(top_k=50, max_tokens=6, seed=seed) for seed in (1, 1, 2)]
    outputs = llm.generate(["Once upon a time"] * 3, params, use_tqdm=False)
    first, again, other = (output.outputs[0].token_ids for output in outputs)
    assert first == again != other
