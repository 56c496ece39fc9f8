"""Requests are held while that keeps returning contexts cached, and only then. Time is virtual."""

import random
import sys
import time
from itertools import chain, count, islice, repeat
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY
from vllm.config import KVTransferConfig
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import RequestStatus

from kvtide._elastic.controller import Supply
from kvtide.replay._trace import digest
from kvtide.vllm._admission.holding import Holding
from kvtide.vllm._metrics import Reporter
from kvtide.vllm._options import RANKS_KEY
from kvtide.vllm._patches import wrap
from support.bare_scheduler import engine_config
from support.oracle.engine import CheckedEngine
from support.oracle.models import hybrid
from support.virtual_server import BLOCK_SIZE, Turn, VirtualServer


def agent(seed, num_tokens=80_000, pause=5):
    for length in count(num_tokens, 200):
        hashes = [digest(b"%d %d" % (seed, it)) for it in range(length // BLOCK_SIZE)]
        yield Turn(length, hashes, 10, pause)


def server_with(clients, flags=None, **options):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    server = VirtualServer("kvtide", additional_config=chosen, **flags or {})
    for client in clients:
        server.connect(client)
    return server


def seconds_held(server):
    return server.scheduler.admission.core.held_seconds


def holding(**options):
    """A server with six agents, of which three fit, as it holds some and runs none."""
    server = server_with(map(agent, range(6)), **options)
    core = server.scheduler.admission.core
    while not core.num_held or server.scheduler.running:
        assert server.now < 3000, "nothing was held"
        server.step()
    return server, core


def test_contexts_that_exceed_the_pool_keep_hitting_and_nobody_waits_much_past_the_bound():
    stock = server_with(map(agent, range(6)), admission="stock").run(200)
    ours = (server := server_with(map(agent, range(6)), max_wait_s=200)).run(400)
    assert stock.hit_rate < 0.5 < 0.8 < ours.hit_rate
    assert ours.per_minute > 3 * stock.per_minute
    # Three requests can fall due together, and each takes under half a minute.
    assert 200 < ours.ttft(100) < 200 + 4 * 30
    assert server.scheduler.admission.core.num_saved_tokens > ours.hit_tokens / 2


@pytest.mark.parametrize(
    "clients",
    [
        lambda: map(agent, range(3)),
        lambda: (agent(it, 160_000) for it in range(2)),
        lambda: (agent(it, pause=600) for it in range(6)),
        lambda: ((next(agent(it)) for it in count(seed, 6)) for seed in range(6)),
    ],
    ids=["all fit", "one rival", "slow to return", "never return"],
)
def test_nothing_is_held_where_that_would_not_pay(clients):
    server = server_with(clients())
    server.run(60)
    assert seconds_held(server) == 0


def test_holds_stop_for_a_client_that_waits_for_each_answer():
    agents = [agent(it) for it in range(6)]
    server = server_with(islice(it, 20) for it in agents)
    server.run(120)
    server.connect(map(next, chain.from_iterable(repeat(agents))))
    server.run(140)
    before = seconds_held(server)
    server.run(170)
    assert seconds_held(server) == before > 0


@pytest.mark.parametrize("num_connections", [1, 2, 4])
def test_a_client_with_a_fixed_number_of_connections_loses_no_throughput(num_connections):
    def per_minute(**options):
        agents, rng = [agent(it, 60_000, pause=0) for it in range(9)], random.Random(0)
        turns = (next(agents[min(int(rng.expovariate(0.35)), 8)]) for _ in count())
        return server_with([turns] * num_connections, **options).run(300).per_minute

    assert per_minute() >= 0.98 * per_minute(admission="stock")


def test_a_small_request_is_never_held():
    server, core = holding()
    server.connect(iter([Turn(2000, [], 1, 0)]))
    server.step()
    assert core.num_held
    assert all(it.num_prompt_tokens > 2000 for it in server.scheduler.waiting)


def test_by_default_a_hold_lasts_about_as_long_as_taking_turns():
    stock = server_with(map(agent, range(6)), admission="stock").run(100)
    ours = server_with(map(agent, range(6))).run(200)
    assert ours.per_minute > 1.5 * stock.per_minute
    assert ours.ttft(100) < 2 * stock.ttft(100)


def test_a_context_that_returns_is_seen_behind_any_number_of_held_requests():
    server, core = holding(max_wait_s=600)
    for seed in range(100, 300):
        server.connect(agent(seed))
    began, num_answered = server.now, server.results.num_answered
    while server.now < began + 200:
        server.step()
    assert core.num_held > 200
    assert server.results.num_answered - num_answered > 30


def test_the_retry_of_a_held_request_is_not_held():
    server, _ = holding(max_wait_s=600)
    scheduler, held = server.scheduler, server.scheduler.waiting.peek_request()
    for _ in range(30):
        server.step()
    assert held.status is RequestStatus.WAITING
    scheduler.finish_requests(held.request_id, RequestStatus.FINISHED_ABORTED)
    server.connect(iter([Turn(held.num_tokens, list(held.block_hashes), 1, 0)]))
    server.step()
    retry, began = list(scheduler.requests.values())[-1], server.now
    while retry.status is RequestStatus.WAITING:
        server.step()
    assert server.now - began < 5


@pytest.mark.parametrize(
    ("flag", "tight", "ample"),
    [("max_num_queued_reqs", 4, 6), ("max_num_queued_tokens", 300_000, 900_000)],
)
def test_holds_yield_before_the_front_end_would_refuse_a_context(flag, tight, ample):
    def held_under(limit):
        (server := server_with(map(agent, range(6)), {flag: limit})).run(60)
        return seconds_held(server)

    assert held_under(tight) < held_under(ample) / 4


def test_each_rank_counts_on_its_share_of_the_front_ends_limit():
    config = engine_config("kvtide", max_num_queued_reqs=8, data_parallel_size=2)
    config.parallel_config.reconfigure_for_independent_dp_rank()
    assert config.additional_config[RANKS_KEY] == 2


@pytest.mark.parametrize(("num_gib", "does_hold"), [(1, True), (146, False)])
def test_requests_are_held_beside_a_connector_that_is_too_small_to_give_them_back(
    num_gib, does_hold
):
    extra = {"kv_connector_extra_config": {"cpu_bytes_to_use": num_gib << 30}}
    offloading = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both", **extra)
    server = server_with(map(agent, range(6)), {"kv_transfer_config": offloading})
    server.run(160)
    assert (seconds_held(server) > 0) == does_hold


def test_prompts_that_a_prefill_engine_hands_over_are_never_held():
    extra = {"kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 30}}
    connector = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both", **extra)
    server = server_with(map(agent, range(6)), {"kv_transfer_config": connector})

    def hand_over(stock, request):
        request.kv_transfer_params = {"do_remote_prefill": True}
        stock(request)

    wrap(server.scheduler, "add_request", hand_over)
    server.run(100)
    assert seconds_held(server) == 0


@pytest.mark.parametrize("groups", [None, hybrid(16, num_states=3)], ids=["dense", "hybrid"])
def test_small_contexts_that_grow_to_twice_the_pool_keep_hitting(groups):
    engine = CheckedEngine("kvtide", 300, groups, max_model_len=512, max_num_batched_tokens=512)
    rng, hits, num_tokens = random.Random(0), 0, 0
    due = {client: (0.0, [client] * 160) for client in range(24)}
    live, names = {}, count()
    while due or live:
        for client in [client for client, (at, _) in due.items() if at <= engine.now]:
            live[client] = engine.add(str(next(names)), due.pop(client)[1], 4)
        if not engine.step().total_num_scheduled_tokens:
            engine.now -= 0.99  # The engine gives an empty step a whole second.
        for client in [client for client, request in live.items() if request.is_finished()]:
            request = live.pop(client)
            hits += engine.admitted_at[request.request_id][0]
            num_tokens += request.num_prompt_tokens
            if request.num_tokens < 400:
                due[client] = engine.now + rng.uniform(0, 0.1), [*request.all_token_ids, *[7] * 12]
    assert hits / num_tokens > 0.7


@pytest.mark.parametrize("event", ["abort", "reset", "pause"])
def test_an_event_while_requests_are_held_leaks_nothing(event):
    server, core = holding()
    scheduler = server.scheduler
    if event == "reset":
        assert scheduler.reset_prefix_cache()
        server.run(server.results.num_answered + 10)
    elif event == "pause":
        scheduler.set_pause_state(PauseState.PAUSED_ALL)
        server.step()
        assert core.num_held == 0
        scheduler.set_pause_state(PauseState.UNPAUSED)
        server.run(server.results.num_answered + 10)
    scheduler.finish_requests(list(scheduler.requests), RequestStatus.FINISHED_ABORTED)
    pool = scheduler.kv_cache_manager.core
    assert (core.num_held, core.num_waiting, pool.num_in_use) == (0, 0, 0)
    pool.check_integrity()


@pytest.mark.parametrize("supply", [Supply.REFUSED, Supply.FLOWING])
def test_an_elastic_engine_asks_for_memory_and_holds_only_once_it_is_refused(supply):
    server, core = holding()
    controller = SimpleNamespace(supply=supply, awaits_turn=False, blocks_in_reach=sys.maxsize)
    server.scheduler.kv_cache_manager.controller = controller
    server.step()
    is_refused = supply is Supply.REFUSED
    pool = server.scheduler.kv_cache_manager.core
    assert (core.num_held > 0, pool.shortfall > pool.num_free) == (is_refused, is_refused)


def test_an_engine_that_holds_every_request_naps_between_steps(monkeypatch):
    (server, _), naps = holding(), []
    monkeypatch.setattr(time, "sleep", naps.append)
    for model_executed in (True, False):
        server.scheduler.admission.holding.post_step(lambda _: None, model_executed)
    assert naps == [0.01]
    assert server.scheduler.should_schedule()


def test_a_rank_that_steps_with_others_does_not_nap(monkeypatch):
    (server, core), naps = holding(), []
    monkeypatch.setattr(time, "sleep", naps.append)
    server.scheduler.vllm_config.parallel_config.data_parallel_size = 2
    Holding(server.scheduler, core).post_step(lambda _: None, model_executed=False)
    assert naps == []


def test_the_log_says_once_that_holding_starts_and_once_that_it_ends(vllm_log):
    server = server_with([*(islice(agent(it), 20) for it in range(5)), agent(5)])
    server.run(200)
    lines = [it.message for it in vllm_log.records if "holding" in it.message]
    assert ["no longer" in it for it in lines] == [False, True]


def test_routers_can_tell_held_requests_from_a_queue_at_every_step():
    server, core = holding()
    scheduler, loggers = server.scheduler, StatLoggerManager(engine_config("kvtide"))
    scheduler.collect_stats, scheduler.kv_cache_manager.prefix_cache_stats = (
        True,
        PrefixCacheStats(),
    )
    reporter = Reporter(scheduler)
    labels = {"model_name": engine_config("kvtide").model_config.served_model_name, "engine": "0"}

    def num_waiting(reason):
        name = "vllm:num_requests_waiting_by_reason"
        return REGISTRY.get_sample_value(name, labels | {"reason": reason})

    num_busy_steps = 0
    while num_busy_steps < 5:
        server.step()
        stats = reporter.make_stats(scheduler.make_stats)
        # vLLM's balancer reads this before the front end's loggers do.
        assert stats.num_waiting_reqs == len(scheduler.waiting)
        loggers.record(stats, None)
        assert num_waiting("deferred") == core.num_held
        assert num_waiting("capacity") == len(scheduler.waiting) - core.num_held
        num_busy_steps += bool(core.num_held and scheduler.running)
