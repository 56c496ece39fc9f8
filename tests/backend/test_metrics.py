"""The front end's side of the metrics. `tests/e2e/test_serving.py` has a real server's."""

from prometheus_client import REGISTRY
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from kvtide.vllm._metrics import Reporter
from support.bare_scheduler import engine_config
from support.oracle.engine import CheckedEngine


def test_two_engines_in_one_process_report_and_vllms_loggers_see_nothing_of_it():
    config = engine_config("kvtide")
    labels = {"model_name": config.model_config.served_model_name, "engine": "0"}
    for size, loggers in enumerate([StatLoggerManager(config), StatLoggerManager(config)], start=1):
        stats = SchedulerStats(num_kv_fetch_reqs_by_stage={"kvtide:mapped_bytes": size})
        loggers.record(stats, None)
        assert REGISTRY.get_sample_value("vllm:kvtide_mapped_bytes", labels) == size
        assert stats.num_kv_fetch_reqs_by_stage == {}


def test_an_api_server_that_gets_only_some_reports_logs_the_whole_hit_rate(vllm_log):
    engine = CheckedEngine("kvtide", 65, max_model_len=512)
    reporter, loggers = Reporter(engine.scheduler), StatLoggerManager(engine.config)
    assert engine.serve([1] * 100) == 0
    reporter.make_stats(engine.scheduler.make_stats)  # This one goes to another server.
    assert engine.serve([1] * 100) == 96
    loggers.record(reporter.make_stats(engine.scheduler.make_stats), None)
    loggers.log()
    assert "kvtide has hit 48.0% of all prompt tokens. LRU would have hit 48.0%" in vllm_log.text
