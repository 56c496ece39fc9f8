"""The version policy, on copies of the installed vLLM's source with some of it changed."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import vllm
from vllm.config import VllmConfig
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import scheduler

import kvtide.vllm
from kvtide.vllm import _compat
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._compat import checks, features, source
from kvtide.vllm._compat.__main__ import main
from kvtide.vllm._compat.checks import Snapshot
from support.bare_scheduler import attention_group, build_scheduler, state_group

FLAG = ("--kv-cache-backend", "kvtide")
ALLOW = (*FLAG, "--kv-cache-backend-config.allow_untested_vllm", "true")
RELEASE = _compat.release_of(vllm.__version__)
INSTALLED = Path(vllm.__file__).parent
MANAGER, SCHEDULER = "v1/core/kv_cache_manager.py", "v1/core/sched/scheduler.py"


def with_a_statement_added(text, name):
    """The source with other logic in the last function of this name, or of this class."""
    tree = ast.parse(text)
    *_, node = (it for it in ast.walk(tree) if getattr(it, "name", None) == name)
    function = node.body[-1] if isinstance(node, ast.ClassDef) else node
    function.body.append(ast.Pass())
    return ast.unparse(tree)


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Points the checks at a vLLM with another version, and with one file edited."""

    def forget():
        for cached in (_compat._in_source, _compat._nearest_release, _compat._warn_once):
            cached.cache_clear()

    def fork(version, file=None, edit=None):
        monkeypatch.setattr(vllm, "__version__", version)
        if file is None:
            return
        stock, copy = INSTALLED, tmp_path
        for part in Path(file).parts:
            copy.mkdir(exist_ok=True)
            for entry in stock.iterdir():
                if entry.name != part:
                    (copy / entry.name).symlink_to(entry)
            stock, copy = stock / part, copy / part
        copy.write_text(edited := edit(stock.read_text()))
        assert edited != stock.read_text()
        monkeypatch.setattr(_compat, "installed_source", lambda: source.Source(tmp_path))
        forget()
        cleanups.append(forget)

    cleanups = []
    yield fork
    for cleanup in cleanups:
        cleanup()


def is_served(config):
    return config.scheduler_config.get_scheduler_cls() is kvtide.vllm.AsyncScheduler


@pytest.mark.parametrize("rest", ["1", "0+cu130", "0.post1", "12.dev3+gabcdef", "0rc1"])
def test_a_patch_release_or_a_build_that_passes_is_accepted(configure, fork, rest):
    fork(f"{RELEASE}.{rest}")
    assert is_served(configure(*FLAG))


@pytest.mark.parametrize("version", ["0.34.0", "0.99.0", f"{RELEASE}0.0", "1.35.0", "dev"])
def test_another_release_needs_the_option(configure, fork, version):
    fork(version)
    configure()
    with pytest.raises(ValueError, match=f"but {version} is installed.*allow_untested_vllm"):
        configure(*FLAG)
    assert is_served(configure(*ALLOW))


def test_a_fork_may_change_what_kvtide_does_not_rely_on(configure, fork):
    # Printing the tree again also drops every comment, and lays every line out anew.
    fork(f"{RELEASE}.1", MANAGER, lambda text: with_a_statement_added(text, "new_empty"))
    assert is_served(configure(*FLAG))


@pytest.mark.parametrize("version", [f"{RELEASE}.1", "0.99.0"])
def test_changed_logic_is_refused_by_name_unless_it_is_allowed(configure, fork, version):
    fork(version, MANAGER, lambda text: with_a_statement_added(text, "allocate_slots"))
    with pytest.raises(ValueError, match=r"allocate_slots has changed.*allow_untested_vllm"):
        configure(*FLAG)
    assert is_served(configure(*ALLOW))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "config/vllm.py",
            "def num_scheduled_spec_tokens",
            "def num_drafts",
            "VllmConfig.num_scheduled_spec_tokens is missing",
        ),
        ("v1/request.py", "self.resumable =", "self.resumes =", "Request.resumable is missing"),
        ("v1/kv_cache_interface.py", "class KVCacheGroup:", "class G:", "KVCacheGroup is missing"),
        (MANAGER, "def take_events(self", "def take_events(self, most=1", r"takes \(self most=\)"),
        (
            SCHEDULER,
            "self.kv_cache_manager.new_step_starts()",
            "self.kv_cache_manager.new_step_starts(); self.kv_cache_manager.defragment()",
            "uses KVCacheManager.defragment, which is new",
        ),
    ],
)
def test_a_changed_name_is_refused_even_with_the_option(configure, fork, file, old, new, message):
    fork(f"{RELEASE}.1", file, lambda text: text.replace(old, new))
    with pytest.raises(ValueError, match=message) as refusal:
        configure(*ALLOW)
    assert "allow_untested_vllm" not in str(refusal.value)


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (KVCacheManager, "cache_blocks", r"cache_blocks takes \(self\), not \(self request"),
        (scheduler.Scheduler, "_drain_deferred_frees", "frees no longer uses block_pool"),
    ],
)
def test_what_a_plugin_replaces_is_refused_by_name(configure, monkeypatch, owner, name, message):
    monkeypatch.setattr(owner, name, lambda self: None)
    with pytest.raises(ValueError, match=message):
        configure(*FLAG)


def test_what_a_plugin_removes_is_refused_by_name(configure, monkeypatch):
    config = configure(*FLAG)
    monkeypatch.delattr(VllmConfig, "num_scheduled_spec_tokens")
    with pytest.raises(ValueError, match="num_scheduled_spec_tokens is missing"):
        build_scheduler(config, 8)


def test_a_changed_kind_of_layer_costs_only_the_models_that_have_it(configure, fork):
    file = "v1/core/single_type_kv_cache_manager.py"
    fork(f"{RELEASE}.1", file, lambda text: with_a_statement_added(text, "MambaManager"))
    build_scheduler(configure(*FLAG), 8)
    with pytest.raises(ValueError, match=r"cannot run Mamba .*:MambaManager\.\w+ has changed"):
        build_scheduler(configure(*FLAG), 64, [attention_group(16), state_group(16)])


@pytest.mark.parametrize(
    ("file", "function", "flags", "feature"),
    [
        (
            "v1/worker/gpu_worker.py",
            "extend_kv_cache",
            ["--kv-cache-backend-config.memory", "elastic"],
            "elastic memory",
        ),
        (
            MANAGER,
            "take_events",
            ["--kv-events-config.enable_kv_cache_events", "true"],
            "KV events",
        ),
        (MANAGER, "record_blocks_for_zeroing", ["--kv-offloading-size", "1"], "KV connectors"),
    ],
)
def test_a_broken_feature_is_refused_only_if_it_is_asked_for(
    configure, fork, file, function, flags, feature
):
    fork(f"{RELEASE}.1", file, lambda text: with_a_statement_added(text, function))
    build_scheduler(configure(*FLAG), 8)
    with pytest.raises(ValueError, match=f"cannot run {feature}: .*{function} has changed"):
        configure(*FLAG, *flags)


def test_a_default_feature_that_is_broken_is_left_out_with_a_warning(configure, fork, vllm_log):
    fork(f"{RELEASE}.1", "v1/metrics/loggers.py", lambda text: text.replace("_gauge_cls", "_gauge"))
    assert is_served(configure(*FLAG))
    assert "runs without its metrics" in vllm_log.text
    assert "PrometheusStatLogger._gauge_cls is missing" in vllm_log.text


def test_hashing_is_left_to_a_plugin_that_replaces_it(monkeypatch):
    assert _compat.can_run(features.HASHING, None)
    monkeypatch.setattr(kv_cache_utils, "hash_block_tokens", lambda *arguments: b"")
    assert "hash_block_tokens is replaced by" in _compat.why_not(features.HASHING, None)


def test_the_manager_has_every_member_that_a_supported_scheduler_uses(configure):
    manager = build_scheduler(configure(*FLAG), 8).kv_cache_manager
    assert type(manager) is CacheManager
    for release in _compat.RELEASES:
        assert [
            it for it in Snapshot.load(release).manager_members if not hasattr(manager, it)
        ] == []


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ('def f(a: int) -> int:\n    """Doc."""\n    return (a+1)  # Why.', True),
        ("def f(a): return a + 2", False),
        ("def f(a): return a - 1", False),
        ("def f(a): return a + True", False),
        ("def f(a=0): return a + 1", False),
    ],
)
def test_a_fingerprint_follows_only_what_the_code_does(other, is_same):
    first, second = (source.fingerprint(ast.parse(it)) for it in ("def f(a): return a + 1", other))
    assert (first == second) == is_same


def report(*arguments):
    command = [sys.executable, "-m", "kvtide.vllm._compat", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def edited_wheel(folder, name, edit):
    with zipfile.ZipFile(wheel := folder / "a wheel.whl", "w") as archive:
        archive.writestr("vllm-0.99.0.dist-info/METADATA", "Name: vllm\nVersion: 0.99.0\n")
        for file in INSTALLED.rglob("*.py"):
            text = file.read_bytes()
            if file.name == name:
                text = edit(text)
            archive.writestr(f"vllm/{file.relative_to(INSTALLED)}", text)
    return wheel


def test_the_report_on_a_wheel_names_each_change_under_its_feature(tmp_path):
    wheel = edited_wheel(
        tmp_path, "qwen_gdn_linear_attn.py", lambda it: with_a_statement_added(it, "_forward_core")
    )
    result = report(wheel)
    assert result.returncode == 1
    assert result.stdout.count("DIFFERS") == 1
    lines = result.stdout.splitlines()
    assert lines[-2] == "DIFFERS  its Gated DeltaNet kernels"
    assert lines[-1].endswith("._forward_core has changed")


@pytest.mark.parametrize(("call", "status"), [(b"bind_connector_metadata", 0), (b"bind", 1)])
def test_a_release_is_recorded_only_if_every_feature_runs_on_it(
    call, status, tmp_path, monkeypatch, capsys
):
    wheel = edited_wheel(
        tmp_path, "kv_connector.py", lambda it: it.replace(b"bind_connector_metadata", call)
    )
    monkeypatch.setattr(checks, "SNAPSHOTS", tmp_path)
    monkeypatch.setattr(sys, "argv", ["compat", "--record", str(wheel)])
    assert main() == status
    assert (tmp_path / "0.99.json").exists() == (status == 0)
    assert ("no longer uses bind_connector_metadata" in capsys.readouterr().out) == (status == 1)


def test_the_report_refuses_a_file_that_is_no_wheel_of_vllm(tmp_path):
    zipfile.ZipFile(empty := tmp_path / "other.whl", "w").close()
    for file, cause in (
        (empty, "not a wheel of vLLM"),
        (__file__, "not a zip file"),
        (tmp_path / "absent", "No such file"),
    ):
        result = report(file)
        assert result.returncode == 2
        assert cause in result.stderr
