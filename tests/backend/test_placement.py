"""vLLM's real balancing client under placement, with its sockets replaced by real schedulers."""

import asyncio
import logging
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import msgspec
import pytest
import torch
from prometheus_client import REGISTRY
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.pooling_params import LateInteractionParams, PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import DPLBAsyncMPClient
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import PrefillStats, SchedulerStats

from kvtide._placement import Placement
from kvtide.vllm import _install
from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._placement import settings
from kvtide.vllm._placement.front_end import PlacingClient
from kvtide.vllm._placement.reports import CALL, capacity_of
from support.bare_scheduler import build_scheduler, engine_config

PROMPT = list(range(1_024))
LORA = LoRARequest("tuned", 1, "/adapters/tuned")


def config_with(placement="adaptive", **engine_args):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"placement": placement}}
    return engine_config("kvtide", additional_config=chosen, data_parallel_size=2, **engine_args)


def client_for(config, client_count=1, kind=DPLBAsyncMPClient):
    """As far as its constructor gets before it opens a socket."""
    client = object.__new__(kind)
    client.client_count = client_count
    client.vllm_config = config
    return client


def new_rank():
    config = engine_config("kvtide", enable_lora=True)
    scheduler, rank = build_scheduler(config, 4_096), SimpleNamespace()
    rank.scheduler, rank.changes = scheduler, _install.hook_changes(scheduler, lambda: None)
    _install._hook_placed_rank(rank, scheduler, rank.changes)
    return rank


class FrontEnd:
    def __init__(self):
        config = config_with()
        config.parallel_config.enable_elastic_ep = True
        config.parallel_config.elastic_ep_max_dp_size = 3
        self.client, self.ranks, self._count = client_for(config), [], 0
        self._loop = asyncio.new_event_loop()
        vars(self.client).update(
            client_index=0,
            current_wave=0,
            eng_start_index=0,
            reqs_in_flight={},
            streaming_reqs=set(),
            engine_inflight=Counter(),
            resources=SimpleNamespace(stats_update_task=1, output_queue_task=1, engine_dead=False),
            _send_input=self._receive,
            _call_utility_async=self._call,
        )
        self.scale_to(2)

    def scale_to(self, count):
        self.ranks = self.ranks[:count] + [new_rank() for _ in range(count - len(self.ranks))]
        self.client.core_engines = [rank.to_bytes(2, "little") for rank in range(count)]
        self.client.lb_engines = [[0, 0, 0.0] for _ in range(count)]
        self._loop.call_soon(self.client._ensure_stats_update_task)
        self.run(asyncio.sleep(0))

    def run(self, call):
        """Reports that are on their way arrive first."""
        for _ in range(8):
            self._loop.run_until_complete(asyncio.sleep(0))
        self._loop.run_until_complete(call)

    def close(self):
        self.client.placer.stop()
        self.run(asyncio.sleep(0))
        self._loop.close()

    async def _receive(self, kind, request, engine):
        self.sent, self.rank = request, int.from_bytes(engine, "little")

    async def _call(self, method, *args, engine):
        assert method == CALL
        report = getattr(self.ranks[int.from_bytes(engine, "little")], method)(*args)
        if isinstance(report, Future):
            report = await asyncio.shield(asyncio.wrap_future(report))
        return msgspec.msgpack.decode(msgspec.msgpack.encode(report))

    def send(self, tokens=PROMPT, rank=None, **fields):
        """Returns the request's rank, its outcome and the tokens that another rank has."""
        self._count += 1
        defaults = dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt"])
        defaults |= {"request_id": str(self._count), "sampling_params": SamplingParams()}
        request = EngineCoreRequest(
            prompt_token_ids=tokens, arrival_time=0, data_parallel_rank=rank, **defaults | fields
        )
        self.run(self.client.add_request_async(request))
        assert (request.data_parallel_rank, request.trace_headers) == (rank, None)
        outcome, elsewhere = (self.sent.trace_headers or {}).get("kvtide-placement", "- 0").split()
        return self.rank, outcome, int(elsewhere)

    def answer(self, tokens=(7,), finish_reason=FinishReason.LENGTH):
        name = self.sent.request_id
        output = EngineCoreOutput(
            name, list(tokens), finish_reason=finish_reason, prefill_stats=PrefillStats()
        )
        has_ended = finish_reason is not None and not self.sent.resumable
        outputs = EngineCoreOutputs(
            outputs=[output], finished_requests={name} if has_ended else None
        )
        self.run(type(self.client).process_engine_outputs(self.client, outputs))

    def serve(self, *args, **fields):
        placed = self.send(*args, **fields)
        self.answer()
        return placed

    @property
    def num_in_flight(self):
        return self.client.placer.placement._ranks(0).num_requests.tolist()


@pytest.fixture
def front():
    yield (front := FrontEnd())
    front.close()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setattr(settings, "why_off_here", None)
    monkeypatch.setattr(settings.logger, "warning_once", settings.logger.warning)
    return caplog


def test_a_turn_follows_its_history_and_vllm_keeps_its_counts(front):
    home, *_ = front.serve()
    for turn in range(1, 4):
        assert front.serve(PROMPT + 100 * turn * [5]) == (home, "stayed", 0)
    assert front.client.lb_engines[home][0] == 4
    assert front.num_in_flight == [0, 0]
    assert not front.client.reqs_in_flight


def test_an_answer_that_a_stop_string_has_ended_is_known_at_once(front):
    front.send(PROMPT[:20], rank=0)
    front.answer(PROMPT[20:], finish_reason=None)
    front.run(front.client.abort_requests_async([front.sent.request_id]))
    assert front.num_in_flight == [0, 0]
    assert front.send(PROMPT, rank=1) == (1, "pinned", 1_008)


def image(name):
    place = PlaceholderRange(offset=512, length=64)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, place)]}


@pytest.mark.parametrize(
    ("first", "second", "known"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "b"}, 0),
        ({"lora_request": LORA}, {}, 0),
        ({"lora_request": LORA}, {"lora_request": LoRARequest("tuned", 1, "/elsewhere")}, 0),
        (image("cat"), image("dog"), 512),
        ({}, {"prompt_embeds": torch.zeros(1_024, 1)}, 0),
        ({}, {"sampling_params": SamplingParams(prompt_logprobs=1)}, 0),
    ],
)
def test_prefixes_are_apart_where_the_cache_keeps_them_apart(front, first, second, known):
    front.serve(rank=0, **first)
    assert front.serve(rank=1, **second)[2] == known
    assert front.serve(rank=1, **first)[2] == 1_024


def test_a_session_and_a_late_interaction_stay_where_vllm_puts_them(front):
    front.serve(rank=1)
    assert front.serve(request_id="session", resumable=True)[:2] == (0, "pinned")
    assert front.serve(request_id="session", resumable=True)[0] == 0
    assert front.num_in_flight == [1, 0]
    assert front.serve([0], request_id="session")[0] == 0
    assert front.num_in_flight == [0, 0]
    pooling = PoolingParams(late_interaction_params=LateInteractionParams("cache_query", "key"))
    fields = {"sampling_params": None, "pooling_params": pooling}
    assert len({front.send([number] * 9_000, **fields)[:2] for number in range(6)}) == 1


@pytest.mark.parametrize(
    ("event", "known"),
    [
        (lambda rank: None, (1_024, 1_024)),
        (lambda rank: rank.scheduler.reset_prefix_cache(), (0, 0)),
        (lambda rank: rank.changes.apply("new weights"), (0, 0)),
        (lambda rank: rank.changes.apply("a load", Adapter.of(LORA)), (1_024, 0)),
    ],
)
def test_it_forgets_what_a_rank_has_dropped(front, event, known):
    adapters = [{}, {"lora_request": LORA}]
    for fields in adapters:
        front.serve(rank=0, **fields)
    event(front.ranks[0])
    assert tuple(front.serve(rank=1, **fields)[2] for fields in adapters) == known


def test_it_follows_ranks_that_come_and_go(front):
    front.scale_to(3)
    assert {front.send([number] * 999)[0] for number in range(3)} == {0, 1, 2}
    front.serve(rank=2)
    front.scale_to(2)
    assert {front.send([number] * 999)[0] for number in range(3, 9)} == {0, 1}
    front.scale_to(3)
    assert front.serve(rank=0)[2] == 0


@pytest.mark.parametrize("method", ["place", "on_first_token", "on_end"])
def test_an_error_fails_no_request(front, monkeypatch, method):
    monkeypatch.setattr(Placement, method, lambda *args: 1 / 0)
    placed = [front.serve() for _ in range(2)]
    front.send()
    front.run(front.client.abort_requests_async(name := [front.sent.request_id]))
    assert front.sent == name
    if method == "place":
        assert placed == [(0, "failed", 0), (1, "failed", 0)]


def test_a_rank_reports_every_tier():
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"host": 4_096 * 3_000}}
    config = engine_config("kvtide", additional_config=chosen, max_model_len=8_192, max_num_seqs=9)
    assert capacity_of(build_scheduler(config, 1_000)) == pytest.approx(
        (16_000, 48_000, 0, 9), rel=0.01
    )


@pytest.mark.parametrize(
    ("engine_args", "client_count", "variables", "reason"),
    [
        ({"placement": "stock"}, 1, {}, ""),
        ({}, 2, {}, "share no memory"),
        ({}, 1, {"VLLM_USE_RUST_FRONTEND": "1"}, "Rust front end"),
        ({"enable_prefix_caching": False}, 1, {}, "prefix caching is off"),
    ],
)
def test_where_it_cannot_run_vllm_chooses_and_the_log_says_why(
    log, monkeypatch, engine_args, client_count, variables, reason
):
    assert type(client_for(config_with())) is PlacingClient
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert type(client_for(config_with(**engine_args), client_count)) is DPLBAsyncMPClient
    assert reason in log.text
    assert ("without placement" in log.text) == bool(reason)


def test_a_plugins_balancer_keeps_its_class(log):
    class OwnBalancer(DPLBAsyncMPClient):
        pass

    assert type(client_for(config_with(), kind=OwnBalancer)) is OwnBalancer
    assert "OwnBalancer has replaced vLLM's balancer" in log.text
    # Its ranks do not know of that.
    from_rank = {"kvtide:feature_info:placement:on:": 1}
    loggers = StatLoggerManager(engine_config("kvtide"))
    loggers.record(SchedulerStats(num_kv_fetch_reqs_by_stage=from_rank), None)
    (metric,) = (it for it in REGISTRY.collect() if it.name == "vllm:kvtide_feature_info")
    (labels,) = (sample.labels for sample in metric.samples)
    assert labels["state"] == "off"
    assert "OwnBalancer" in labels["cause"]


def test_the_log_says_that_an_external_balancer_needs_affinity(log):
    (config := config_with()).parallel_config.data_parallel_external_lb = True
    _install.hook_front_end(config)
    assert "an external balancer chooses the ranks" in log.text
