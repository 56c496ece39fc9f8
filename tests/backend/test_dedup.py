"""One copy of each prefix under vLLM's scheduler. The oracle checks every read on the way."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import RequestStatus

from kvtide._core.messages import RowPatch
from kvtide.vllm import _install
from kvtide.vllm._cache import remaps
from support.bare_scheduler import attention_group
from support.oracle.connector import transfer_config
from support.oracle.engine import CheckedEngine, image
from support.oracle.memory import WrongReadError, continuation
from support.oracle.models import hybrid, prompt_and_window_group, window_group
from support.oracle.traffic import Traffic, random_engine

NO_DEDUP = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"dedup": False}}


def sixteen_repeats(backend, num_blocks, **settings):
    """The most blocks held at once, and the preemptions."""
    engine = CheckedEngine(backend, num_blocks, max_model_len=2048, **settings)
    requests = [engine.add(str(index), range(1000), 1000) for index in range(16)]
    peak = 0
    while engine.scheduler.requests:
        engine.step()
        peak = max(peak, engine.num_held_blocks)
    answer = continuation(range(1000), 1000)
    assert all(engine.answers[request.request_id] == answer for request in requests)
    return peak, sum(request.num_preemptions for request in requests)


@pytest.mark.parametrize(("async_scheduling", "peak"), [(False, 140), (True, 155)])
def test_sixteen_repeats_hold_little_more_than_one(async_scheduling, peak):
    assert sixteen_repeats("kvtide", 174, async_scheduling=async_scheduling) == (peak, 0)


def test_without_merging_they_hold_a_copy_each_or_are_preempted():
    assert sixteen_repeats("kvtide", 2000, additional_config=NO_DEDUP) == (1070, 0)
    assert sixteen_repeats("default", 174)[1] > 0


def twins(groups=None, num_blocks=64, first=None, second=None, **settings):
    """Two requests that start together, and fill their first block as they decode."""
    engine = CheckedEngine("kvtide", num_blocks, groups, **settings)
    for name, fields in (("first", first), ("second", second)):
        engine.add(name, range(15), 40, **fields or {})
    return engine


def first_blocks(engine):
    return [engine.manager.get_block_ids(name)[0][0] for name in ("first", "second")]


def step_until_remap(engine):
    for _ in range(10):
        step = engine.dispatch()
        if remaps.to_apply(step):
            return step
        engine.settle_one_if_full()
    raise AssertionError("nothing was remapped")


def test_a_merge_waits_for_the_write_and_the_release_for_the_remap():
    engine = twins(async_scheduling=True)
    engine.step()
    # The step that fills both blocks, the one that publishes them, and one that overtakes it.
    for _ in range(3):
        assert not remaps.to_apply(engine.step())
    canonical, duplicate = first_blocks(engine)
    assert remaps.to_apply(engine.dispatch()) == [("second", 0, 0, [canonical])]
    assert first_blocks(engine) == [canonical, canonical] != [canonical, duplicate]
    held = [engine.num_held_blocks]
    for _ in range(2):
        engine.settle()
        held.append(engine.num_held_blocks)
    assert (held, engine.manager.num_merged_blocks) == ([4, 4, 3], 1)


def test_prefills_that_overlap_are_remapped_in_one_write():
    engine = CheckedEngine("kvtide", 64)
    engine.add("first", range(100), 5)
    engine.add("second", range(100), 5).prefix_cache_hit_limit = 0
    ((name, group, column, blocks),) = remaps.to_apply(step_until_remap(engine))
    assert (name, group, column) == ("second", 0, 0)
    assert blocks == engine.manager.get_block_ids("first")[0][:6]


def test_an_older_copy_that_no_request_holds_is_dropped_with_no_remap():
    engine = CheckedEngine("kvtide", 64)
    engine.serve(range(15), 40)
    engine.serve(range(15), 40)
    assert sum(map(engine.is_cached, range(64))) == 3
    assert engine.manager.num_merged_blocks == 0


@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        ("cache_salt", "one", "other"),
        ("lora_request", LoRARequest("one", 1, "one"), LoRARequest("other", 2, "other")),
        ("mm_features", [image("one", 2, 4)], [image("other", 2, 4)]),
    ],
)
@pytest.mark.parametrize("is_same", [True, False])
def test_only_the_same_whole_key_is_merged(field, one, other, is_same):
    engine = twins(first={field: one}, second={field: one if is_same else other})
    engine.add_encoder(cache_size=8)
    engine.drain()
    assert engine.manager.num_merged_blocks == (3 if is_same else 0)


def test_a_request_that_skips_the_cache_keeps_its_own_blocks():
    engine = twins()
    engine.scheduler.requests["second"].sampling_params.skip_reading_prefix_cache = True
    engine.drain()
    assert engine.manager.num_merged_blocks == 0


@pytest.mark.parametrize(
    ("groups", "merged_groups"),
    [
        (hybrid(16), {0}),
        ([attention_group(16), window_group(16, 40)], {0, 1}),
        ([prompt_and_window_group(16, 40)], set()),
    ],
    ids=["state", "window", "prompt and window"],
)
def test_states_and_blocks_that_depend_on_the_prompts_end_are_never_merged(groups, merged_groups):
    engine = twins(groups, prefix_cache_retention_interval=None)
    steps = [engine.step() for _ in range(40)]
    assert {remap[1] for step in steps for remap in remaps.to_apply(step)} == merged_groups


def test_a_copy_stays_if_a_prompt_that_ends_inside_it_would_lose_its_hit():
    engine = CheckedEngine("kvtide", 64, hybrid(16), prefix_match_unit=4)
    longer = [*range(5), *continuation(range(5), 4)]
    engine.add("first", range(5), 40)
    engine.add("second", longer, 40).prefix_cache_hit_limit = 0
    engine.drain()
    assert engine.manager.num_merged_blocks > 0
    assert engine.serve([*range(4), 99]) == 4
    assert engine.serve([*longer, 99]) == 8


def interrupt(engine, way):
    scheduler = engine.scheduler
    if way.startswith("abort"):
        scheduler.finish_requests(way.split()[1], RequestStatus.FINISHED_ABORTED)
    elif way == "preempt":
        scheduler._preempt_request(scheduler.running.pop(), timestamp=0)
    elif way == "reset":
        assert scheduler.reset_prefix_cache(reset_running_requests=True)
    else:
        engine.manager.evict_blocks(range(64))


@pytest.mark.parametrize("way", ["abort first", "abort second", "preempt", "reset", "evict"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_an_interruption_between_a_remap_and_its_commit_leaks_nothing(way, async_scheduling):
    engine = twins(async_scheduling=async_scheduling)
    step_until_remap(engine)
    interrupt(engine, way)
    engine.manager.check_integrity()
    engine.settle()
    engine.drain()
    engine.manager.check_integrity()
    assert engine.num_held_blocks == 0
    for name in {"first", "second"} - set(way.split()):
        assert engine.answers[name] == continuation(range(15), 40)


def test_a_step_that_was_never_answered_releases_nothing():
    engine = twins()
    step = step_until_remap(engine)
    del step.kvtide
    engine.settle()
    engine.step()
    assert (engine.num_held_blocks, engine.manager.num_merged_blocks) == (4, 0)


def test_a_session_is_remapped_only_once_the_worker_has_its_row_again():
    engine = CheckedEngine("kvtide", 64)
    engine.add("first", range(15), 40)
    engine.add("second", range(15), 2, resumable=True)
    engine.step()
    engine.step()
    assert not remaps.to_apply(engine.step())
    engine.add("second", [5, 6], 9, resumable=True)
    step = engine.step()
    assert [new.req_id for new in step.scheduled_new_reqs] == ["second"]
    assert not remaps.to_apply(step)
    assert [remap[0] for remap in remaps.to_apply(engine.step())] == ["second"]
    engine.drain()


def test_a_pause_does_not_stop_merges():
    engine = twins()
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.drain()
    assert engine.manager.num_merged_blocks == 3


# The oracle must notice the wrong order.


def test_freeing_with_no_remap_is_caught(monkeypatch):
    monkeypatch.setattr(remaps, "to_apply", lambda output: [])
    with pytest.raises(WrongReadError, match="second read a wrong slot for position 0"):
        twins().drain()


def test_freeing_before_the_remap_has_been_made_is_caught():
    engine = random_engine("dense", 0, async_scheduling=True, kv_transfer_config=None)

    def send_and_release(output, step_id):
        send(output, step_id)
        if remaps.to_apply(output):
            engine.manager.core.ack(step_id)

    send, engine.manager.send_remaps_with = engine.manager.send_remaps_with, send_and_release
    with pytest.raises(AssertionError, match=r"released .* under a step in flight"):
        Traffic(engine).run(2000)


# Where it is turned off


def test_an_unknown_connector_turns_dedup_off_and_says_why():
    engine = twins(kv_transfer_config=transfer_config())
    engine.drain()
    assert engine.manager.num_merged_blocks == 0
    assert "CheckedConnector may use a running" in engine.manager.why_no_dedup


def test_a_worker_that_cannot_remap_turns_dedup_off_and_says_why():
    class OtherRunner:
        pass

    engine = twins()
    worker = SimpleNamespace(model_runner=OtherRunner())
    executor = Mock(collective_rpc=lambda call, args: [None, call(worker, *args)])
    _install._on_scheduler(Mock(model_executor=executor), engine.scheduler)
    engine.drain()
    assert engine.manager.num_merged_blocks == 0
    assert "the workers run OtherRunner" in engine.manager.why_no_dedup


def test_a_remap_that_could_overlap_the_steps_own_writes_is_an_error():
    tables = SimpleNamespace(num_blocks=SimpleNamespace(np={(0, 7): 2}))
    runner = SimpleNamespace(
        block_tables=tables, req_states=SimpleNamespace(req_id_to_index={"a": 7})
    )
    output = SchedulerOutput.make_empty()
    remaps.attach(output, remaps.StepMetadata(1, [RowPatch("a", 0, 1, [8, 9])]))
    with pytest.raises(RuntimeError, match="would remap blocks that 'a' does not have yet"):
        remaps.update_requests(runner, pytest.fail, output)
