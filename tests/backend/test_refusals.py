"""What stops start-up because kvtide cannot serve it."""

import json

import pytest
from vllm.config import KVTransferConfig
from vllm.v1.core import single_type_kv_cache_manager as kinds

import kvtide.vllm
from kvtide.vllm._cache import layout
from kvtide.vllm._config_checks import require_supported_config
from kvtide.vllm._options import Options
from support.bare_scheduler import attention_group, build_scheduler, engine_config, state_group
from support.oracle.connector import transfer_config
from support.oracle.engine import checked_config
from support.oracle.models import hybrid, window_group
from support.vllm_releases import HISPARSE_KINDS, needs_0_35

FLAG = ("--kv-cache-backend", "kvtide")
EXPERTS = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4}


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def connector_flags(name, **extra):
    return ["--kv-transfer-config", json.dumps(connector(name, **extra))]


LAZY = connector("SimpleCPUOffloadConnector", lazy_offload=True)
# vLLM cannot even import LMCache's connector without that package.
LAZY_LMCACHE = connector("CheckedConnector", **{"lmcache.mp.lazy_offload": True}) | {
    "kv_connector_module_path": "support.oracle.connector"
}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (connector_flags("UMBPStoreConnector", lazy_offload=True), "UMBPStoreConnector"),
        (connector_flags("MultiConnector", connectors=[LAZY]), 'SimpleCPU.* Drop "lazy_offload"'),
        (["--kv-transfer-config", json.dumps(LAZY_LMCACHE)], 'Drop "lmcache.mp.lazy_offload"'),
        (["--kv-cache-metrics"], "residency metrics.* Drop --kv-cache-metrics"),
    ],
)
def test_unsupported_features_are_refused_with_the_flag_to_drop(configure, flags, cause):
    with pytest.raises(ValueError, match=f"does not support .*{cause}"):
        configure(*FLAG, *flags)


def test_simple_offloading_is_refused_beside_a_load_that_can_be_withdrawn(configure):
    def start(other):
        children = [connector("SimpleCPUOffloadConnector"), connector(other)]
        both = connector("MultiConnector", connectors=children)
        both["kv_load_failure_policy"] = "recompute"
        configure(*FLAG, "--kv-transfer-config", json.dumps(both))

    start("NixlConnector")
    with pytest.raises(ValueError, match="ExampleConnector's failed loads beside SimpleCPU"):
        start("ExampleConnector")


def test_a_multi_connector_can_be_elastic_if_its_children_can(configure):
    def start(child):
        flags = connector_flags("MultiConnector", connectors=[connector(child)])
        configure(*FLAG, *flags, "--kv-cache-backend-config", '{"memory": "elastic"}')

    start("ExampleConnector")
    with pytest.raises(ValueError, match="NixlConnector registers the KV memory"):
        start("NixlConnector")


def test_a_host_tier_is_refused_with_fault_tolerance():
    config = engine_config("kvtide")
    config.parallel_config.enable_fault_tolerance = True
    require_supported_config(config)
    config.additional_config["kv_cache_backend_config"] = {"host": "1GiB"}
    with pytest.raises(ValueError, match="a failed step can lose copies"):
        require_supported_config(config)


def test_the_hisparse_connector_is_refused_by_name():
    config = engine_config("kvtide")
    config.kv_transfer_config = KVTransferConfig(**connector("HiSparseConnector"))
    with pytest.raises(ValueError, match=r"HiSparseConnector.* Drop --kv-transfer-config"):
        build_scheduler(config, 8)


@pytest.mark.parametrize("flags", [connector_flags("NixlConnector"), ["--kv-offloading-size", "1"]])
def test_other_connectors_are_accepted(configure, flags):
    config = configure(*FLAG, *flags)
    assert config.scheduler_config.get_scheduler_cls() is kvtide.vllm.AsyncScheduler


def elastic_flags(**options):
    return (*FLAG, "--kv-cache-backend-config", json.dumps({"memory": "elastic"} | options))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (connector_flags("LMCacheConnectorV1"), "LMCacheConnectorV1 registers the KV memory"),
        (connector_flags("NixlConnector"), "NixlConnector registers the KV memory"),
        (["--distributed-executor-backend", "external_launcher"], "each rank has a scheduler"),
    ],
)
def test_what_cannot_be_elastic_is_refused_with_the_reason(configure, flags, cause):
    with pytest.raises(ValueError, match=f"cannot be elastic: .*{cause}"):
        configure(*elastic_flags(), *flags)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_elastic_ep": True}, "--enable-elastic-ep"),
        ({"enable_fault_tolerance": True}, "--enable-fault-tolerance"),
        ({"data_parallel_size": 2}, "--enable-nccl-comm-suspend"),
        ({"distributed_executor_backend": "my.Executor"}, "not 'my.Executor'"),
    ],
)
def test_parallelism_that_cannot_be_elastic_is_refused_by_name(settings, cause):
    config = engine_config("kvtide", hf_overrides=EXPERTS)
    config.model_config.enable_nccl_comm_suspend = True
    vars(config.parallel_config).update(settings)
    require_supported_config(config)
    config.additional_config["kv_cache_backend_config"] = {"memory": "elastic"}
    with pytest.raises(ValueError, match=f"cannot be elastic: .*{cause}"):
        require_supported_config(config)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": "lots"}, "\"budget\": 'lots' is not a size"),
        ({"budget": True}, "is not a size"),
        ({"min": "150%"}, "more than 100%"),
        ({"max": 0}, "more than nothing"),
        ({"pool": " "}, "must be some text"),
        ({"memory": "fixed", "max": "1g"}, "need elastic memory"),
        ({"budjet": "1g"}, "Did you mean 'budget'"),
    ],
)
def test_a_bad_option_for_sharing_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Options.parse(options)


@pytest.mark.parametrize(
    ("options", "is_elastic"),
    [
        ({}, False),
        ({"name": "chat"}, False),
        ({"memory": "elastic"}, True),
        *(({key: "1g"}, True) for key in ("pool", "budget", "min", "max")),
    ],
)
def test_memory_is_elastic_once_sharing_is_asked_for(options, is_elastic):
    assert Options.parse(options).is_elastic == is_elastic


@pytest.mark.parametrize(
    ("kind", "params"),
    [*((kind, {}) for kind in HISPARSE_KINDS), ("HiSparseHot", {"blocks_per_request": 2})],
)
def test_hisparse_layers_are_refused_by_name(kind, params):
    group = attention_group(16, manager=getattr(kinds, f"{kind}Manager"), **params)
    with pytest.raises(ValueError, match=rf"does not support {kind} layers \(attention\)"):
        build_scheduler(engine_config("kvtide"), 8, [attention_group(16), group])


@needs_0_35
def test_a_retention_interval_is_accepted_for_states_that_are_not_cached():
    config = engine_config(
        "kvtide", enable_prefix_caching=False, prefix_cache_retention_interval=32
    )
    groups = [attention_group(16), state_group(64, is_cached=False)]
    assert not build_scheduler(config, 64, groups).kv_cache_manager.enable_caching


def test_every_other_kind_in_vllm_has_a_rule():
    managers = [it for it in vars(kinds).values() if isinstance(it, type)]
    concrete = {it for it in managers if kinds.SingleTypeKVCacheManager in it.__mro__[1:]}
    assert {it for it in concrete if "HiSparse" not in it.__name__} == layout._KINDS.keys()


@pytest.mark.parametrize(
    ("groups", "settings", "message"),
    [
        (
            None,
            {"drafts": 5, "max_num_batched_tokens": 5, "max_num_seqs": 1},
            "can take 5 tokens, but with 5 speculative tokens a request can need 6",
        ),
        (
            None,
            {"drafts": 3, "reads_ahead": 3, "long_prefill_token_threshold": 2},
            "can take 2 tokens a step, but this drafter needs its last 3",
        ),
        (hybrid(4, 4), {"drafts": 4}, "4 speculative tokens can cross two .* blocks of 4"),
        (None, {"prefix_cache_retention_interval": 32}, "retention-interval has no effect"),
        (
            [window_group(16, 32)],
            {"prefix_cache_retention_interval": 24},
            "of the 16 tokens.* got 24",
        ),
        ([window_group(16, 32)], {"kv_transfer_config": transfer_config()}, 'policy" to "fail"'),
        ([state_group(16), state_group(32)], {}, "states must have the same block size"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_numbers(groups, settings, message):
    with pytest.raises(ValueError, match=message):
        build_scheduler(checked_config("kvtide", **settings), 64, groups)
