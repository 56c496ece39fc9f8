"""Engines that sleep and wake by themselves, on simulated GPUs under vLLM's own engine loop."""

import inspect
import random
import threading
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
from vllm.v1.engine import EngineCoreRequestType, EngineHealthState, FinishReason
from vllm.v1.engine.core import EngineShutdownState
from vllm.v1.worker import gpu_worker

from kvtide._elastic import waiting
from kvtide._elastic.client import DeviceClient, SharingOptions
from kvtide._native import Account
from kvtide.cli._engines import read_engines
from kvtide.vllm._elastic.worker import WorkerHooks
from support.bare_scheduler import engine_config
from support.simulated_engine import GIB, MIB, Gpu, Model, simulation

# It takes 9 GiB awake, of which 1 GiB stays while it sleeps. Its `min` is 256 MiB more.
MODEL = Model(6 * GIB, 2 * GIB, GIB, block_bytes=32 * MIB, extent_size=4, max_model_len=112)
MIN = 256 * MIB


@pytest.fixture
def world(ledger):
    with simulation() as it:
        yield it


def start(world, names, gibibytes, sleep_after_s=600, **options):
    gpu = Gpu("gpu", int(gibibytes * GIB))
    return [world.start(it, [gpu], MODEL, sleep_after_s=sleep_after_s, **options) for it in names]


def status(key="state"):
    return {it.name: getattr(it, key) for it in read_engines()[0]}


def awake():
    return {name for name, state in status().items() if state != "asleep"}


def wait_for(world, engine, name, seconds=60):
    deadline = world.now + seconds
    while name not in engine.last_outputs:
        assert world.now < deadline, status()
        world.step()
    return engine.last_outputs[name]


def serve(world, engine, token=0):
    """Returns the length of the request's hit."""
    name = engine.send([token] * 65)
    assert wait_for(world, engine, name).finish_reason == FinishReason.LENGTH
    return engine.hits[name]


def test_an_idle_engine_sleeps_lends_its_room_and_wakes_for_a_request(world):
    (engine,) = start(world, "a", 12, sleep_after_s=30)
    assert [serve(world, engine), serve(world, engine)] == [0, 64]
    world.run(29)
    assert status() == {"a": "idle"}
    world.run(2)
    assert (status(), status("mapped_bytes")) == ({"a": "asleep"}, {"a": 0})
    neighbour = Account("gpu", "default", "neighbour", None)
    assert neighbour.max_charge() == 11 * GIB

    assert [serve(world, engine), serve(world, engine)] == [0, 64]
    assert status()["a"] == "busy"
    assert status("wake_seconds")["a"] is not None
    assert neighbour.max_charge() <= 3 * GIB - MIN
    engine.scheduler.kv_cache_manager.check_integrity()


def test_room_comes_from_free_memory_then_caches_and_then_the_longest_idle(world):
    a, b, c = start(world, "abc", 21)
    assert awake() == {"a", "b"}
    for engine in (b, a):
        serve(world, engine)
        world.run(2)
        threading.Event().wait(0.003)  # The ledger's clock is real.
    serve(world, c)
    assert awake() == {"a", "c"}
    assert serve(world, a) == 64, "free memory was enough for the rest"

    c.kill()
    world.engines.remove(c)
    for token in range(1, 80):
        serve(world, a, token)
    assert status("mapped_bytes")["a"] > 9 * GIB
    serve(world, b)
    assert awake() == {"a", "b"}
    assert MIN < status("mapped_bytes")["a"] < 3 * GIB


def test_wake_ups_are_served_in_the_order_of_their_requests(world):
    engines = start(world, "abcde", 14)
    order = [engines[it] for it in (3, 1, 4, 2)]
    serve(world, engines[0])
    names = []
    for engine in order:
        names.append(engine.send([0] * 5))
        world.run(0.1)
    for engine, name in zip(order, names, strict=True):
        wait_for(world, engine, name)
    times = [it.first_outputs[name][0] for it, name in zip(order, names, strict=True)]
    assert times == sorted(times)


def test_engines_that_are_never_idle_take_turns_and_lose_no_request(world):
    engines, sent = start(world, "ab", 11), []
    for _ in range(120):
        sent += [(it, it.send([0] * 5, 40), world.now) for it in engines]
        world.run(0.5)
    for engine, name, arrival in sent:
        assert wait_for(world, engine, name).finish_reason == FinishReason.LENGTH
        assert engine.first_outputs[name][0] - arrival < 16


def test_a_small_engine_stays_awake_if_a_large_one_must_sleep_anyway(world):
    gpu, small_model = Gpu("gpu", 15 * GIB), replace(MODEL, weight_bytes=0)
    models = {"small": small_model, "a": MODEL, "b": MODEL}
    engines = [world.start(name, [gpu], it, sleep_after_s=600) for name, it in models.items()]
    for engine in engines:
        serve(world, engine)
        world.run(2)
        threading.Event().wait(0.003)  # The ledger's clock is real.
    assert awake() == {"small", "b"}


def test_a_busy_engines_turn_ends_though_the_waiting_one_looks_away_at_times(world):
    """It does whenever a step of the busy engine is so long that the engine counts as stalled."""
    a, b = start(world, "ab", 11)
    serve(world, a)
    name, start_time = b.send([0] * 5), world.now
    while name not in b.last_outputs:
        assert world.now < start_time + 20
        for _ in range(8):
            a.send([0] * 5, 40)
            world.run(0.5)
        with patch.object(DeviceClient, "can_wake", lambda _: False):
            world.run(0.3)


def test_a_request_behind_a_long_drain_fails_in_time(world):
    gpu, model = Gpu("gpu", 12 * GIB), replace(MODEL, block_bytes=MIB, max_model_len=4096)
    a = world.start("a", [gpu], model, sleep_after_s=600, max_wait_s=20)
    b = world.start("b", [gpu], model, sleep_after_s=600)
    running = a.send([0] * 5, 3000)
    world.run(1)
    waking = b.send([0] * 5)
    world.run(12)
    name, start_time = a.send([0] * 5), world.now
    assert wait_for(world, a, name).error.retryable
    assert 20 <= world.now - start_time < 21
    assert wait_for(world, a, running).finish_reason == FinishReason.LENGTH
    assert wait_for(world, b, waking).finish_reason == FinishReason.LENGTH


def test_an_engine_whose_room_another_program_has_taken_waits_and_lives(world):
    gpu = Gpu("gpu", 14 * GIB)
    large = world.start("l", [gpu], MODEL, sleep_after_s=1, max_wait_s=20)
    small = world.start("s", [gpu], replace(MODEL, weight_bytes=0), sleep_after_s=1)
    world.run(2)
    gpu.take("a training job", 6 * GIB)
    name, start_time = large.send([0] * 5), world.now
    world.run(1)
    serve(world, small)
    assert world.now - start_time < 5
    assert wait_for(world, large, name).error.retryable
    gpu.take("a training job", 0)
    serve(world, large)


def test_a_neighbours_activations_do_not_fail_a_sleep(ledger):
    hooks = WorkerHooks(None)
    hooks.client = DeviceClient("a", SharingOptions(), "gpu", GIB)
    hooks.sleep(Mock(side_effect=AssertionError(message := "Memory usage increased")))
    assert message in inspect.getsource(gpu_worker.Worker.sleep)
    with pytest.raises(AssertionError, match="another"):
        hooks.sleep(Mock(side_effect=AssertionError("another")))


def test_a_sleep_of_level_0_only_pauses_an_engine_that_slept_by_itself(world):
    (engine,) = start(world, "a", 12, sleep_after_s=1)
    world.run(2)
    world.call(engine, "sleep", 0, "abort")
    assert world.call(engine, "wake_up", ["scheduling"]) is True
    serve(world, engine)


def test_engines_on_overlapping_gpus_never_wait_for_each_other(world):
    gpus, rng = [Gpu(f"gpu {it}", 13 * GIB) for it in range(3)], random.Random(0)
    places = [(0, 1), (1, 2), (2, 0), (1,), (0, 2)]
    engines = [
        world.start(str(index), [gpus[it] for it in place], MODEL, sleep_after_s=2)
        for index, place in enumerate(places)
    ]
    sent = []
    for _ in range(30):
        sent += [(it, it.send([0] * 40, 8)) for it in rng.sample(engines, rng.randint(1, 3))]
        world.run(rng.choice([0.02, 0.1, 3]))
    for engine, name in sent:
        assert wait_for(world, engine, name).finish_reason == FinishReason.LENGTH


def test_a_request_that_gets_no_room_fails_in_time_and_holds_nobody_up(world):
    gpu = Gpu("gpu", 14 * GIB)
    large, paused = (world.start(it, [gpu], MODEL, sleep_after_s=1, max_wait_s=20) for it in "lp")
    small = world.start("s", [gpu], replace(MODEL, weight_bytes=0), sleep_after_s=1)
    serve(world, paused)
    world.call(paused, "pause_generation", "keep", False)
    world.run(2)
    name, start_time = large.send([0] * 5), world.now
    world.run(1)
    serve(world, small)
    assert world.now - start_time < 5
    error = wait_for(world, large, name).error
    assert 20 <= world.now - start_time < 21
    assert error.retryable
    assert "got no room to wake within 20 s" in error.message

    world.call(paused, "resume_scheduler")
    serve(world, large)


def test_an_engine_that_would_keep_a_sleeper_from_ever_waking_is_refused(world):
    (sleeper,) = start(world, "a", 14, sleep_after_s=1)
    world.run(2)
    with pytest.raises(ValueError, match=r"gpu has 0 B for KV memory: 14\.00 GiB less 18"):
        world.start("b", [sleeper.workers[0].gpu], MODEL)
    assert list(status()) == ["a"]


def test_an_aborted_request_takes_its_engine_out_of_the_queue(world):
    a, b = start(world, "ab", 11)
    serve(world, a)
    name = b.send([0] * 5)
    world.run(0.2)
    b.core.input_queue.put((EngineCoreRequestType.ABORT, [name]))
    world.run(20)
    assert awake() == {"a"}


@pytest.mark.parametrize("sleep_after_s", [None, 5])
@pytest.mark.parametrize("seconds_before", [0, 10])
def test_an_engine_put_to_sleep_by_hand_stays_asleep(world, sleep_after_s, seconds_before):
    (engine,) = start(world, "a", 12, sleep_after_s)
    serve(world, engine)
    world.run(seconds_before)
    assert world.call(engine, "sleep", 1, "abort") is None
    name = engine.send([0] * 65)
    world.call(engine, "resume_scheduler")
    world.run(20)
    assert (status(), engine.workers[0].extents) == ({"a": "asleep"}, set())
    assert world.call(engine, "is_sleeping") is True
    is_lent = Account("gpu", "default", "neighbour", None).max_charge() == 11 * GIB
    assert is_lent == (sleep_after_s is not None)

    assert world.call(engine, "wake_up", None) is True
    assert wait_for(world, engine, name).finish_reason == FinishReason.LENGTH


def test_waking_by_hand_waits_for_room_too(world):
    a, b = start(world, "ab", 11)
    world.call(a, "sleep", 1, "abort")
    serve(world, b)
    assert world.call(a, "wake_up", ["weights"]) is False
    assert b.is_asleep
    assert world.call(a, "wake_up", ["kv_cache"]) is True
    serve(world, a)


def test_a_sleeping_engine_looks_healthy_and_wakes_for_a_call_that_needs_its_weights(world):
    (engine,) = start(world, "a", 12, sleep_after_s=1)
    world.run(2)
    calls = ("is_sleeping", "is_scheduler_paused", "is_inference_ready", "check_health_generate")
    assert [world.call(engine, it) for it in calls] == [False, False, True, EngineHealthState.OK]
    assert engine.is_asleep
    assert world.call(engine, "collective_rpc", "probe_forward") == [None]


def test_a_starting_engine_has_idle_neighbours_sleep_but_not_the_one_it_replaces(world):
    _, _, busy = start(world, ["chat", "code", "busy"], 40)
    busy.send([0] * 5, 100)
    world.run(0.2)
    client = DeviceClient("chat", SharingOptions(sleep_after_s=1), "gpu", 40 * GIB)
    client.join()
    assert status() == {"chat": "idle", "code": "asleep", "busy": "busy", "chat-2": "starting"}
    client.leave()


def test_a_starting_engine_has_only_as_many_sleep_as_it_needs(world):
    gpu = start(world, "abc", 30)[0].workers[0].gpu
    world.start("d", [gpu], MODEL, makes_room=True, sleep_after_s=600)
    assert awake() == {"b", "c", "d"}


def test_a_neighbour_keeps_every_hit_that_still_fits_after_a_start(world):
    (older,) = start(world, "a", 22, None)
    for token in range(100):
        serve(world, older, token)
    assert status("cached_bytes")["a"] > 12 * GIB
    world.start("b", [older.workers[0].gpu], MODEL, makes_room=True)
    world.run(2)
    room = 4 * GIB - status("min_bytes")["b"]
    assert status("mapped_bytes")["a"] == room
    assert status("cached_bytes")["a"] == room - MODEL.block_bytes
    assert [serve(world, older, token) for token in range(99, 73, -1)] == [64] * 26


def test_a_sleeper_wakes_and_grows_while_an_engine_loads_but_no_other_starts(world):
    (sleeper,) = start(world, "a", 22, sleep_after_s=3)
    world.run(4)
    loading = DeviceClient("b", SharingOptions(), "gpu", 22 * GIB)
    loading.join(9 * GIB)
    loading.unlock()
    for token in range(40):
        serve(world, sleeper, token)
    assert status("mapped_bytes")["a"] == 4 * GIB
    with patch.object(waiting, "_TIMEOUT_SECONDS", 1), pytest.raises(TimeoutError, match="start"):
        DeviceClient("c", SharingOptions(), "gpu", 22 * GIB).join(GIB)
    loading.leave()


def test_a_sleeper_waits_for_a_starting_engine_and_an_idle_one_goes_on_serving(world):
    a, b = start(world, "ab", 30, sleep_after_s=3)
    world.run(4)
    serve(world, b)
    world.run(1)
    assert awake() == {"b"}
    starter = Account("gpu", "default", "starter", None)
    starter.lock_device(reclaim=False)
    name = a.send([0] * 5)
    world.run(10)
    assert (a.is_asleep, serve(world, b)) == (True, 64)
    starter.close()
    assert wait_for(world, a, name).finish_reason == FinishReason.LENGTH


def test_a_stopped_engine_is_skipped_in_the_queue_and_as_a_sleeper(world):
    oldest, other, first, second = start(world, "abcd", 22)
    for engine in (oldest, other):
        serve(world, engine)
        world.run(2)
    with world.running(oldest):
        first.send([0] * 5)
        world.run(0.1)
        with world.running(first):
            name = second.send([0] * 5)
            while name not in second.last_outputs:
                assert world.now < 1000 + 120, status()
                world.run(0.2)
                threading.Event().wait(0.02)  # The ledger's clock is real.
    assert awake() == {"a", "d"}


def test_a_graceful_shutdown_answers_the_requests_that_wait_for_a_wake_up(world):
    a, b = start(world, "ab", 11)
    serve(world, a)
    name = b.send([0] * 5)
    world.run(0.2)
    b.core.vllm_config.shutdown_timeout = 60
    b.core.shutdown_state = EngineShutdownState.REQUESTED
    with world.running(b):
        while b.core._handle_shutdown():
            b.run_once()
            world.step()
    assert b.last_outputs[name].finish_reason == FinishReason.LENGTH


def test_an_engine_at_rest_polls_twice_a_second_and_gives_at_once_when_nudged(world):
    (engine,) = start(world, "a", 12, None)
    for token in range(20):
        serve(world, engine, token)
    world.run(2)
    mapper = engine.workers[0].kvtide_elastic.client.mapper
    with patch.object(mapper, "execute", wraps=mapper.execute) as execute:
        world.run(5)
        assert 9 <= execute.call_count <= 10
        while execute.call_count <= 10:
            world.step()
    neighbour = Account("gpu", "default", "neighbour", None)
    neighbour.poll((0, 0, 2 * GIB, 0, False, False, False))
    assert not neighbour.charge(2 * GIB)
    world.run(0.3)
    assert neighbour.charge(2 * GIB)


def test_a_gpu_needs_vllms_sleep_mode(monkeypatch):
    from kvtide.vllm import _config_checks

    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"sleep_after_s": 60}}
    config = engine_config("kvtide", additional_config=options)
    config.cache_config.enable_extensible_kv_cache = True
    monkeypatch.setattr(type(_config_checks.current_platform), "is_cuda", lambda _: True)
    with pytest.raises(ValueError, match="Add --enable-sleep-mode"):
        _config_checks.require_supported_config(config)
    config.model_config.enable_sleep_mode = True
    _config_checks.require_supported_config(config)
