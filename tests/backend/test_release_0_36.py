"""The scheduler's features that came with vLLM 0.36. Where vLLM is right, kvtide must match it."""

import pytest
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from support.bare_scheduler import attention_group, state_group
from support.oracle.connector import transfer_config
from support.oracle.engine import CheckedEngine
from support.oracle.memory import WrongReadError, continuation
from support.oracle.models import hybrid, window_group
from support.vllm_releases import needs_0_36

pytestmark = needs_0_36
on_both = pytest.mark.parametrize("backend", ["default", "kvtide"])


def engine_for(groups, backend="kvtide", num_blocks=64, **settings):
    settings = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "max_model_len": 128} | settings
    return CheckedEngine(backend, num_blocks, groups, block_size=16, **settings)


# Detached checkpoints


@on_both
def test_a_prompt_leaves_its_last_state_in_one_step_and_outside_its_table(backend):
    engine = engine_for(hybrid(16, checkpoint_alignment=4), backend, prefix_match_unit=4)
    engine.add("first", range(30), 2)
    step = engine.step()
    assert step.num_scheduled_tokens == {"first": 30}
    ((offset, block),) = step.mamba_prefill_checkpoints[1].values()
    assert offset == 28
    assert block not in engine.held_by("first")
    engine.drain()
    assert engine.serve(range(30), 3) == 28


def test_the_oracle_catches_a_checkpoint_that_the_worker_is_not_told_of():
    engine = engine_for(hybrid(16, checkpoint_alignment=16))
    take = engine.manager.take_mamba_prefill_checkpoints
    engine.manager.take_mamba_prefill_checkpoints = lambda: ({}, take()[1])
    engine.serve(range(40))
    with pytest.raises(WrongReadError, match="wrong state for position 32"):
        engine.serve(range(40))


@pytest.mark.parametrize("call_off", ["withdraw_unwritten", "free"])
def test_the_checkpoint_of_a_chunk_that_will_not_run_is_neither_found_nor_ordered(call_off):
    engine = engine_for([state_group(16, checkpoint_alignment=16)])
    manager, request = engine.manager, engine.add("request", range(40), 1)
    manager.allocate_slots(request, 40)
    assert manager.get_num_cached_tokens(request) == 32
    getattr(manager, call_off)(request)
    assert manager.get_num_cached_tokens(request) == 0
    assert manager.take_mamba_prefill_checkpoints() == ({}, [])
    manager.check_integrity()


@on_both
def test_a_checkpoint_computed_from_a_failed_load_is_not_found(backend):
    """vLLM evicts the request's table, which the checkpoint is not in."""
    groups = [state_group(16, checkpoint_alignment=16)]
    engine = engine_for(groups, backend, kv_transfer_config=transfer_config("fail"))
    engine.scheduler.connector.offers["loaded"] = (32, False)
    request = engine.add("loaded", range(70), 2)
    step = engine.scheduler.schedule()
    loaded = step.scheduled_new_reqs[0].block_ids[0][1]
    result = ModelRunnerOutput(req_ids=["loaded"], sampled_token_ids=[[0]])
    result.kv_connector_output = KVConnectorOutput(invalid_block_ids={loaded})
    engine.scheduler.update_from_output(step, result)
    assert request.is_finished()
    assert engine.manager.get_num_cached_tokens(request) == (64 if backend == "default" else 0)


@on_both
def test_a_retention_interval_is_refused_for_states(backend):
    with pytest.raises(ValueError, match=r"prefix.cache.retention.interval"):
        engine_for(hybrid(16), backend, prefix_cache_retention_interval=32)


# Windows that read and write in one launch


def twins_and_a_stranger(backend="kvtide"):
    engine = engine_for([attention_group(16), window_group(16, 4, same_step_hits=False)], backend)
    for name, start in (("writer", 0), ("reader", 0), ("stranger", 100)):
        engine.add(name, range(start, start + 18), 2)
    return engine


@on_both
def test_a_hit_on_this_steps_blocks_waits_and_holds_nobody_up(backend):
    engine = twins_and_a_stranger(backend)
    assert engine.step().num_scheduled_tokens.keys() == {"writer", "stranger"}
    engine.drain()
    assert engine.admitted_at["reader"] == [16]


def test_such_a_hit_waits_under_a_scheduler_that_does_not_ask():
    engine = twins_and_a_stranger()
    engine.manager.defers_hit = lambda blocks: False
    assert engine.step().num_scheduled_tokens.keys() == {"writer"}


# Aligned prefill chunks


def aligned_groups():
    return [attention_group(16), state_group(16, checkpoint_alignment=4, prefill_chunk_alignment=4)]


@pytest.mark.parametrize("limit", [5, 12, 20])
def test_aligned_chunks_finish_prompts_of_every_length(limit):
    engine = engine_for(aligned_groups(), max_num_batched_tokens=limit + 4)
    for length in range(1, 70):
        prompt, ends = [length] * length, []
        request = engine.add(name := str(length), prompt, 1)
        while not request.is_finished() and len(ends) < length:
            engine.step()
            ends.append(request.num_computed_tokens)
        assert engine.answers[name] == continuation(prompt, 1)
        assert all(end % 4 == 0 and end != length - 1 for end in ends[:-1])


def test_a_threshold_that_the_last_aligned_chunk_would_not_fit_is_refused():
    settings = {"drafts": 3, "reads_ahead": 3, "long_prefill_token_threshold": 5}
    with pytest.raises(ValueError, match=r"last 6 at once\. Raise --long-prefill-token-threshold"):
        engine_for(aligned_groups(), **settings)


# The data-parallel prefill hold


def test_the_prefill_hold_sees_the_backlog_that_it_sees_under_stock():
    def backlog(backend):
        engine = engine_for([attention_group(16)], backend, num_blocks=12)
        engine.serve(range(50))
        for start in (0, 100, 200):
            engine.add(str(start), range(start, start + 70), 1)
        # Not at the top, since 0.35 has no such module.
        from vllm.v1.core.sched.dp_prefill_hold import PrefillHold

        engine.scheduler.prefill_kv_stopped = True
        return list(PrefillHold(engine.scheduler)._prefill_queue([]))

    assert backlog("kvtide") == backlog("default") == [22, 70]
