"""Where kvtide differs from vLLM on purpose. Each test shows both, and so why."""

from contextlib import nullcontext

import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from support.bare_scheduler import attention_group, state_group, stock_hasher
from support.oracle.connector import CheckedConnector, transfer_config
from support.oracle.engine import CheckedEngine, StallError
from support.oracle.memory import WrongReadError, continuation
from support.oracle.models import hybrid, window_group
from support.vllm_releases import IS_0_35

pytestmark = pytest.mark.parametrize("backend", ["default", "kvtide"])


def only_stock_raises(backend, error, match):
    return pytest.raises(error, match=match) if backend == "default" else nullcontext()


def only_stock_0_35_raises(backend, error, match):
    """vLLM 0.36 has mended the fault."""
    return only_stock_raises(backend, error, match) if IS_0_35 else nullcontext()


def engine_for(backend, groups, num_blocks=64, budget=64, **settings):
    settings = {"max_num_batched_tokens": budget, "max_num_seqs": 4} | settings
    block_size = min(group.block_size for group in groups)
    return CheckedEngine(backend, num_blocks, groups, block_size=block_size, **settings)


# Wrong reads


def test_a_chunk_that_is_withdrawn_is_unpublished(backend):
    """The fourth chunk of `long` is scheduled, then loses its blocks to an urgent request."""
    engine = engine_for(
        backend,
        [attention_group(16)],
        num_blocks=12,
        budget=256,
        max_model_len=176,
        long_prefill_token_threshold=32,
        scheduling_policy="priority",
    )
    engine.add("long", range(160), 4, priority=9)
    for name, start in (("first", 1000), ("second", 2000)):
        engine.add(name, range(start, start + 15), 4, priority=0)
        engine.step()
    with only_stock_raises(backend, WrongReadError, "long read a wrong slot for position 96"):
        engine.drain()
        assert engine.admitted_at["long"] == [0, 96]
        assert engine.answers["long"] == continuation(range(160), 4)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_prompt_of_one_token_is_not_padded_with_drafts(backend, is_cached):
    groups = [attention_group(16), state_group(16 if is_cached else 64, 3, is_cached=is_cached)]
    engine = engine_for(
        backend, groups, drafts=3, max_model_len=64, enable_prefix_caching=is_cached
    )
    engine.add("decoding", range(8), 20)
    engine.step()
    engine.add("short", [7], 4)
    with only_stock_raises(backend, WrongReadError, "short read a wrong state for position 1"):
        engine.drain()


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("settings", [{"async_scheduling": True}, {"drafts": 3}])
def test_a_session_does_not_resume_from_a_state_that_ran_past_its_turn(
    backend, settings, is_cached
):
    state = state_group(4 if is_cached else 128, settings.get("drafts", 0), is_cached=is_cached)
    settings = settings | {"max_model_len": 128, "enable_prefix_caching": is_cached}
    engine, history = engine_for(backend, [attention_group(4), state], **settings), []
    # With drafts, vLLM's own assertion can come first: a turn has stopped inside an accepted run.
    error = AssertionError if "drafts" in settings else WrongReadError
    with only_stock_raises(backend, error, None):
        for length in (3, 4, 5, 6, 7, 8, 9):
            history += [9] * length
            answer = continuation(history, 6)
            answer = answer[: answer.index(answer[-1]) + 1]
            params = SamplingParams(max_tokens=20, stop_token_ids=answer[-1:])
            hasher = stock_hasher(4) if is_cached else None
            turn = Request(
                "session", [9] * length, params, None, block_hasher=hasher, resumable=True
            )
            engine.scheduler.add_request(turn)
            engine.drain()
            assert engine.answers.pop("session") == answer
            history += answer[:-1]
        assert (engine.serve([*history, 1]) > 32) == is_cached


def test_a_scratch_block_stays_where_the_worker_will_put_a_checkpoint(backend):
    """The worker still knows a moved block by its old column, and there it is the running state."""
    engine = engine_for(backend, hybrid(16, 1, checkpoint_alignment=16), budget=32, drafts=1)
    with only_stock_0_35_raises(backend, WrongReadError, "wrong state for position 64"):
        engine.serve(range(100))


def test_a_state_is_published_only_under_the_position_that_it_holds(backend):
    engine = engine_for(backend, hybrid(16))
    # As when an encoder's budget cuts short a chunk that counted on a checkpoint.
    chunks = iter([24, 12, 4])
    split = engine.scheduler._mamba_block_aligned_split
    engine.scheduler._mamba_block_aligned_split = lambda *args: next(chunks, None) or split(*args)
    for layer in engine.worker.layers:
        layer.checks_chunks = False
    engine.serve(range(40))
    with only_stock_raises(backend, WrongReadError, "wrong state for position 32"):
        assert engine.serve(range(40)) == 0


def test_a_block_is_not_copied_before_the_step_that_writes_it(backend):
    engine = engine_for(backend, hybrid(16, checkpoint_alignment=4), prefix_match_unit=4)
    engine.add("first", range(9), 2)
    engine.step()
    (attention,), _ = engine.manager.get_block_ids("first")
    engine.drain()
    engine.manager.evict_blocks({attention})
    # The state for 8 tokens is still there, and `writer` computes their keys again.
    engine.add("writer", range(21), 1).prefix_cache_hit_limit = 0
    engine.add("copier", [*range(16), 99], 1)
    with only_stock_0_35_raises(backend, WrongReadError, "copier read a wrong slot for position 0"):
        engine.drain()
        assert engine.admitted_at["copier"] == [8]


def test_a_load_that_failed_cannot_be_hit_until_it_is_computed(backend):
    settings = {"kv_transfer_config": transfer_config(), "long_prefill_token_threshold": 16}
    engine = engine_for(backend, [attention_group(16)], **settings)
    engine.scheduler.connector.offers["loaded"] = (64, False)
    request = engine.add("loaded", range(70), 2)
    step = engine.scheduler.schedule()
    third_block = step.scheduled_new_reqs[0].block_ids[0][2]
    result = ModelRunnerOutput(req_ids=["loaded"], sampled_token_ids=[[0]])
    result.kv_connector_output = KVConnectorOutput(invalid_block_ids={third_block})
    engine.scheduler.update_from_output(step, result)
    # vLLM 0.36 evicts the load and preempts the request.
    assert request.num_computed_tokens == (32 if IS_0_35 else 0)
    is_findable = backend == "default" and IS_0_35
    assert engine.manager.get_num_cached_tokens(request) == (64 if is_findable else 32)


def test_a_block_evicted_by_id_stays_evicted(backend):
    """An engine evicts what a failed step may have spoiled."""
    engine = engine_for(backend, hybrid(16))
    request = engine.add("request", range(40), 5)
    engine.step()
    state = engine.manager.get_block_ids("request")[1][1]
    engine.manager.evict_blocks({state})
    engine.manager.allocate_slots(request, 8)
    assert engine.is_cached(state) == (backend == "default")


# No progress


def test_a_lone_request_in_the_smallest_pool_waits_for_its_own_chunk(backend):
    engine = engine_for(backend, [state_group(16)], 3, budget=16, async_scheduling=True)
    request = engine.add("request", range(100), 40)
    with only_stock_raises(backend, StallError, None):
        engine.drain()
    assert (request.num_preemptions > 100) if backend == "default" else not request.num_preemptions


def test_a_lone_request_takes_a_shorter_hit_if_a_copy_would_not_fit(backend):
    engine = engine_for(backend, hybrid(16), 11, budget=128, max_model_len=128, prefix_match_unit=4)
    engine.serve(range(30))
    assert engine.serve(range(30)) == 28
    with only_stock_raises(backend, StallError, None):
        assert engine.serve(range(127)) == 16


def test_a_window_in_the_smallest_pool_leaves_room_for_the_drafters_slots(backend):
    settings = {"drafts": 3, "reads_ahead": 1, "max_model_len": 128}
    engine = engine_for(backend, [window_group(4, 4)], 6, budget=13, **settings)
    with only_stock_raises(backend, StallError, None):
        engine.serve(range(100))


def test_a_boundary_among_the_tokens_that_a_drafter_reads_ahead_is_passed(backend):
    engine = engine_for(backend, hybrid(16, 3), budget=15, drafts=3, reads_ahead=3)
    with only_stock_raises(backend, StallError, None):
        engine.serve(range(33))


def test_a_prefill_is_admitted_only_if_its_next_state_fits_too(backend):
    engine = engine_for(backend, hybrid(16), 19, budget=17, max_model_len=192)
    engine.add("decoding", range(1000, 1129), 14)
    while not engine.answers:
        engine.step()
    request = engine.add("prefill", range(100), 1)
    engine.drain()
    assert bool(request.num_preemptions) == (backend == "default")


def test_the_block_that_a_state_is_loaded_into_is_counted(backend):
    settings = {"max_model_len": 96, "kv_transfer_config": transfer_config()}
    engine = engine_for(backend, hybrid(16), 9, **settings)
    engine.add("decoding", range(1000, 1002), 10)
    engine.step()
    engine.scheduler.connector.offers["loaded"] = (64, False)
    engine.add("loaded", range(70), 1)
    with only_stock_0_35_raises(backend, ValueError, "Cannot get 1 free blocks"):
        engine.drain()


# Lost hits


def test_chunks_end_on_the_states_boundaries_and_not_the_smallest_blocks(backend):
    settings = {"budget": 100, "prefix_cache_retention_interval": None}
    engine = engine_for(backend, [attention_group(16), state_group(64)], **settings)
    for layer in engine.worker.layers:
        layer.checks_chunks = backend == "kvtide"
    engine.serve(range(200))
    assert engine.serve([*range(130), *range(10)]) == (0 if backend == "default" else 128)


def test_a_block_that_was_evicted_by_id_is_reused_before_a_cached_one(backend):
    engine = engine_for(backend, [attention_group(16)], 4, max_model_len=48)
    engine.serve(range(16))
    engine.add("spoiled", range(100, 132), 2)
    engine.step()
    (spoiled,) = engine.manager.get_block_ids("spoiled")
    engine.scheduler.finish_requests("spoiled", RequestStatus.FINISHED_ABORTED)
    engine.manager.evict_blocks(set(spoiled))
    engine.serve(range(200, 215))
    assert engine.serve(range(17)) == (0 if backend == "default" else 16)


def test_a_local_hit_does_not_count_on_a_connector_for_its_state(backend, monkeypatch):
    """So it need not be taken back when the connector has nothing. The load is longer for it."""
    monkeypatch.setattr(CheckedConnector, "supports_divergent_local_hybrid_hits", True)
    engine = engine_for(backend, hybrid(16), budget=128, kv_transfer_config=transfer_config())
    engine.serve(range(70))
    engine.scheduler.connector.offers["loaded"] = (64, False)
    engine.add("loaded", [*range(40), *range(30)], 1)
    engine.scheduler.schedule()
    ((_, _, start, end, _),) = engine.scheduler.connector.loads
    assert (start, end) == (32 if backend == "default" else 0, 64)


def test_a_resumed_request_keeps_the_checkpoint_at_its_prompts_end(backend):
    engine = engine_for(backend, hybrid(16, checkpoint_alignment=16))
    request = engine.add("resumed", range(32), 9)
    while request.num_output_tokens < 3:
        engine.step()
    engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    # From 0.36 both save the state that a repeat of the prompt would need.
    on_0_35 = 0 if backend == "default" else 32
    assert engine.serve(range(40)) == (on_0_35 if IS_0_35 else 16)


def test_a_deferred_free_evicts_in_the_same_order_as_any_other(backend):
    def first_evicted_group(is_deferred):
        engine = engine_for(backend, [attention_group(16)] * 2, 4, max_model_len=32)
        request = engine.add("request", range(16), 2)
        engine.step()
        rows, manager = engine.manager.get_block_ids("request"), engine.manager
        if is_deferred:
            manager.block_pool.free_blocks(reversed(manager.pop_blocks_for_free(request)))
        engine.scheduler.finish_requests("request", RequestStatus.FINISHED_ABORTED)
        engine.serve([7])
        return [engine.is_cached(block) for (block,) in rows].index(False)

    assert (first_evicted_group(True) == first_evicted_group(False)) == (backend == "kvtide")


# Wasted work


def test_a_hits_copy_is_neither_zeroed_nor_cached_beside_its_source(backend):
    engine = engine_for(backend, hybrid(16), prefix_match_unit=4)
    engine.serve(range(9))
    engine.add("repeat", range(9), 2)
    step = engine.step()
    (copy,), _ = engine.manager.get_block_ids("repeat")
    is_zeroed = copy in (step.new_block_ids_to_zero or ())
    assert is_zeroed == engine.is_cached(copy) == (backend == "default")


def test_a_state_that_is_no_longer_cached_is_not_copied(backend):
    engine = engine_for(backend, hybrid(16), prefix_match_unit=4)
    engine.add("request", range(9), 2)
    engine.step()
    engine.manager.evict_blocks(set(engine.manager.get_block_ids("request")[1]))
    assert bool(engine.step().kv_cache_block_copies) == (backend == "default")
