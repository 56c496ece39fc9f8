"""No request hits what other weights computed. The oracle checks every read on the way."""

import os
import pickle
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from vllm.config import KVTransferConfig
from vllm.lora import worker_manager
from vllm.lora.request import LoRARequest

from kvtide.replay._trace import load_trace
from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._in_force import changing_features
from kvtide.vllm._weights import loads
from kvtide.vllm._weights.calls import EngineHooks, ExecutorHooks
from kvtide.vllm._weights.connectors import ConnectorReset
from support.bare_scheduler import BLOCK_BYTES, new_request
from support.oracle import transfers
from support.oracle.connector import transfer_config
from support.oracle.elastic import CrowdedTraffic
from support.oracle.engine import CheckedEngine, image
from support.oracle.host import HostTraffic, HostTransfers, with_host
from support.oracle.memory import WrongReadError, continuation
from support.oracle.router import EVENTS, RoutedTraffic, Router, cached_prefixes
from support.oracle.traffic import MODELS, StreamedTraffic, random_engine
from support.oracle.weights import TrainedTraffic, Trainer

CHANGES = ["updates", "kept updates", "loads in place", "loads with a new id"]
OFFLOADERS = {
    "OffloadingConnector": transfers.Offloading,
    "SimpleCPUOffloadConnector": transfers.SimpleOffloading,
}
PROMPT = range(50)


def offloading(name):
    extra = {"cpu_bytes_to_use": 200 * BLOCK_BYTES}
    config = KVTransferConfig(kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra)
    return {"kv_transfer_config": config}


def trained(num_blocks=40, **settings):
    engine = CheckedEngine("kvtide", num_blocks, max_model_len=160, **settings)
    return engine, Trainer(engine)


def push_out_of_device(engine):
    for start in range(1000, 1800, 200):
        engine.serve(range(start, start + 150))


# Random traffic


class Routed(RoutedTraffic, TrainedTraffic):
    def _step(self):
        step = super()._step()
        if host := self.engine.manager.host:
            stats = host.core.stats
            assert stats.num_only_on_host <= len(self.router.on_host) <= sum(stats[:2])
        return step


class Streamed(TrainedTraffic, StreamedTraffic):
    pass


class OnHost(Routed, HostTraffic):
    pass


class Crowded(TrainedTraffic, HostTraffic, CrowdedTraffic):
    pass


@pytest.fixture
def run(pytestconfig):
    def run(kind, models, workers_side=None, **fixed):
        seen = Counter()
        for seed in range(max(pytestconfig.getoption("--oracle-seeds"), len(models))):
            print("seed", seed, model := models[seed % len(models)])
            engine = random_engine(model, seed, **fixed)
            copies = workers_side and workers_side(engine)
            seen += kind(engine).run(400)
            seen += copies.seen if copies else Counter()
        print(dict(seen))
        assert min(seen[event] for event in (*CHANGES, "adapter hits", "old ids")) > 3
        return seen

    return run


CACHED = [model for model in MODELS if "uncached" not in model]
KINDS = ["dense", "window", "hybrid", "hybrid, hits inside blocks"]


def test_random_traffic_reads_only_what_its_own_weights_computed(run):
    assert run(Routed, CACHED, **EVENTS)["merges"] > 20


def test_random_traffic_of_streamed_sessions(run):
    assert run(Streamed, KINDS)["later turns"] > 20


def test_random_traffic_with_a_host_tier(run):
    seen = run(OnHost, CACHED, kv_transfer_config=None, **with_host(120), **EVENTS)
    assert seen["host hits"] > 20


@pytest.mark.usefixtures("ledger")
def test_random_traffic_in_an_elastic_pool(run):
    seen = run(Crowded, KINDS, kv_transfer_config=None, pool_factors=(2, 1), **with_host(120))
    assert min(seen["unmaps"], seen["host hits"]) > 0


@pytest.mark.parametrize("name", OFFLOADERS)
def test_random_traffic_beside_a_connector_that_stores(run, name):
    assert run(TrainedTraffic, KINDS, OFFLOADERS[name], **offloading(name))["blocks loaded"] > 5


def without_invalidation(engine, trainer):
    trainer.changes.apply = lambda *args: None


def without_old_ids(engine, trainer):
    engine.manager.adapters.is_outdated = lambda request: False


@pytest.mark.parametrize("fault", [without_invalidation, without_old_ids])
def test_the_oracle_catches_a_hit_on_other_weights(fault):
    def run_engines():
        for seed in range(16):
            traffic = TrainedTraffic(random_engine("dense", seed))
            fault(traffic.engine, traffic.trainer)
            traffic.run(400)

    with pytest.raises(WrongReadError):
        run_engines()


# One change


def test_an_adapters_change_leaves_the_others_their_blocks_in_both_tiers():
    engine, trainer = trained(24, **with_host(100), **EVENTS)
    HostTransfers(engine)
    router = Router.behind(engine)
    router.follows_host = True
    loras = [trainer.load("changed"), trainer.load("other"), None]
    for lora in loras:
        engine.serve(PROMPT, lora_request=lora)
    push_out_of_device(engine)
    engine.serve(PROMPT[:20], lora_request=loras[0])
    on_device, on_host = len(router.index), len(router.on_host)
    trainer.load("changed", loras[0])
    assert (on_device - len(router.index), on_host - len(router.on_host)) == (1, 3)
    assert [engine.serve(PROMPT, lora_request=lora) for lora in loras] == [0, 48, 48]
    assert engine.serve(PROMPT, lora_request=loras[0]) == 48


def test_a_request_that_runs_across_a_change_is_not_preempted_and_leaves_nothing():
    engine, trainer = trained()
    request = engine.add("running", PROMPT, 60)
    engine.step()
    trainer.update_model()
    engine.drain()
    assert request.num_preemptions == 0
    assert not cached_prefixes(engine.manager)
    assert [engine.serve(request.all_token_ids) for _ in range(2)] == [0, 96]


def test_a_queued_request_with_an_adapters_old_id_neither_hits_nor_publishes():
    engine, trainer = trained()
    old, new = trainer.load("policy"), trainer.load("policy")
    hits = [engine.serve(PROMPT, lora_request=lora) for lora in (old, new, old, new)]
    assert hits == [0, 0, 0, 48]


def test_a_request_whose_id_is_given_to_another_adapter_leaves_nothing():
    engine, trainer = trained()
    engine.add("running", PROMPT, 40, lora_request=(lora := trainer.load("first")))
    engine.step()
    trainer.load("second", lora)
    engine.drain()
    assert not cached_prefixes(engine.manager)


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_blocks_are_merged_across_a_change_only_if_they_are_kept(keeps_cache):
    engine, trainer = trained()
    for name in "ab":
        engine.add(name, range(16), 34)
    engine.step()
    trainer.update_model(keeps_cache)
    engine.drain()
    assert bool(engine.manager.num_merged_blocks) == keeps_cache


def test_kept_blocks_and_what_continues_them_are_hit_but_never_reach_the_host(vllm_log):
    engine, trainer = trained(24, **with_host(100))
    copies = HostTransfers(engine)
    engine.serve(on_host := range(500, 550))
    push_out_of_device(engine)
    engine.serve(PROMPT)
    trainer.update_model(keeps_cache=True)
    assert "Requests will hit what the old weights computed" in vllm_log.text
    num_stored = copies.seen["blocks stored"]
    assert [engine.serve(range(100)) for _ in range(2)] == [48, 96]
    assert (engine.manager.host.core.stats[:2], copies.seen["blocks stored"]) == (
        (0, 0),
        num_stored,
    )
    assert engine.serve(on_host) == 0
    for start in range(2000, 2800, 200):
        engine.serve(range(start, start + 150))
    assert [engine.serve(prompt) for prompt in (range(100), on_host)] == [0, 48]


@pytest.mark.parametrize("name", OFFLOADERS)
def test_a_connector_gives_no_hits_until_the_old_blocks_are_gone(name):
    engine, trainer = trained(**offloading(name))
    OFFLOADERS[name](engine)

    def hit_from_connector(prompt):
        engine.step()
        engine.drain()
        assert engine.scheduler.reset_prefix_cache()
        return engine.serve(prompt)

    engine.serve(PROMPT)
    assert hit_from_connector(PROMPT) == 48
    running = engine.add("running", range(100, 150), 40)
    engine.step()
    trainer.update_model()
    engine.drain()
    assert [hit_from_connector(prompt) for prompt in (PROMPT, running.all_token_ids)] == [0, 0]
    assert hit_from_connector(PROMPT) == 48


def test_a_connector_that_refuses_a_reset_is_asked_again():
    engine, _ = trained()
    answers = [False, False, True]
    reset = ConnectorReset(SimpleNamespace(reset_cache=lambda: answers.pop(0)), engine.manager)
    request, hits = engine.add("asking", PROMPT, 1), []
    reset.on_change()
    for _ in range(3):
        reset.schedule(lambda: None)
        hits.append(reset.get_num_new_matched_tokens(lambda *_: (32, True), request, 0))
    assert hits == [(0, False), (32, True), (32, True)]


def test_a_connector_with_no_reset_gives_no_more_hits_for_the_weights_that_changed(vllm_log):
    engine, trainer = trained(kv_transfer_config=transfer_config())
    lora = trainer.load("tuned")

    def offered(**fields):
        request = new_request("asking", list(PROMPT), 1, None, **fields)
        engine.scheduler.connector.offers["asking"] = 32, False
        return engine.scheduler.connector.get_num_new_matched_tokens(request, 0)[0]

    assert (offered(), offered(lora_request=lora)) == (32, 32)
    trainer.load("tuned", in_place_of=lora)
    assert (offered(), offered(lora_request=lora)) == (32, 0)
    trainer.update_model()
    assert (offered(), offered(xargs={"kv_transfer_params": {"do_remote_prefill": True}})) == (
        0,
        32,
    )
    assert "CheckedConnector offers no reset" in vllm_log.text
    assert [it.name for it in changing_features(engine.scheduler) if it.cause] == ["connector_hits"]


def test_an_image_that_is_encoded_between_two_changes_is_dropped_by_the_second():
    engine, trainer = trained(max_num_batched_tokens=16, max_num_seqs=4)
    engine.add_encoder(64)
    engine.add("late", range(80), 20, mm_features=[image("picture", 40, 30)])
    engine.step()
    trainer.update_model()
    while not engine.scheduler.encoder_cache_manager.cached:
        engine.step()
    trainer.update_model()
    assert not engine.scheduler.encoder_cache_manager.cached


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_an_image_is_encoded_again(keeps_cache):
    engine, trainer = trained()
    engine.add_encoder(64)
    engine.scheduler.max_num_scheduled_tokens = 16
    with_image = {"mm_features": [image("picture", 4, 30)]}
    engine.add("running", PROMPT, 4, **with_image)
    assert engine.step().scheduled_encoder_inputs
    trainer.update_model(keeps_cache)
    assert engine.step().scheduled_encoder_inputs
    engine.drain()
    assert engine.answers["running"] == continuation(PROMPT, 4)


@pytest.mark.parametrize("is_running", [False, True])
def test_an_adapters_old_id_shares_no_image_with_its_new_one(is_running):
    engine, trainer = trained(max_num_batched_tokens=16, max_num_seqs=4)
    engine.add_encoder(128)
    engine.scheduler.lora_config.enable_tower_connector_lora = True

    def ask(name, lora):
        engine.add(name, range(80), 4, lora_request=lora, mm_features=[image("picture", 40, 30)])

    def encoded():
        """The names under which the workers keep what they encode, as they were told them."""
        names = []
        while engine.scheduler.has_unfinished_requests():
            tell_workers(step := engine.step())
            names += [known[request] for request in step.scheduled_encoder_inputs]
        return names

    def tell_workers(step):
        known.update({it.req_id: it.mm_features[0].identifier for it in step.scheduled_new_reqs})

    known = {}
    ask("old", trainer.load("policy"))
    if is_running:
        tell_workers(engine.step())
    new = trainer.load("policy")
    assert len(of_old := encoded()) == 1
    ask("new", new)
    assert encoded() == ["picture"] != of_old


def test_a_load_without_lora_keeps_vllms_error():
    engine, trainer = trained()
    engine.scheduler.lora_config = None
    hooks = ExecutorHooks(trainer.changes, executor=None, has_reports=False)
    refuse = Mock(side_effect=RuntimeError("LoRA is not enabled"))
    with pytest.raises(RuntimeError, match="not enabled"):
        hooks.add_lora(refuse, LoRARequest("policy", 1, "/adapters/policy"))


@pytest.mark.parametrize("is_running", [False, True])
def test_the_store_of_routed_experts_is_reset_unless_a_request_runs(is_running, vllm_log):
    engine, trainer = trained()
    engine.add("asking", PROMPT, 2 if is_running else 1)
    engine.step()
    engine.scheduler.aux_output_connector = store = Mock()
    trainer.update_model()
    assert store.reset.called != is_running
    assert ("the old weights' routed experts" in vllm_log.text) == is_running


def test_a_recording_replays_no_hit_across_a_change(tmp_path):
    options = {"record": str(path := tmp_path / "trace.jsonl")}
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    engine, trainer = trained(additional_config=chosen)
    lora = trainer.load("policy")
    for _ in range(2):
        engine.serve(PROMPT, lora_request=lora)
        engine.serve(PROMPT)
        trainer.load("policy", lora)
    engine.add("running", PROMPT, 4)
    engine.step()
    trainer.update_model()
    engine.drain()
    engine.serve(PROMPT)
    engine.scheduler.recorder.close()
    ids = [request.prefixes[0] for request in load_trace(path).requests]
    assert [ids.index(first) for first in ids] == [0, 1, 2, 1, 1, 5]


# Calls


@pytest.mark.parametrize(
    ("method", "hit"), [("list_loras", 48), ("reload_weights", 0), ("of_a_trainer", 0), (print, 0)]
)
def test_a_call_that_fails_may_have_changed_the_weights(method, hit):
    def fail(*args):
        raise RuntimeError("halfway")

    engine, trainer = trained()
    hooks = EngineHooks(trainer.changes, ExecutorHooks(trainer.changes, None, has_reports=False))
    engine.serve(PROMPT)
    with pytest.raises(RuntimeError, match="halfway"):
        hooks.collective_rpc(fail, method)
    assert engine.serve(PROMPT) == hit


# A worker's own loads


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"old")
    return LoRARequest("policy", 1, str(tmp_path))


def read_files(lora):
    worker_manager.get_adapter_absolute_path(lora.lora_path)


def replace_with_same_size_and_mtime(file):
    stat = file.stat()
    (new := file.with_name("new")).write_bytes(b"new")
    os.utime(new, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    new.replace(file)


def test_a_load_is_a_change_only_if_the_adapters_own_files_differ(policy, tmp_path):
    hooks = loads.Loads(SimpleNamespace(list_adapters=lambda: {1}))

    def changed():
        hooks._load_adapter(read_files, policy)
        return hooks.take_report().changed

    assert not changed()
    (tmp_path / "trainer.log").write_text("step 2")
    assert not changed()
    replace_with_same_size_and_mtime(tmp_path / "adapter_model.safetensors")
    assert [changed(), changed()] == [{Adapter.of(policy)}, set()]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_loads_new_files_is_computed_again(policy, tmp_path, is_async):
    engine, _ = trained(async_scheduling=is_async)
    hooks = loads.Loads(SimpleNamespace(list_adapters=lambda: {1}))
    hooks._load_adapter(read_files, policy)
    engine.serve(PROMPT, lora_request=policy)
    replace_with_same_size_and_mtime(tmp_path / "adapter_model.safetensors")

    engine.add("tuned", PROMPT, 5, lora_request=policy)
    engine.add("base", PROMPT, 5)
    engine.dispatch()
    hooks._load_adapter(read_files, policy)
    loading = engine._in_flight[-1]
    loading.result = pickle.loads(pickle.dumps(hooks.sample_tokens(lambda: loading.result)))
    if is_async:
        engine.dispatch()
    while engine._in_flight:
        engine.settle()
    assert "tuned" not in engine.answers
    engine.drain()
    assert (engine.admitted_at["tuned"], engine.admitted_at["base"]) == ([48, 0], [0])
    assert engine.answers["tuned"] == engine.answers["base"] == continuation(PROMPT, 5)
