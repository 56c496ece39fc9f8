"""The order in which waiting requests get in, on vLLM's real scheduler with the checked worker."""

import random
from types import SimpleNamespace

import pytest
from vllm.v1.request import RequestStatus

from kvtide.vllm._admission.preemption import victim_for_urgent_request
from support.bare_scheduler import attention_group
from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation
from support.oracle.models import hybrid, window_group

MODELS = {
    "dense": None,
    "hybrid": hybrid(16),
    "window": [attention_group(16), window_group(16, 32)],
}
on_each_model = pytest.mark.parametrize("model", MODELS)
with_and_without_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
PRIORITY = {"scheduling_policy": "priority"}


def engine_for(num_blocks=1000, model="dense", is_async=False, options=None, **settings):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    sizes = {"max_model_len": min(16 * num_blocks, 4096), "max_num_batched_tokens": 256}
    settings = sizes | {"max_num_seqs": 16, "async_scheduling": is_async} | settings
    return CheckedEngine(
        "kvtide", num_blocks + 1, MODELS[model], additional_config=chosen, **settings
    )


def text(seed, num_tokens):
    return random.Random(seed).choices(range(1000), k=num_tokens)


def steps_until_admitted(engine, *names):
    for num_steps in range(2000):
        if engine.admitted_at.keys() >= set(names):
            return num_steps
        engine.step()
    raise AssertionError(f"{names} never got in")


def num_computed_by_draining(engine):
    total = 0
    while engine.scheduler.has_unfinished_requests():
        total += engine.step().total_num_scheduled_tokens
    return total


# Order


@pytest.mark.parametrize(
    ("settings", "order"),
    [
        ({}, ["warm", "short", "long"]),
        ({"options": {"admission": "stock"}}, ["long", "short", "warm"]),
        ({"options": {"max_wait_s": 0}}, ["long", "short", "warm"]),
        ({"cache_aware_admission_window": 1}, ["long", "short", "warm"]),
    ],
    ids=["adaptive", "stock", "no wait", "vLLM's window"],
)
def test_the_least_prefill_goes_first(settings, order):
    engine = engine_for(**settings)
    engine.serve(text(0, 3000))
    for name, prompt in [
        ("long", text(1, 3000)),
        ("short", text(2, 1500)),
        ("warm", text(0, 3100)),
    ]:
        engine.add(name, prompt, 1)
    engine.drain()
    assert list(engine.admitted_at)[1:] == order


def test_short_prompts_keep_their_order():
    engine, lengths = engine_for(max_num_batched_tokens=1024), [900, 30, 500, 7]
    for length in lengths:
        engine.add(str(length), text(length, length), 1)
    engine.drain()
    assert list(map(int, engine.admitted_at)) == lengths


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    engine = engine_for(max_num_seqs=1)
    engine.add("first", text(0, 100), 1)
    engine.add("long", text(1, 2500), 1)
    for index in range(2, 400):
        engine.add(str(index), text(index, 100), 1)
        engine.step()
    assert 5 < list(engine.admitted_at).index("long") < 390


# A request that does not fit yet


def with_a_large_request_that_does_not_fit(**settings):
    engine = engine_for(128, **settings)
    engine.add("running", text(0, 1100), 200)
    steps_until_admitted(engine, "running")
    engine.add("large", text(1, 1020), 1)
    return engine


@with_and_without_async
def test_small_requests_pass_one_that_does_not_fit_yet(is_async):
    engine = with_a_large_request_that_does_not_fit(is_async=is_async)
    for _ in range(30):
        engine.step()
    engine.add("medium", text(2, 600), 1)
    engine.add("small", text(3, 100), 1)
    assert steps_until_admitted(engine, "small") == 1
    engine.drain()
    assert list(engine.admitted_at) == ["running", "small", "large", "medium"]


def test_but_only_for_a_part_of_its_wait():
    engine = with_a_large_request_that_does_not_fit(options={"max_wait_s": 8})
    for _ in range(30):
        engine.step()
    engine.now += 2
    engine.add("small", text(3, 100), 1)
    engine.drain()
    assert list(engine.admitted_at) == ["running", "large", "small"]


# Priority


def test_nothing_passes_a_more_urgent_request():
    engine = with_a_large_request_that_does_not_fit(**PRIORITY)
    engine.add("small", text(3, 100), 1, priority=1)
    engine.drain()
    assert list(engine.admitted_at) == ["running", "large", "small"]


@with_and_without_async
@on_each_model
@pytest.mark.parametrize(
    "limit", [{"num_blocks": 140}, {"max_num_seqs": 4}], ids=["blocks", "slots"]
)
def test_an_urgent_request_preempts_to_get_in(model, is_async, limit):
    engine = engine_for(model=model, is_async=is_async, max_model_len=800, **limit, **PRIORITY)
    batch = [engine.add(str(it), text(it, 400), 60, priority=10 + it) for it in range(4)]
    for _ in range(14):
        engine.step()
    engine.add("urgent", text(9, 600), 4)
    assert steps_until_admitted(engine, "urgent") <= 6
    engine.drain()
    assert batch[0].num_preemptions == 0 < batch[-1].num_preemptions
    for request in batch:
        assert engine.answers[request.request_id] == continuation(request.prompt_token_ids, 60)


def urgent_request_without_a_slot():
    """Returns the scheduler, and the request that holds its only slot."""
    engine = engine_for(128, max_num_seqs=1, **PRIORITY)
    batch = engine.add("batch", text(0, 100), 30, priority=10)
    steps_until_admitted(engine, "batch")
    engine.add("urgent", text(1, 100), 1)
    return engine.scheduler, batch


def test_an_urgent_request_takes_only_one_slot():
    scheduler, batch = urgent_request_without_a_slot()
    assert victim_for_urgent_request(scheduler, scheduler.admission.core) is batch
    assert victim_for_urgent_request(scheduler, scheduler.admission.core) is None


def test_an_urgent_request_waits_for_deferred_frees_before_it_preempts():
    scheduler, batch = urgent_request_without_a_slot()
    scheduler.deferred_frees.append((0, []))
    assert victim_for_urgent_request(scheduler, scheduler.admission.core) is None
    scheduler.deferred_frees.clear()
    assert victim_for_urgent_request(scheduler, scheduler.admission.core) is batch


def test_it_preempts_nobody_if_that_would_not_make_room():
    engine = engine_for(128, **PRIORITY)
    engine.add("as urgent", text(0, 1200), 50)
    batch = engine.add("batch", text(1, 200), 30, priority=10)
    steps_until_admitted(engine, "batch")
    engine.add("urgent", text(2, 1200), 1)
    engine.drain()
    assert batch.num_preemptions == 0


def test_nor_for_blocks_that_the_victim_shares_with_a_request_that_stays():
    engine = engine_for(128, **PRIORITY)
    engine.add("as urgent", text(0, 1200), 50)
    batch = engine.add("batch", text(0, 1200) + text(1, 20), 30, priority=10)
    steps_until_admitted(engine, "batch")
    engine.add("urgent", text(2, 1200), 1)
    engine.drain()
    assert batch.num_preemptions == 0


def test_nor_if_it_fits_and_only_another_request_does_not():
    engine = engine_for(128, **PRIORITY)
    batch = engine.add("batch", text(0, 1100), 100, priority=10)
    steps_until_admitted(engine, "batch")
    engine.add("large", text(1, 1200), 1, priority=10)
    for index in range(20):
        engine.add(str(index), text(index, 10), 1)
        engine.step()
        engine.step()
    assert batch.num_preemptions == 0


def test_an_urgent_request_preempts_once_its_grammar_is_ready():
    engine = engine_for(max_num_seqs=1, **PRIORITY)
    batch = engine.add("batch", text(0, 100), 100, priority=10)
    engine.step()
    urgent = engine.add("urgent", text(1, 100), 1)
    urgent.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    urgent.structured_output_request = SimpleNamespace(grammar=None)
    engine.scheduler.deferred_waiting.add(urgent)
    engine.scheduler.schedule()
    assert batch.num_preemptions == 0
    urgent.structured_output_request.grammar = "ready"
    assert "urgent" in engine.scheduler.schedule().num_scheduled_tokens


def test_equally_urgent_requests_go_by_their_time_of_arrival():
    engine = engine_for(**PRIORITY)
    for time in (3, 1, 2):
        engine.add(str(time), text(time, 50), 1, arrival_time=time)
    engine.drain()
    assert list(engine.admitted_at) == ["1", "2", "3"]


def test_a_request_that_reaches_vllms_queue_unseen_is_served_while_another_is_skipped():
    engine = engine_for(**PRIORITY)
    engine.add("unseen", text(0, 50), 1, priority=1)
    engine.manager.core.dequeue("unseen")
    skipped = engine.add("skipped", text(1, 50), 1)
    skipped.num_stale_output_tokens, skipped.drop_stale_output = 1, False
    assert list(engine.step().num_scheduled_tokens) == ["unseen"]


# A prefix that is being computed


@with_and_without_async
@on_each_model
@pytest.mark.parametrize("chunk_cap", [0, 64])
@pytest.mark.parametrize("num_own", [0, 100], ids=["identical", "siblings"])
def test_a_shared_prefix_is_computed_once(model, is_async, chunk_cap, num_own):
    engine = engine_for(model=model, is_async=is_async, long_prefill_token_threshold=chunk_cap)
    for index in range(6):
        engine.add(str(index), text(9, 1000) + text(index, num_own), 1)
    assert num_computed_by_draining(engine) <= 1000 + 6 * (num_own + 64)
    assert engine.manager.admission.num_saved_tokens > 0 or not chunk_cap


@on_each_model
def test_if_the_first_is_aborted_the_next_carries_on(model):
    engine = engine_for(model=model, long_prefill_token_threshold=64)
    for name in ("first", "second"):
        engine.add(name, text(0, 1000), 1)
    for _ in range(5):
        engine.step()
    engine.scheduler.finish_requests("first", RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert engine.admitted_at["second"] == [5 * 64]


@pytest.mark.parametrize("value", [-1, float("nan"), 1e9, "600", True, None])
def test_a_wait_that_is_no_number_of_seconds_is_refused(value):
    with pytest.raises(ValueError, match='"max_wait_s" must be a number from 0 to 86400'):
        engine_for(options={"max_wait_s": value})
