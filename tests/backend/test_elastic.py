"""Elastic memory under vLLM's scheduler, with the real ledger. The oracle checks every touch."""

import threading
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial
from itertools import count, takewhile

import pytest
from vllm.v1.request import RequestStatus

from kvtide._elastic.geometry import BufferGeometry, choose_extent_size
from kvtide._elastic.mapper import ExtentMapper
from kvtide._elastic.mapper import logger as mapper_logger
from kvtide._elastic.messages import BlockUsage
from kvtide._native import Account, list_engines, set_limit
from kvtide.vllm._elastic.engine import make_elastic
from support.bare_elastic import NoPages, min_extents_of, new_mapper
from support.oracle.elastic import DEVICES, PLENTY, CrowdedTraffic, Device, Neighbour, UnmappedError
from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation
from support.oracle.traffic import MODELS, random_engine

pytestmark = pytest.mark.usefixtures("ledger")
MIB = 2**20


def crowded(model, seed, **fixed):
    return CrowdedTraffic(random_engine(model, seed, pool_factors=(2, 3), **fixed))


@pytest.mark.parametrize("model", MODELS)
def test_random_traffic_touches_only_mapped_memory(model, pytestconfig):
    seen = Counter()
    for seed in range(pytestconfig.getoption("--oracle-seeds") // 4):
        print("seed", seed)
        seen += crowded(model, seed).run(500)
    assert min(seen["maps"], seen["unmaps"]) > 20


class Hasty:
    """A core that does not wait for the steps in flight."""

    def __init__(self, core):
        self._core = core

    def __getattr__(self, name):
        return getattr(self._core, name)

    def take_unmaps(self, is_idle):
        return self._core.take_unmaps(is_idle=True)


def test_the_oracle_catches_an_early_unmap():
    def run(seed):
        traffic = crowded("dense", seed, async_scheduling=True)
        traffic.device.controller._core = Hasty(traffic.device.controller._core)
        traffic.run(500)

    with pytest.raises(UnmappedError, match="under a step in flight"):
        list(map(run, range(40)))


def elastic(budget, extent_size=4, name="engine", max_model_len=48, **settings):
    settings = {"max_num_batched_tokens": 16, "max_num_seqs": 8} | settings
    engine = CheckedEngine("kvtide", budget, max_model_len=max_model_len, **settings)
    return engine, Device(engine, extent_size, budget, name)


def limit_the_first_rank(num_bytes):
    (row,) = (it for it in list_engines()[0] if it["device"] == DEVICES[0])
    set_limit(row["seat"], num_bytes)


def prefix(index):
    """One block, and a token."""
    return [index + 10] * 17


def test_memory_taken_between_check_and_use_is_an_ordinary_miss():
    engine, device = elastic(80, max_model_len=160, max_num_batched_tokens=1280)
    neighbour, min_bytes = Neighbour(80), device.account.mapped
    mapper = device.ranks[0].mapper

    def charge_too_late(extents):
        if extents:
            assert neighbour.account.charge(8 - neighbour.account.mapped)
        return ExtentMapper._charge(mapper, extents)

    mapper._charge = charge_too_late
    for index in range(8):
        engine.add(str(index), [index] * 140, 12)
    for _ in range(6):
        engine.step()
        engine.manager.check_integrity()
    assert min_bytes < device.account.mapped == device.ranks[1].account.mapped == 72
    assert len(engine.scheduler.running) == 7

    del mapper._charge
    assert neighbour.want(0)
    engine.drain()
    assert all(engine.answers[str(it)] == continuation([it] * 140, 12) for it in range(8))


def test_a_map_that_fails_on_one_rank_is_undone_on_all():
    engine, device = elastic(64)
    lucky, unlucky = device.ranks
    before, unlucky.failure_rate = set(lucky), 1.0
    for index in range(6):
        engine.serve(prefix(index))
    device.idle()
    assert device.seen["unmaps"] > 0
    assert lucky == unlucky == before
    assert lucky.account.mapped == unlucky.account.mapped == 4 * len(before)


def test_an_engine_gets_all_that_a_device_has_left_though_a_whole_batch_does_not_fit():
    engine, device = elastic(64, extent_size=1, max_num_batched_tokens=128)
    rank = device.ranks[0]
    stock, most = rank.map_extent, len(rank) + 7
    rank.map_extent = lambda *arguments: len(rank) < most and stock(*arguments)
    for index in range(24):
        engine.serve(prefix(index))
    assert len(device.mapped) == most


def test_no_rank_maps_while_another_waits_for_a_neighbour_to_give():
    engine, device = elastic(64)
    stubborn = Neighbour(64, device=DEVICES[1])
    assert stubborn.want(64 - device.account.mapped)
    idle = (0, 0, 0, 0, False, False, False)
    stubborn.account.poll(idle)
    device.idle()
    before = device.seen.copy()
    for index in range(24):
        stubborn.account.poll(idle)
        engine.serve(prefix(index))
    assert device.ranks[1].account.target() > device.account.mapped
    assert device.seen == before


def test_a_full_engine_asks_its_workers_seldom_and_never_waits_for_them():
    def send(commands, usage):
        answer = stock_send(commands, usage)
        answer.done, answer.result = (
            lambda: device.now > sent_at[-1],
            partial(result, answer.result),
        )
        sent_at.append(device.now)
        return answer

    def result(stock):
        assert device.now > sent_at[-1], "a step waited for the workers"
        return stock()

    engine, device = elastic(48)
    for step in range(400):
        keep_busy(engine, 2, step)
    device.controller._collect(wait=True)
    stock_send, device.controller._send, sent_at = device.controller._send, send, []
    for step in range(400, 600):
        keep_busy(engine, 2, step)
    # The 200 steps take four seconds.
    assert 30 <= len(sent_at) <= 41


def test_a_slow_worker_is_waited_for_and_a_silent_one_is_an_error():
    def send(commands, usage):
        answer = Future()
        if is_silent:
            error = TimeoutError("RPC call timed out")
            threading.Timer(0.1, answer.set_exception, [error]).start()
        else:
            threading.Timer(0.1, answer.set_result, [[mapper.execute(commands, usage)]]).start()
        return answer

    is_silent = False
    engine = CheckedEngine("kvtide", 64, max_model_len=48, max_num_batched_tokens=64)
    mapper = new_mapper(engine.scheduler, Account("cpu", "default", "engine", 64), 4)
    make_elastic(engine.scheduler, send, 4, min_extents_of(engine.scheduler, 4))
    for name in "abc":
        engine.add(name, [ord(name)] * 20, 1)
    assert engine.step().total_num_scheduled_tokens == 60

    is_silent, deadline = True, time.monotonic() + 30
    prompts = ([it] * 40 for it in takewhile(lambda _: time.monotonic() < deadline, count()))
    with pytest.raises(TimeoutError):
        list(map(engine.serve, prompts))


@pytest.mark.parametrize("page", [2 * MIB, 4 * MIB])
def test_blocks_that_do_not_fit_a_page_are_all_obtainable_and_all_given_back(page):
    block = int(3.06 * MIB)
    geometry = BufferGeometry(page, 64 * MIB // block, segments=((0, block),))
    size, account = choose_extent_size([geometry]), Neighbour(64 * MIB).account
    mapper, extents = (
        ExtentMapper(account, geometry, size, NoPages()),
        -(-geometry.num_blocks // size),
    )
    usage = BlockUsage(0, 0, extents, extents, is_busy=True)
    for extent in range(extents):
        assert mapper.execute([], usage).allowance.num_obtainable > 0
        assert mapper.execute([(extent, True)], usage).has_mapped
    assert geometry.num_blocks * block <= account.mapped <= 64 * MIB
    mapper.execute([(extent, False) for extent in range(extents)], usage)
    assert account.mapped == 0


def test_a_min_sets_aside_no_more_than_its_engine_maps():
    """The layers are SmolLM2's on the host, where most begin inside a page."""
    page, stride, num_blocks = 2**16, 24 * 2**10, 227
    segments = tuple((layer * num_blocks * stride, stride) for layer in range(30))
    geometry = BufferGeometry(page, num_blocks, segments)
    size, account = choose_extent_size([geometry]), Neighbour(160 * MIB).account
    mapper = ExtentMapper(account, geometry, size, NoPages())
    min_bytes = mapper.set_min(9)
    mapper.execute([(extent, True) for extent in range(9)], BlockUsage(0, 0, 9, 9, False))
    assert account.mapped == min_bytes
    assert geometry.extents_within(min_bytes, size) == 9


def test_an_engine_shrinks_to_the_extents_that_its_min_is_counted_by():
    engine, device = elastic(36)
    for index in range(32):
        engine.serve(prefix(index))
    engine.manager.evict_blocks(range(1, 8))
    neighbour = Neighbour(36)
    assert not neighbour.want(36)
    device.idle()
    assert device.mapped == {0, 1}


def test_an_extent_stays_mapped_under_a_queued_batch():
    engine, device = elastic(16, extent_size=1, max_model_len=32, async_scheduling=True)
    engine.serve(prefix(0))
    engine.add("short", range(20), 8)
    for _ in range(3):
        engine.step()
    tail = engine.manager.get_block_ids("short")[0][-1]
    engine.dispatch()
    engine.settle()
    engine.scheduler.finish_requests("short", RequestStatus.FINISHED_ABORTED)
    limit_the_first_rank(0)
    device.controller.min_extents = 1
    device.account.set_quota(1, PLENTY, 0, PLENTY)
    for _ in range(12):
        device.controller.poll(has_work=True)
    assert engine.manager.core.num_mapped_extents == 1
    assert tail in device.mapped
    assert device.account.mapped == len(device.mapped)

    engine.settle()
    for _ in range(12):
        engine.dispatch()
        engine.settle()
        device.controller.poll(has_work=True)
    assert device.ranks == [{0}, {0}]


def test_scattered_cached_blocks_do_not_pin_their_pages():
    engine, device = elastic(36)
    for index in range(32):
        engine.serve(prefix(index))
    for index in range(0, 32, 4):
        assert engine.serve(prefix(index)) == 16
    assert len(device.mapped) == 9
    neighbour = Neighbour(36)
    assert not neighbour.want(24)
    device.idle()
    assert len(device.mapped) == 3
    assert neighbour.want(24)


def test_the_coldest_extents_go_first_and_only_as_many_as_are_needed():
    engine, device = elastic(36)
    for index in range(23):
        engine.serve(prefix(index))
    device.idle()
    neighbour = Neighbour(36)
    assert neighbour.want(36 - device.account.mapped)
    before = len(device.mapped)
    assert not neighbour.want(neighbour.account.mapped + 8)
    device.idle()
    assert len(device.mapped) == before - 2
    assert [engine.serve(prefix(index)) for index in range(22, 10, -1)] == [16] * 12


def test_eviction_inside_an_engine_ignores_pages():
    engine, _ = elastic(20)
    fixed = CheckedEngine("kvtide", 20, max_model_len=48, max_num_batched_tokens=16)
    order = [index * index % 31 + index % 3 for index in range(120)]
    hits = [engine.serve(prefix(index)) for index in order]
    assert hits == [fixed.serve(prefix(index)) for index in order]
    assert 0 < hits.count(16) < 120 - len(set(order))


def test_blocks_in_use_are_never_taken():
    engine, device = elastic(32)
    min_bytes = device.account.mapped
    requests = [engine.add(str(index), [index] * 33, 15) for index in range(4)]
    while any(it.num_output_tokens == 0 for it in requests):
        engine.step()
    limit_the_first_rank(4)
    engine.drain()
    assert not any(request.num_preemptions for request in requests)
    device.idle()
    assert device.account.mapped == min_bytes


def keep_busy(engine, num_requests, start):
    while len(engine.scheduler.requests) < num_requests:
        name = f"{start} {len(engine.scheduler.requests)} {time.monotonic_ns()}"
        engine.add(name, [start + len(engine.scheduler.requests) * 10_000] * 20, 25)
    engine.step()


@pytest.mark.parametrize("num_requests", [2, 16], ids=["for cache", "for requests"])
def test_two_busy_engines_settle_on_halves_and_then_map_nothing(num_requests):
    first, first_device = elastic(48, name="first")
    for step in range(600):
        keep_busy(first, num_requests, step)
    assert first_device.account.mapped == 48
    neighbour = Neighbour(48)
    neighbour.account.set_quota(4, PLENTY, 0, PLENTY)
    while first_device.account.mapped > 44:
        keep_busy(first, num_requests, step := step + 1)
    neighbour.account.close()

    second, second_device = elastic(48, name="second")
    history = []
    for later in range(step + 1, step + 900):
        keep_busy(first, num_requests, later)
        keep_busy(second, num_requests, later)
        history.append(first_device.seen + second_device.seen)
    assert (first_device.account.mapped, second_device.account.mapped) == (24, 24)
    assert history[-1] == history[-400]


def test_an_engine_holds_still_while_a_neighbour_measures_the_device():
    engine, device = elastic(32)
    neighbour, before = Neighbour(32), set(device.mapped)
    neighbour.account.lock_device(reclaim=False)
    for index in range(8):
        engine.serve(prefix(index))
    assert device.mapped == before
    neighbour.account.unlock_device()
    for index in range(8):
        engine.serve(prefix(index))
    assert device.mapped > before


def test_an_engine_unmaps_nothing_while_a_neighbour_measures_the_device():
    """The neighbour would take the freed bytes off the size of its own weights."""
    engine, device = elastic(64, max_num_batched_tokens=128)
    for index in range(6):
        engine.serve(prefix(index))
    device.idle(seconds=0)
    neighbour, before = Neighbour(64), set(device.mapped)
    neighbour.account.lock_device(reclaim=False)
    device.idle()
    assert device.mapped == before
    neighbour.account.unlock_device()
    device.idle()
    assert device.mapped < before


def test_an_idle_engine_keeps_its_cache_and_drops_its_empty_extents():
    engine, device = elastic(64, max_num_batched_tokens=128)
    for index in range(6):
        engine.serve(prefix(index))
    busy = len(device.mapped)
    device.idle()
    assert len(device.mapped) == 2 < busy
    assert [engine.serve(prefix(index)) for index in range(6)] == [16] * 6


def beside_a_full_neighbour():
    """A step of the first engine can fill 16 blocks. The second is idle, and has all the rest."""
    engine, device = elastic(96, name="small", max_num_batched_tokens=256)
    neighbour, its_device = elastic(96, name="full")
    for index in range(87):
        neighbour.serve(prefix(index))
    its_device.idle()
    device.idle()
    assert (device.account.mapped, its_device.account.mapped) == (8, 88)

    def serve(prompt):
        engine.serve(prompt)
        for _ in range(3):
            device.idle(seconds=0.1)
            its_device.idle(seconds=0.1)

    return serve, device, neighbour, its_device


@pytest.mark.parametrize("num_cached", [0, 7], ids=["with empty blocks", "with a full cache"])
def test_a_tiny_request_leaves_a_full_neighbours_hits_untouched(num_cached):
    serve, _, neighbour, its_device = beside_a_full_neighbour()
    num_before = neighbour.manager.core.num_evictable
    for index in range(num_cached):
        serve(prefix(index)[:16])
    for _ in range(20):
        serve([7] * 5)
    assert its_device.account.mapped == 88
    assert neighbour.manager.core.num_evictable == num_before >= 86


def test_an_engine_takes_from_a_neighbour_no_more_than_its_requests_fill():
    serve, device, _, its_device = beside_a_full_neighbour()
    for index in range(24):
        serve(prefix(index))
        assert 88 - its_device.account.mapped <= index
    assert device.account.mapped >= 20


def test_a_batch_of_extents_is_one_charge_and_one_credit():
    class Counting:
        def __getattr__(self, name):
            calls[name] += 1
            return getattr(account, name)

    account, calls = Neighbour(64).account, Counter()
    mapper = ExtentMapper(Counting(), BufferGeometry(4, 64, ((0, 1),)), 4, NoPages())
    for is_map in (True, False):
        reply = mapper.execute([(it, is_map) for it in range(16)], BlockUsage(0, 0, 0, 0, True))
        assert reply.mapped_bytes == account.mapped == 64 * is_map
    assert (calls["charge"], calls["credit"], calls["poll"]) == (1, 1, 2)


def test_a_change_of_limit_is_logged(monkeypatch):
    lines, (_, device) = [], elastic(64)
    monkeypatch.setattr(mapper_logger, "info", lambda text, *args: lines.append(text % args))
    for limit in (32, 32, None):
        limit_the_first_rank(limit)
        device.idle()
    assert lines == [
        "kvtide's limit for engine 'engine' changed from none to 32 B",
        "kvtide's limit for engine 'engine' changed from 32 B to none",
    ]
