"""The front end's side of the metrics. `tests/test_serving.py` has a real server's."""

from prometheus_client import REGISTRY
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from support.bare_scheduler import engine_config


def test_two_engines_in_one_process_report_and_vllms_loggers_see_nothing_of_it():
    config = engine_config("kvtide")
    labels = {"model_name": config.model_config.served_model_name, "engine": "0"}
    for size, loggers in enumerate([StatLoggerManager(config), StatLoggerManager(config)], start=1):
        stats = SchedulerStats(num_kv_fetch_reqs_by_stage={"kvtide:mapped_bytes": size})
        loggers.record(stats, None)
        assert REGISTRY.get_sample_value("vllm:kvtide_mapped_bytes", labels) == size
        assert stats.num_kv_fetch_reqs_by_stage == {}
