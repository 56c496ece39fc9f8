"""This kvtide beside the first release, which is built from its commit. `make upgrade-check`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvtide._native import Account, list_engines
from kvtide.cli import main as kvtide
from support import ledger_processes
from support.ledger_processes import Neighbour

RELEASE = "c7e9590"
ROOT = Path(__file__).parents[2]
IDLE = (0, 0, 0, 0, False, False, True)


@pytest.fixture(scope="module")
def release():
    """The folder from which the release's package is imported."""
    folder = ROOT / "target" / RELEASE
    if not (native := folder / "python/kvtide/_native.abi3.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        build = ["cargo", "build", "--locked", "--manifest-path", "rust/bindings/Cargo.toml"]
        variables = {"PYO3_BUILD_EXTENSION_MODULE": "1", "PYO3_PYTHON": sys.executable}
        subprocess.run(build, cwd=folder, env=os.environ | variables, check=True)
        (folder / "target/debug/lib_native.so").rename(native)
    return folder / "python"


@pytest.fixture
def old(release, ledger, monkeypatch):
    """An engine of the release, which has a `min` of 4 and a budget of 16."""
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(release))
        engine = Neighbour("cpu", "default", "chat", 16)
    with engine:
        engine.set_terms(4, 16, 10, 100)
        yield engine


def test_each_reads_the_others_record(old, release):
    new = Account("cpu", "default", "chat", 16)
    new.set_quota(5, 16, 20, 100, lendable=15)
    new.poll(IDLE)
    new.report_wake(7)
    assert (old.charge(6), new.charge(7), old.room(), new.max_charge()) == (True, True, 3, 3)
    code = "import json, kvtide._native as it; print(json.dumps(it.list_engines()))"
    variables = os.environ | {"PYTHONPATH": str(release)}
    theirs, warnings = json.loads(
        subprocess.check_output([sys.executable, "-c", code], env=variables)
    )
    ours = list_engines()[0]
    assert (len(theirs), warnings) == (2, [])
    assert all(a.items() < b.items() for a, b in zip(theirs, ours, strict=True))


def test_the_release_uses_a_sleepers_room_and_gives_it_back(old):
    new = Account("cpu", "default", "new", 16)
    new.set_quota(10, 16, 20, 100, lendable=15)
    assert old.room() == 6
    new.lend(15)
    assert old.charge(16)
    assert not new.try_wake(1)
    assert (old.target(), old.charge(1)) == (6, False)
    old.credit(9)
    assert not new.try_wake(1)
    old.credit(1)
    assert new.try_wake(1)


def test_the_new_engine_of_an_upgrade_takes_the_name_and_the_limit(old, capsys):
    new = Account("cpu", "default", "chat", 16)
    assert kvtide(["limit", "chat", "8"]) == kvtide(["budget", "32"]) == 0
    assert "chat on cpu runs an older kvtide" in capsys.readouterr().err
    old.target()
    assert (new.poll(IDLE).budget, new.name) == (16, "chat-2")
    old.kill()
    new.poll(IDLE)
    assert (new.poll(IDLE).budget, new.name, new.max_charge()) == (32, "chat", 8)


def test_both_keep_the_budget_while_engines_sleep_wake_and_are_killed(release, ledger):
    command = [sys.executable, ledger_processes.__file__, "kill-sleepers", "1000"]
    variables = os.environ | {"KVTIDE_TEST_RELEASE": str(release / "kvtide/_native.abi3.so")}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=variables)
    assert (result.returncode, result.stderr) == (0, "")
