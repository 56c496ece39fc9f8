"""Long requests on engines that cannot all run one at once, and what the usage gauge says of it."""

import random
import threading
from collections import Counter, deque
from dataclasses import replace

import pytest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import FinishReason

from kvtide.cli import main as kvtide
from kvtide.cli._engines import read_engines
from kvtide.vllm._elastic.idle import IdleHooks
from kvtide.vllm._patches import wrap_all
from support.bare_elastic import min_extents_of
from support.oracle.elastic import Device
from support.oracle.traffic import MODELS, StreamedTraffic, Traffic, random_engine
from support.rival_engines import kill_and_suspend
from support.simulated_engine import GIB, MIB, Gpu, Model, simulation

# An extent is 128 MiB and holds 64 tokens. Its `min` is 3 extents, and a longest request takes 33.
MODEL = Model(6 * GIB, GIB, GIB, block_bytes=32 * MIB, extent_size=4, max_model_len=2048)
EXTENT = 128 * MIB


@pytest.fixture
def world(ledger):
    with simulation() as simulated:
        yield simulated


def start(world, names, num_extents=40, **options):
    gpu = Gpu("gpu", 8 * GIB * len(names) + num_extents * EXTENT)
    return [world.start(name, [gpu], MODEL, **options) for name in names]


def send(world, engine, length, num_tokens=20):
    world.step()
    prompt = random.Random(world.now).choices(range(1000), k=length)
    name = engine.send(prompt, num_tokens)
    world.step()
    return engine, name, engine.scheduler.requests.get(name)


def finish(world, *sent, seconds=120):
    """Returns the indices of the requests, in the order in which they end."""
    order, deadline = [], world.now + seconds
    while len(order) < len(sent):
        assert world.now < deadline, read_engines()
        world.step()
        for index, (engine, name, _) in enumerate(sent):
            if name in engine.last_outputs and index not in order:
                assert engine.last_outputs[name].finish_reason == FinishReason.LENGTH
                order.append(index)
    return order


def preemptions(*sent):
    return [request.num_preemptions for _, _, request in sent]


def usage(engine):
    return engine.scheduler.get_kv_cache_usage()


def test_long_requests_run_in_the_order_of_their_arrival_and_none_is_preempted(world):
    a, b, c = start(world, "abc")
    sent = [send(world, engine, 1900, 40) for engine in (a, c, a, b, c, b)]
    assert finish(world, *sent) == list(range(6))
    assert preemptions(*sent) == [0] * 6


def test_an_engine_that_steps_only_for_its_disk_gives_its_turn_up(world):
    a, b = start(world, "ab")
    idling = IdleHooks(a.core, a.scheduler.kv_cache_manager.controller, None)
    wrap_all(a.core, idling, "post_step")
    first = send(world, a, 1900)
    a.scheduler.has_requests = lambda: True
    a.core.batch_queue = deque([(None, SchedulerOutput.make_empty(), None)])
    assert finish(world, first, send(world, b, 1900), seconds=10) == [0, 1]


def test_answers_that_outgrow_the_device_cost_the_younger_one_preemption(world):
    sent = [send(world, engine, 800, 900) for engine in start(world, "ab")]
    assert finish(world, *sent) == [0, 1]
    assert preemptions(*sent) == [0, 1]


def test_a_later_request_waits_for_all_that_run_but_not_for_a_backlog(world):
    a, b = start(world, "ab")
    running = [send(world, a, 900, 100) for _ in range(2)]
    backlog = [send(world, a, 900, 100) for _ in range(6)]
    later = send(world, b, 900)
    assert finish(world, later, *running, *backlog).index(0) in (1, 2)
    assert preemptions(later, *running, *backlog) == [0] * 9


def test_requests_that_delay_nobody_pass_one_that_waits(world):
    a, b, c = start(world, "abc", 48)
    sent = [send(world, a, 1500, 200), send(world, b, 1900)]
    # The third fits beside the first, but would not fit beside the second.
    sent += [send(world, c, 900), send(world, c, 400), send(world, b, 50)]
    order = finish(world, *sent)
    assert (set(order[:2]), order[2:]) == ({3, 4}, [0, 1, 2])
    assert preemptions(*sent) == [0] * 5


def test_a_killed_engines_turn_passes_on(world):
    a, b = start(world, "ab")
    send(world, a, 1500, 500)
    waiting = send(world, b, 1900)
    world.run(1)
    assert not b.first_outputs
    a.kill()
    world.engines.remove(a)
    finish(world, waiting, seconds=2)


def test_a_stopped_engine_delays_only_the_requests_that_need_its_memory(world):
    gpu = Gpu("gpu", 24 * GIB + 48 * EXTENT)
    a = world.start("a", [gpu], replace(MODEL, max_model_len=1600), max=26 * EXTENT)
    b, c = (world.start(name, [gpu], MODEL) for name in "bc")
    first = send(world, a, 1500, 100)
    world.run(0.5)
    with world.running(a):
        # The third would not fit beside the second, but that has no turn to wait for.
        second, third = send(world, b, 1900), send(world, c, 900)
        while third[1] not in c.last_outputs:
            assert world.now < 1000 + 30
            world.run(0.2)
            threading.Event().wait(0.05)  # The ledger's clock is real.
        assert not b.first_outputs
    assert finish(world, first, second) == [0, 1]


def test_an_explicit_min_waits_for_nobody(world):
    gpu = Gpu("gpu", 16 * GIB + 56 * EXTENT)
    a, b = world.start("a", [gpu], MODEL), world.start("b", [gpu], MODEL, min=20 * EXTENT)
    sent = [send(world, a, 1900, 100) for _ in range(3)] + [send(world, b, 1100)]
    assert finish(world, *sent)[0] == 3


def test_an_engine_is_refused_only_if_a_longest_request_could_never_fit(world):
    a, _ = start(world, "ab", 36)
    with pytest.raises(
        ValueError, match=r"longest request of '[ab]' could never run.*max-model-len"
    ):
        world.start("c", [a.workers[0].gpu], Model(0, 0, 0, 32 * MIB, 4, max_model_len=64))
    finish(world, send(world, a, 2000, 48))


def test_an_operator_cannot_leave_less_than_a_longest_request(world, capsys):
    start(world, "ab")
    for command, least in (["limit", "a"], 33), (["budget"], 36):
        assert kvtide([*command, str(least * EXTENT - 1)]) != 0
        assert "longest request" in capsys.readouterr().err
        assert kvtide([*command, str(least * EXTENT)]) == 0


def test_a_long_request_has_neighbours_sleep_and_they_wake_after_it(world):
    gpu = Gpu("gpu", 24 * GIB + 12 * EXTENT)
    model = replace(MODEL, weight_bytes=GIB // 2, context_bytes=13 * GIB // 2)
    a, b, c = (world.start(name, [gpu], model, sleep_after_s=600) for name in "abc")
    long = send(world, a, 1900, 100)
    while not a.first_outputs:
        assert world.now < 1000 + 20
        world.step()
    assert (b.is_asleep, c.is_asleep) == (True, True)
    assert finish(world, long, send(world, b, 50), send(world, c, 1900))[0] == 0
    assert preemptions(long) == [0]


def test_usage_is_of_what_the_engine_can_have(world):
    a, b = start(world, "ab", 80)
    for _ in range(3):
        finish(world, send(world, b, 1900))
    world.run(2)
    # It has mapped little, but could have all of its neighbour's cache.
    send(world, a, 1200, 200)
    world.run(0.5)
    assert usage(a) == pytest.approx(19 / 77, abs=0.02)
    assert kvtide(["limit", "a", str(40 * EXTENT)]) == 0
    send(world, a, 1200, 200)
    world.run(0.5)
    assert usage(a) == pytest.approx(39 / 40, abs=0.03)


def test_an_engine_whose_requests_wait_for_their_turn_is_full(world):
    a, b = start(world, "ab")
    sent = [send(world, engine, 1900, 100) for engine in (a, b)]
    world.run(0.5)
    assert (b.scheduler.running, usage(b)) == ([], 1)
    finish(world, *sent)
    assert usage(b) == 0


def step_or_idle(traffic, device):
    engine = traffic.engine
    if engine.scheduler.has_requests():
        traffic._step()
        return
    while engine._in_flight:
        engine.settle()
    device.idle(seconds=0.1)
    engine.scheduler.turns.free_parked_blocks()


def describe(device):
    scheduler, controller = device.engine.scheduler, device.controller
    requests = [(one.status.name, one.num_computed_tokens) for one in scheduler.requests.values()]
    core = device.engine.manager.core
    counts = core.num_in_use, core.num_mapped_extents, core.num_leaving_extents, core.shortfall
    return requests, device.extent_size, counts, scheduler.turns.claims(), controller.allowance


def run_rivals(model, seed):
    """Two engines with a `min` of one extent, and room for one longest request between them."""
    engines = [random_engine(model, 2 * seed + index) for index in range(2)]
    size = engines[0].rng.choice([1, 2, 3])
    budget = size * (1 + max(min_extents_of(engine.scheduler, size) for engine in engines))
    devices = [
        Device(engine, size, budget, f"engine {index}", 0.01, min_extents=1)
        for index, engine in enumerate(engines)
    ]
    traffics = [Traffic(engines[0]), (Traffic if seed % 2 else StreamedTraffic)(engines[1])]
    try:
        for step in range(1000):
            for traffic, device in zip(traffics, devices, strict=True):
                traffic.most_idle_steps = 1000
                if step < 100:
                    traffic._disturb()
                step_or_idle(traffic, device)
            # Sessions that are open keep their blocks, unless the neighbour needs them.
            if step >= 100 and not any(e.scheduler.has_unfinished_requests() for e in engines):
                break
        else:
            pytest.fail(f"the engines have stalled: {list(map(describe, devices))}")
        return sum((traffic.run(0) for traffic in traffics), Counter())
    finally:
        for device in devices:
            device.close()


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("model", MODELS)
def test_random_traffic_on_rival_engines_is_all_answered_rightly(model, pytestconfig):
    seen = Counter()
    for seed in range(max(pytestconfig.getoption("--oracle-seeds") // 16, 1)):
        print("seed", seed)
        seen += run_rivals(model, seed)
    assert seen["hits"] + seen["preemptions"] > 0


@pytest.mark.usefixtures("ledger")
def test_real_processes_keep_the_budget_and_go_on_through_kills_and_suspensions():
    kill_and_suspend(seed=0, num_faults=8)
