"""What stops start-up because kvtide cannot serve it."""

import pytest
import torch
import vllm
from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

import kvtide.vllm
from bare_scheduler import attention_group, build_scheduler, engine_config

FLAG = ("--kv-cache-backend", "kvtide")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            ["--kv-transfer-config", '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'],
            "ExampleConnector",
        ),
        (["--kv-offloading-size", "1"], "KV offloading"),
        (["--kv-events-config", '{"enable_kv_cache_events": true}'], "KV events"),
        (["--kv-cache-metrics"], "residency metrics"),
    ],
)
def test_unsupported_features_are_refused_with_the_flag_to_drop(configure, flags, cause):
    with pytest.raises(ValueError, match=f"does not support .*{cause}.* Drop {flags[0]}"):
        configure(*FLAG, *flags)


def test_auxiliary_output_is_refused():
    experts = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
    with pytest.raises(ValueError, match=r"auxiliary output.* Drop --enable-return-routed-experts"):
        engine_config("kvtide", hf_overrides=experts, enable_return_routed_experts=True)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("SlidingWindow", {"sliding_window": 32}),
        ("CrossAttention", {}),
        ("RSWA", {"rswa_window": 32}),
    ],
)
def test_other_layer_kinds_are_refused_by_name(kind, params):
    spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)
    layer = getattr(kinds, f"{kind}Manager").layer_config(spec, **params)
    groups = [attention_group(16), KVCacheGroup.from_layers({"layers.3": layer})]
    with pytest.raises(ValueError, match=rf"does not support {kind} layers \(layers.3\)"):
        build_scheduler(engine_config("kvtide"), 8, groups)


@pytest.mark.parametrize("version", ["0.34.0", "0.35.1", "0.35.0rc1", "0.35.01", "dev"])
def test_another_vllm_is_refused_only_with_the_flag(configure, monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    configure()
    with pytest.raises(ValueError, match=f"but {version} is installed. Run `pip install"):
        configure(*FLAG)


def test_a_local_build_of_the_supported_vllm_is_accepted(configure, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.35.0+cu130")
    assert configure(*FLAG).scheduler_config.get_scheduler_cls() is kvtide.vllm.AsyncScheduler


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (KVCacheManager, "cache_blocks", r"cache_blocks takes \(self\), not \(self request"),
        (scheduler.Scheduler, "schedule", "schedule no longer uses _preempt_request"),
    ],
)
def test_a_changed_seam_is_refused_by_name(configure, monkeypatch, owner, name, message):
    monkeypatch.setattr(owner, name, lambda self: None)
    with pytest.raises(ValueError, match=message):
        configure(*FLAG)
