"""From each way of choosing the backend to the scheduler that the engine builds."""

import dataclasses
import pickle
import re
import subprocess
import sys

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.interface import SchedulerInterface

import kvtide.vllm
from kvtide.vllm._cache.manager import CacheManager
from support.bare_scheduler import build_scheduler, engine_config

FLAG = ("--kv-cache-backend", "kvtide")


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


def test_a_copy_with_another_choice_leaves_the_original_alone(configure):
    stock, ours = configure(), configure(*FLAG)
    turned_on = dataclasses.replace(stock, additional_config=ours.additional_config)
    turned_off = dataclasses.replace(ours, additional_config={"kv_cache_backend": "default"})
    assert chosen(turned_on) is chosen(ours) is kvtide.vllm.AsyncScheduler
    assert chosen(turned_off) is chosen(stock) is async_scheduler.AsyncScheduler


def test_a_config_built_before_plugins_load_still_gets_kvtide():
    script = """if True:
        import sys
        from vllm.config import VllmConfig
        from vllm.v1.engine.core import EngineCore

        def executor(config):
            sys.exit(config.scheduler_config.get_scheduler_cls().__module__)

        EngineCore(VllmConfig(additional_config={"kv_cache_backend": "kvtide"}), executor, False)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("kvtide.vllm._scheduler\n")


def test_the_flag_counts_when_the_method_is_looked_up_before_the_plugin_loads():
    script = """if True:
        from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        def make_parser():
            return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())

        print(EngineArgs.from_cli_args(make_parser().parse_args()).additional_config)
    """
    command = [sys.executable, "-c", script, *FLAG]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.endswith("{'kv_cache_backend': 'kvtide'}\n")


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))


@pytest.mark.parametrize(
    "flags",
    [
        [*FLAG, "--additional-config", '{"theirs": 1}'],
        ["--additional-config", '{"theirs": 1}', *FLAG],
        [*FLAG, "--additional-config.theirs", "1"],
    ],
)
def test_the_parsers_result_alone_has_the_choice(parser, flags):
    """Programs pick the fields out of a namespace themselves, and build on vLLM's parser."""
    child = FlexibleArgumentParser(parents=[parser], add_help=False)
    commands = FlexibleArgumentParser()
    commands.add_subparsers().add_parser("run", parents=[parser], add_help=False)
    results = (
        parser.parse_args(flags),
        child.parse_args(flags),
        commands.parse_args(["run", *flags]),
    )
    for args in results:
        assert args.additional_config == {"theirs": 1, "kv_cache_backend": "kvtide"}
    assert parser.parse_args([]).additional_config == {}


def test_a_choice_that_a_program_writes_into_the_namespace_counts(parser):
    args = parser.parse_args([])
    args.kv_cache_backend = "kvtide"
    assert AsyncEngineArgs.from_cli_args(args).additional_config == {"kv_cache_backend": "kvtide"}


def test_an_additional_config_that_cannot_carry_the_choice_is_refused(parser, capsys):
    with pytest.raises(SystemExit):
        parser.parse_args([*FLAG, "--additional-config", "theirs"])
    assert "needs --additional-config to be a JSON object: 'theirs'" in capsys.readouterr().err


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


def test_dedup_is_on_unless_a_flag_or_a_file_turns_it_off(configure, tmp_path):
    def uses_dedup(*flags):
        return build_scheduler(configure(*FLAG, *flags), 8).kv_cache_manager.uses_dedup

    (file := tmp_path / "serve.yaml").write_text("kv-cache-backend-config:\n  dedup: false")
    assert uses_dedup()
    assert not uses_dedup("--kv-cache-backend-config", '{"dedup": false}')
    assert not uses_dedup("--kv-cache-backend-config.dedup", "false")
    assert not uses_dedup("--config", str(file))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('{"evicton": "lru"}', "Unknown kvtide option 'evicton'. Did you mean 'eviction'?"),
        ('{"eviction": "fifo"}', "Unknown kvtide eviction 'fifo'. Choose from: adaptive, lru."),
        ('{"eviction": ["lru"]}', "Unknown kvtide eviction ['lru']."),
        ('{"dedup": "false"}', "dedup 'false'. Did you mean false, with no quotes?"),
        ('{"dedup": 0}', "Unknown kvtide dedup 0. Choose from: true, false."),
        ("eviction=lru", "not valid JSON"),
        pytest.param("[" * 5000, "not valid JSON", id="nested"),
        pytest.param("9" * 5000, "not valid JSON", id="huge"),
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
        ({"KV_CACHE_BACKEND": "kvtide"}, "Did you mean 'kv_cache_backend'"),
        ({"kvcache_backed": "kvtide"}, "Did you mean 'kv_cache_backend'"),
        ({"kv_cache_backend_conf": {}}, "Did you mean 'kv_cache_backend_config'"),
        ({"kv_cache_backend_options": {}}, "Unknown additional_config key"),
        ({"kv_cache_backend_config": {}}, "no backend is chosen"),
    ],
)
def test_a_half_made_choice_is_not_ignored(additional_config, message):
    with pytest.raises(ValueError, match=message):
        engine_config("kvtide", additional_config=additional_config)


def test_the_keys_of_other_plugins_are_left_alone():
    theirs = dict.fromkeys(["kv_cache_dtype", "cache_backend_url", "gdn_prefill_backend"], 1)
    assert chosen(engine_config("default", additional_config=theirs)) is scheduler.Scheduler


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


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("prefix_lm_scheduler.PrefixLMScheduler", "KvtidePrefixLMAsyncScheduler"),
        ("diffusion_scheduler.DiffusionAsyncScheduler", "KvtideDiffusionAsyncScheduler"),
    ],
)
def test_a_models_own_scheduler_is_composed_with(given, expected):
    path = f"vllm.v1.core.sched.{given}"
    composed = chosen(engine_config("kvtide", scheduler_cls=path, async_scheduling=True))
    assert composed.__name__ == expected
    assert issubclass(composed, kvtide.vllm.Scheduler)
    assert issubclass(composed, async_scheduler.AsyncScheduler)


def test_a_subclass_of_the_scheduler_config_is_refused_not_replaced():
    config = engine_config("default")
    config.scheduler_config.__class__ = type("Theirs", (type(config.scheduler_config),), {})
    with pytest.raises(ValueError, match="cannot run with Theirs"):
        dataclasses.replace(config, additional_config={"kv_cache_backend": "kvtide"})


def test_a_scheduler_that_would_bypass_kvtide_is_refused_by_name():
    with pytest.raises(ValueError, match="SchedulerInterface, which does not extend"):
        engine_config("kvtide", scheduler_cls=SchedulerInterface)
    with pytest.raises(ValueError, match="SelfManagingScheduler, which builds a cache manager"):
        build_scheduler(engine_config("kvtide", scheduler_cls=SelfManagingScheduler), 8)
