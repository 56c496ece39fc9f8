"""What requests read and answer under vLLM's real scheduler."""

from queue import SimpleQueue

import pytest
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.request import RequestStatus

from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation
from support.oracle.models import hybrid


@pytest.mark.parametrize("backend", ["default", "kvtide"])
def test_a_waiting_requests_prefix_grows_as_another_computes_it(backend):
    engine = CheckedEngine(backend, 32, max_num_seqs=1, max_num_batched_tokens=32)
    engine.add("running", range(100), 9)
    waiting, prefixes = engine.add("waiting", range(96), 1), [0]
    for _ in range(4):
        engine.step()
        prefixes.append(engine.manager.extend_cached_prefix(waiting, prefixes[-1]))
    assert prefixes == [0, 32, 64, 80, 80]


def test_a_deferred_free_waits_for_the_step_in_flight():
    engine = CheckedEngine("kvtide", 9, async_scheduling=True, max_model_len=128)
    # vLLM sets this for connectors whose writes are not ordered with the steps.
    engine.scheduler.defer_block_free = True
    engine.add("aborted", range(40), 20)
    engine.step()
    engine.step()
    engine.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    assert engine.manager.block_pool.get_num_free_blocks() == 5
    engine.manager.check_integrity()
    engine.drain()
    assert engine.manager.block_pool.get_num_free_blocks() == 8


def recover_from_a_fault(engine, policy):
    """vLLM's own recovery, in an engine that has only what that needs."""
    parallel = engine.config.parallel_config
    parallel.fault_tolerance_config.request_failure_policy = policy
    core = EngineCoreProc.__new__(EngineCoreProc)
    vars(core).update(
        vllm_config=engine.config,
        scheduler=engine.scheduler,
        engine_index=0,
        model_executor=None,
        output_queue=SimpleQueue(),
        batch_queue=None,
    )
    core.ft_sentinel = EngineCoreSentinel(core, parallel)
    core.ft_sentinel.on_fault(RuntimeError("a rank has died"))


@pytest.mark.parametrize(
    ("policy", "has_ended"), [("fail", False), ("fail", True), ("recompute", False)]
)
@pytest.mark.parametrize(
    "groups", [None, hybrid(16, checkpoint_alignment=4)], ids=["dense", "hybrid"]
)
def test_nothing_hits_what_a_failed_step_never_wrote(groups, policy, has_ended):
    engine = CheckedEngine("kvtide", 64, groups, max_model_len=160)
    engine.add("failed", range(100), 1)
    engine.scheduler.schedule()
    if has_ended:
        engine.scheduler.finish_requests("failed", RequestStatus.FINISHED_ABORTED)
    recover_from_a_fault(engine, policy)
    engine.drain()
    first = 96 if policy == "recompute" else 0
    assert [engine.serve(range(100)) for _ in range(2)] == [first, 96]
    engine.manager.check_integrity()


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("groups", [None, hybrid(4)], ids=["dense", "hybrid"])
def test_a_streamed_input_replaces_the_last_token_of_each_turn(async_scheduling, groups):
    engine = CheckedEngine("kvtide", 64, groups, block_size=4, async_scheduling=async_scheduling)
    history = []
    # Answers end at each place in a block, its last slot among them.
    for length in (3, 4, 5, 6, 7):
        history += [9] * length
        engine.add("session", [9] * length, 5, resumable=True)
        engine.drain()
        assert engine.answers.pop("session") == continuation(history, 5)
        engine.add("reader", history + continuation(history, 5) + [1], 1)
        engine.drain()
        history += continuation(history, 4)
    assert engine.admitted_at["reader"][-1] > 32
