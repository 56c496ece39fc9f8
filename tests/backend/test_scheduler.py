"""What requests read and answer under vLLM's real scheduler."""

import random
from types import SimpleNamespace

import pytest
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.request import RequestStatus

from checked_engine import CheckedEngine, WrongReadError, continuation

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


def withdraw_a_chunk(backend):
    """The fourth chunk of `long` is scheduled, then loses its blocks to an urgent request."""
    engine = CheckedEngine(
        backend,
        12,
        max_model_len=176,
        long_prefill_token_threshold=32,
        scheduling_policy="priority",
    )
    engine.add("long", range(160), 4, priority=9)
    for name, start in (("first", 1000), ("second", 2000)):
        engine.add(name, range(start, start + 15), 4, priority=0)
        engine.step()
    return engine


def test_a_withdrawn_chunk_is_never_found():
    engine = withdraw_a_chunk("kvtide")
    engine.drain()
    assert engine.admitted_at["long"] == [0, 96]
    assert engine.answers["long"] == continuation(range(160), 4)


def test_stock_finds_the_withdrawn_chunk():
    """Shows that the situation above has teeth."""
    engine = withdraw_a_chunk("default")
    with pytest.raises(WrongReadError, match="long read a wrong slot for position 96"):
        engine.drain()
    assert engine.admitted_at["long"] == [0, 112]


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


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_forced_reset_recomputes_and_loses_no_token(async_scheduling):
    engine = CheckedEngine("kvtide", 32, async_scheduling=async_scheduling)
    engine.add("request", range(40), 20)
    for _ in range(5):
        engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert engine.admitted_at["request"] == [0, 0]
    assert engine.answers["request"] == continuation(range(40), 20)


def test_recovery_from_a_failed_step_evicts_what_it_touched():
    engine = CheckedEngine("kvtide", 32, long_prefill_token_threshold=32)
    request = engine.add("failed", range(100), 1)
    engine.add("other", range(1000, 1100), 1)
    engine.step()
    engine.scheduler.schedule()
    assert engine.manager.get_num_cached_tokens(request) == 64
    EngineCoreSentinel._clear_contaminated_blocks(SimpleNamespace(engine=engine))
    assert engine.manager.get_num_cached_tokens(request) == 32


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_streamed_input_replaces_the_last_token_of_each_turn(async_scheduling):
    engine = CheckedEngine("kvtide", 64, block_size=4, async_scheduling=async_scheduling)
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


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"async_scheduling": True},
        {"speculative_config": NGRAM},
        {"pipeline_parallel_size": 2, "async_scheduling": True, "pp_microbatch_min_tokens": 8},
        {"enable_prefix_caching": False},
    ],
    ids=["plain", "async", "drafts", "pipeline", "uncached"],
)
def test_random_traffic_in_a_small_pool(policy, settings):
    rng = random.Random(0)
    engine = CheckedEngine(
        "kvtide",
        20,
        block_size=4,
        max_model_len=64,
        max_num_seqs=8,
        max_num_batched_tokens=24,
        long_prefill_token_threshold=9,
        scheduling_policy=policy,
        **settings,
    )
    requests, aborted = {}, set()
    for index in range(2500):
        if len(engine.scheduler.requests) < 6 and rng.random() < 0.4:
            recent = [list(r.all_token_ids) for r in list(requests.values())[-4:]]
            prefix = rng.choice([[], *recent])[: rng.randrange(32)]
            prompt = prefix + rng.choices(range(3), k=rng.randint(1, 16))
            name, priority = str(index), rng.randrange(4)
            requests[name] = engine.add(name, prompt, rng.randint(1, 16), priority=priority)
        if engine.scheduler.requests and rng.random() < 0.03:
            aborted.add(name := rng.choice(list(engine.scheduler.requests)))
            engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        if rng.random() < 0.01:
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        if rng.random() < 0.03:
            engine.manager.evict_blocks({rng.randrange(20)})
        engine.step()
        engine.manager.check_integrity()
    engine.drain()

    for name in requests.keys() - aborted:
        request = requests[name]
        assert engine.answers[name] == continuation(request.prompt_token_ids, request.max_tokens)
    assert engine.manager.usage == 0
    assert sum(request.num_preemptions for request in requests.values()) > 100
    assert any(map(any, engine.admitted_at.values())) == engine.manager.enable_caching
