"""`kvtide verify` as a process, with real engines. `long_runs.py` has the whole runs."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

COMMAND = [sys.executable, "-m", "kvtide.verify"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from support import tiny_models

    return str(tiny_models.save_sliding_window(tmp_path_factory.mktemp("model")))


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def verify(*arguments):
    result = subprocess.run([*COMMAND, "--json", *arguments], capture_output=True, text=True)
    (report,) = json.loads(result.stdout)["models"]
    return result.returncode, {row["name"]: row for row in report["rows"]}


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--kv-cache-metrics", "kvtide does not support block residency metrics"),
        ("--kv-cache-memory-bytes=8192", "No available memory for the cache blocks"),
    ],
)
def test_an_engine_that_cannot_start_says_why(model, flag, reason):
    status, rows = verify(model, "--", flag)
    assert (status, {row["status"] for row in rows.values()}) == (1, {"error"})
    assert rows["cold"]["detail"].startswith("the engine did not start")
    assert reason in rows["cold"]["detail"]


@contextmanager
def starting(folder):
    """The command, and its first engine once that has begun to load torch. It reads no model."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    options["preexec_fn"] = heed_signals
    with subprocess.Popen([*COMMAND, folder], **options) as command:
        try:
            deadline = time.monotonic() + 120
            while not (engines := list(filter(has_torch, psutil.Process(command.pid).children()))):
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield command, engines[0]
        finally:
            command.kill()


def heed_signals():
    """A shell's background job ignores SIGINT, and nohup's SIGHUP. Each would pass that on."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def has_torch(process):
    return any("libtorch" in it.path for it in process.memory_maps())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_even_an_engine_that_hangs(temporary_folder, number):
    with starting(temporary_folder) as (command, engine):
        engine.suspend()
        try:
            command.send_signal(number)
            assert command.wait(30) == 128 + number
            assert has_ended(engine)
        finally:
            if not has_ended(engine):
                engine.kill()
    assert not list(temporary_folder.glob("kvtide-verify-*"))


def test_an_engine_does_not_outlive_a_command_that_is_killed(temporary_folder):
    with starting(temporary_folder) as (command, engine):
        command.kill()
        deadline = time.monotonic() + 5
        while not has_ended(engine):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_an_engine_that_dies_is_named_with_its_row(temporary_folder):
    with starting(temporary_folder) as (command, engine):
        os.kill(engine.pid, signal.SIGKILL)
        table, _ = command.communicate(timeout=30)
    assert command.returncode == 1
    (cold,) = (line for line in table.splitlines() if line.startswith("  cold"))
    assert "ERROR" in cold
    assert "died of SIGKILL" in cold
    assert table.endswith("0 passed, 0 failed, 10 could not be checked, 0 skipped.\n")
