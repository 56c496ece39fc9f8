"""Each way to choose the backend, and each reason that it refuses to start."""

import dataclasses
import pickle
import re

import pytest
import torch
import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

import kvtide.vllm
from bare_scheduler import attention_group, build_scheduler, engine_config, model_path
from kvtide.vllm._manager import CacheManager

FLAG = ("--kv-cache-backend", "kvtide")


@pytest.fixture(scope="module")
def configure():
    """The config that `vllm serve` builds from these flags."""
    parser = make_arg_parser(FlexibleArgumentParser())

    def configure(*flags):
        args = parser.parse_args(["--model", model_path(), "--skip-tokenizer-init", *flags])
        return AsyncEngineArgs.from_cli_args(args).create_engine_config()

    return configure


def chosen(config):
    return config.scheduler_config.get_scheduler_cls()


def test_the_flag_picks_the_scheduler_and_leaves_scheduler_cls_unset(configure):
    config = configure(*FLAG)
    assert chosen(config) is kvtide.vllm.AsyncScheduler
    assert config.scheduler_config.scheduler_cls is None
    assert chosen(configure(*FLAG, "--no-async-scheduling")) is kvtide.vllm.Scheduler


def test_the_choice_survives_the_trip_to_the_engine_and_copying(configure):
    config = configure(*FLAG)
    assert chosen(pickle.loads(pickle.dumps(config))) is kvtide.vllm.AsyncScheduler
    assert chosen(dataclasses.replace(config)) is kvtide.vllm.AsyncScheduler


def test_without_the_flag_nothing_changes_even_beside_an_engine_that_has_it(configure):
    assert type(build_scheduler(configure(*FLAG), 8).kv_cache_manager) is CacheManager
    config = configure()
    assert config.additional_config == {}
    assert chosen(config) is async_scheduler.AsyncScheduler
    assert type(build_scheduler(config, 8).kv_cache_manager) is KVCacheManager


@pytest.mark.parametrize(
    "options",
    [
        ["--kv-cache-backend-config", '{"eviction": "lru"}'],
        ["--kv-cache-backend-config.eviction", "lru"],
        ["--kv_cache_backend_config={}"],
    ],
)
def test_options_keep_the_users_other_additional_config(configure, options):
    config = configure(*FLAG, *options, "--additional-config", '{"theirs": 1}')
    assert chosen(config) is kvtide.vllm.AsyncScheduler
    assert config.additional_config["theirs"] == 1


@pytest.mark.parametrize(
    "text",
    [
        "kv-cache-backend: kvtide",
        "kv_cache_backend: kvtide\r\nkv_cache_backend_config:\r\n  eviction: lru\r\n",
        "\ufeffkv-cache-backend: 'kvtide'\nkv-cache-backend-config: '{\"eviction\": \"lru\"}'",
    ],
)
def test_a_config_file_chooses_and_the_command_line_overrides_it(configure, tmp_path, text):
    (file := tmp_path / "serve.yaml").write_text(text, encoding="utf-8")
    assert chosen(configure("--config", str(file))) is kvtide.vllm.AsyncScheduler
    overridden = configure("--config", str(file), "--kv-cache-backend", "default")
    assert chosen(overridden) is async_scheduler.AsyncScheduler


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"evicton": "lru"}', "Unknown kvtide option 'evicton'. Did you mean 'eviction'?"),
        ('{"eviction": "fifo"}', "Unknown kvtide eviction 'fifo'. Choose from: lru."),
        ('{"eviction": ["lru"]}', "Unknown kvtide eviction ['lru']."),
        ("eviction=lru", "not valid JSON"),
        ("[]", "must be an object"),
    ],
)
def test_bad_options_are_refused_by_name(configure, capsys, options, message):
    with pytest.raises(SystemExit):
        configure(*FLAG, "--kv-cache-backend-config", options)
    assert message in capsys.readouterr().err
    offline = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    with pytest.raises(ValueError, match=re.escape(message)):
        engine_config("kvtide", additional_config=offline)


@pytest.mark.parametrize(
    ("additional_config", "message"),
    [
        ({"kv_cache_backend": "KVTide"}, "Did you mean 'kvtide'"),
        ({"kv-cache-backend": "kvtide"}, "Did you mean 'kv_cache_backend'"),
        ({"kv_cache_backend_config": {}}, "no backend is chosen"),
    ],
)
def test_a_half_made_choice_is_not_ignored(additional_config, message):
    with pytest.raises(ValueError, match=message):
        engine_config("kvtide", additional_config=additional_config)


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
    assert chosen(configure(*FLAG)) is kvtide.vllm.AsyncScheduler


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


class CountingScheduler(scheduler.Scheduler):
    num_steps = 0

    def schedule(self, *args, **kwargs):
        self.num_steps += 1
        return super().schedule(*args, **kwargs)


class SelfManagingScheduler(scheduler.Scheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kv_cache_manager = object()


def test_a_users_scheduler_is_composed_with():
    composed = build_scheduler(engine_config("kvtide", scheduler_cls=CountingScheduler), 8)
    composed.schedule()
    assert composed.num_steps == 1
    assert type(composed.kv_cache_manager) is CacheManager


def test_a_scheduler_that_would_bypass_kvtide_is_refused_by_name():
    with pytest.raises(ValueError, match="SchedulerInterface, which does not extend"):
        engine_config("kvtide", scheduler_cls=SchedulerInterface)
    with pytest.raises(ValueError, match="SelfManagingScheduler, which builds a cache manager"):
        build_scheduler(engine_config("kvtide", scheduler_cls=SelfManagingScheduler), 8)
