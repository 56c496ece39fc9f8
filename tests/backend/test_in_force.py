"""What the log and the metrics say is in force."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
from prometheus_client import REGISTRY
from vllm.config import KVTransferConfig
from vllm.v1.metrics.loggers import StatLoggerManager

from kvtide.vllm._identity.computation import Identity
from kvtide.vllm._identity.worker import Part
from kvtide.vllm._in_force import features_of, log_features
from kvtide.vllm._metrics import Reporter
from kvtide.vllm._patches import wrap_all
from support.bare_scheduler import BLOCK_BYTES
from support.oracle import transfers
from support.oracle.connector import transfer_config
from support.oracle.disk import with_disk
from support.oracle.engine import CheckedEngine

ALL = {"prefix_caching", "adaptive_eviction", "admission", "reordering", "holds", "dedup"}


def offloading(num_blocks):
    extra = {"cpu_bytes_to_use": num_blocks * BLOCK_BYTES}
    fields = {"kv_role": "kv_both", "kv_connector_extra_config": extra}
    return {"kv_transfer_config": KVTransferConfig(kv_connector="OffloadingConnector", **fields)}


def engine_for(**settings):
    return CheckedEngine("kvtide", 65, max_model_len=512, **settings)


def lines_with(log, words):
    return [record.message for record in log.records if words in record.message]


@pytest.mark.parametrize(
    ("settings", "off", "cause"),
    [
        (dict, set(), None),
        (
            lambda: {"cache_aware_admission_window": 8},
            {"admission", "reordering", "holds"},
            "Drop that flag",
        ),
        (lambda: offloading(20), set(), None),
        (lambda: offloading(20) | {"max_num_inflight_kv_loads": 2}, set(), None),
        (
            lambda: offloading(500),
            {"adaptive_eviction", "reordering", "holds"},
            'Use the option "host" in its place',
        ),
        (
            lambda: {"kv_transfer_config": transfer_config()},
            {"reordering", "holds", "dedup"},
            "CheckedConnector",
        ),
    ],
    ids=["default", "window", "small connector", "limit on loads", "large connector", "unknown"],
)
def test_the_log_says_what_is_on_and_why_the_rest_is_not(settings, off, cause, vllm_log):
    engine_for(**settings())
    (line,) = lines_with(vllm_log, "is the KV cache backend")
    of_connector = {"connector_hits"} if "kv_transfer_config" in settings() else set()
    assert set(line.split("In force: ")[1].split(", ")) == (ALL | of_connector) - off
    assert ('"dedup": true' in line) == ("dedup" not in off)
    assert ('"admission": "adaptive"' in line) == ("admission" not in off)
    warnings = lines_with(vllm_log, "kvtide runs without")
    assert {warning.split()[3].rstrip(":") for warning in warnings} == off
    assert all(cause in warning for warning in warnings)


def test_what_the_operator_has_turned_off_gets_no_warning(vllm_log):
    options = {"dedup": False, "admission": "stock", "eviction": "lru"}
    engine_for(additional_config={"kv_cache_backend": "kvtide", "kv_cache_backend_config": options})
    assert lines_with(vllm_log, "In force")[0].endswith("In force: prefix_caching")
    assert not lines_with(vllm_log, "kvtide runs without")


def test_a_workers_refusal_corrects_the_log(vllm_log):
    scheduler = engine_for().scheduler
    log_features(scheduler, scheduler.features)
    scheduler.kv_cache_manager.disable_remaps("this runner is unknown")
    log_features(scheduler, scheduler.features)
    assert ["dedup" in line.split("In force")[1] for line in lines_with(vllm_log, "In force")] == [
        True,
        False,
    ]
    assert "this runner is unknown" in lines_with(vllm_log, "kvtide runs without dedup")[0]


def test_the_metric_has_each_feature_and_the_log_counts_a_connectors_hits(vllm_log):
    engine = engine_for(**offloading(500))
    scheduler, loggers = engine.scheduler, StatLoggerManager(engine.config)
    transfers.Offloading(engine)
    wrap_all(scheduler, Reporter(scheduler), "make_stats")

    def record(stock, *args, **kwargs):
        loggers.record(stats := stock(*args, **kwargs), None)
        return stats

    stock = scheduler.make_stats
    scheduler.make_stats = lambda *args, **kwargs: record(stock, *args, **kwargs)
    hits = [engine.serve([seed] * 401) for _ in range(3) for seed in range(6)]
    loggers.log()

    (line,) = lines_with(vllm_log, "kvtide has hit")
    assert sum(hits) / (18 * 401) > 0.6
    assert f"kvtide has hit {sum(hits) / (18 * 401):.1%} of all prompt tokens" in line
    assert "through the connector. With no connector, LRU would have hit" in line
    (metric,) = (each for each in REGISTRY.collect() if each.name == "vllm:kvtide_feature_info")
    states = {sample.labels["feature"]: sample.labels for sample in metric.samples}
    assert (states["dedup"]["state"], states["holds"]["state"]) == ("on", "off")
    assert "OffloadingConnector" in states["holds"]["cause"]


def test_the_metric_follows_a_feature_that_goes_off_while_the_engine_serves():
    engine = engine_for(**with_disk(40))
    reporter, loggers = Reporter(engine.scheduler), StatLoggerManager(engine.config)

    def off():
        loggers.record(reporter.make_stats(engine.scheduler.make_stats), None)
        (metric,) = (it for it in REGISTRY.collect() if it.name == "vllm:kvtide_feature_info")
        rows = [it.labels for it in metric.samples if it.value and "disk" in it.labels["feature"]]
        assert len(rows) == 3
        return {row["feature"]: row["cause"] for row in rows if row["state"] == "off"}

    assert off() == {}
    engine.manager.has_foreign_blocks = True
    assert off() == {"disk_writes": ANY}
    assert "a connector has loaded" in off()["disk_writes"]


def causes(scheduler):
    return {feature.name: feature.cause for feature in features_of(scheduler) if feature.cause}


def test_a_recording_that_has_ended_is_off(tmp_path, monkeypatch):
    monkeypatch.setattr("kvtide.vllm._record.MAX_REQUESTS", 1)
    options = {"record": str(tmp_path / "trace")}
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    engine = engine_for(additional_config=chosen)
    for off in (set(), {"recording"}):
        engine.serve([1] * 40)
        assert causes(engine.scheduler).keys() == off


@pytest.mark.parametrize(
    ("algorithm", "seed", "off"),
    [("sha256", None, set()), ("xxhash", "7", set()), ("xxhash", None, {"disk_sharing"})],
)
def test_hashes_that_are_seeded_at_each_start_share_no_disk(algorithm, seed, off, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    if seed is not None:
        monkeypatch.setenv("PYTHONHASHSEED", seed)
    engine = engine_for(prefix_caching_hash_algo=algorithm, **with_disk(40))
    executor = SimpleNamespace(collective_rpc=lambda _: [Part("weights")])
    engine.manager.identity = Identity(engine.scheduler, executor, changes=None)
    assert causes(engine.scheduler).keys() == off


def test_an_engine_in_its_callers_process_cannot_sleep_by_itself():
    scheduler = engine_for().scheduler
    scheduler.options = replace(scheduler.options, memory="elastic", sleep_after_s=30)
    assert "sleep" not in causes(scheduler)
    scheduler.has_loop = False
    assert "VLLM_ENABLE_V1_MULTIPROCESSING" in causes(scheduler)["sleep"]


def test_the_manual_explains_every_feature():
    manual = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    listed = manual.split("### Features")[1]
    assert not [
        it.name for it in features_of(engine_for().scheduler) if f"`{it.name}`" not in listed
    ]
