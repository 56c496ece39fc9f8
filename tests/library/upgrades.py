"""This kvtide beside the previous release, which is built from its commit. `make test-long`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvtide._elastic.messages import Claim, Claims
from kvtide._native import Account, list_engines
from kvtide.cli import main as kvtide
from support import ledger_processes
from support.ledger_processes import Neighbour, usage

RELEASE = "b01fbbf"
ROOT = Path(__file__).parents[2]
IDLE = usage(may_sleep=True)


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
        engine.set_quota(4, 16, 10, 100)
        yield engine


def test_each_reads_the_others_record(old, release):
    new = Account("cpu", "default", "chat", 16)
    new.set_quota(5, 16, 20, 100, lendable=15)
    new.poll(IDLE)
    new.report_wake(7)
    old.poll(IDLE)
    assert (old.charge(6), new.charge(7), old.max_charge(), new.max_charge()) == (True, True, 3, 3)
    code = "import json, kvtide._native as it; print(json.dumps(it.list_engines()))"
    variables = os.environ | {"PYTHONPATH": str(release)}
    theirs, warnings = json.loads(
        subprocess.check_output([sys.executable, "-c", code], env=variables)
    )
    ours = list_engines()[0]
    assert (len(theirs), warnings) == (2, [])
    # Only the release's own module has this key, so this also shows that it is the one that ran.
    assert [row.pop("is_first_release") for row in theirs] == [False, False]
    assert [row.pop("longest_request_bytes") for row in ours] == [0, 0]
    assert theirs == ours


@pytest.mark.parametrize(
    ("old_wants", "new_wants", "targets"),
    [(None, 9, (7, 9)), (11, None, (11, 5)), (16, 16, (8, 8)), (16, 0, (16, 0)), (0, 16, (4, 12))],
)
def test_both_compute_the_same_shares(old, old_wants, new_wants, targets):
    """An engine that wants None is idle."""
    new = Account("cpu", "default", "new", 16)
    new.set_quota(0, 16, 20, 100)
    assert old.charge(10)
    assert new.charge(6)
    for account, wants in ((old, old_wants), (new, new_wants)):
        account.poll(usage(wanted=wants or 0, is_busy=wants is not None))
    assert (old.target(), new.target()) == targets


def test_the_release_makes_room_for_a_long_request_and_keeps_its_min(old):
    new = Account("cpu", "default", "new", 16)
    new.set_quota(1, 16, 20, 100, longest=12)
    assert old.charge(15)
    old.poll(usage(wanted=16, is_busy=True))
    allowance = new.poll(usage(needed=12, is_busy=True), Claims([Claim(1, 12)]))
    assert (allowance.granted, old.target(), new.charge(12)) == (12, 4, False)
    old.credit(11)
    assert (new.charge(12), new.charge(1), old.charge(1)) == (True, False, False)


def test_a_claim_takes_nothing_that_the_release_has_not_given_up(old):
    """The release knows of no claims, so it keeps an equal share for requests of its own."""
    new = Account("cpu", "default", "new", 16)
    new.set_quota(1, 16, 20, 100, longest=12)
    new.poll(usage(needed=12, is_busy=True), Claims([Claim(1, 12)]))
    assert old.poll(usage(needed=16, is_busy=True))["target"] == 8
    assert (old.charge(8), new.charge(12), new.charge(8)) == (True, False, True)


def test_the_release_makes_room_for_weights(old):
    old.set_quota(4, 16, 80, 100)
    assert old.charge(16)
    new = Account("cpu", "default", "new", 16)
    new.begin_loading()
    assert (new.set_aside(10), old.target()) == (6, 10)
    old.credit(6)
    assert (new.set_aside(10), old.charge(1), old.is_frozen()) == (0, False, False)


def test_each_sleeps_when_the_other_wakes(old):
    old.set_quota(10, 16, 10, 100, 5)
    new = Account("cpu", "default", "new", 16)
    assert not new.set_quota(10, 16, 20, 100, lendable=15)
    assert not new.try_wake(1)
    assert old.poll(IDLE)["should_sleep_for_wake"]
    old.lend(5)
    assert new.try_wake(1)
    new.leave_queue(True)
    assert not old.try_wake(2)
    assert new.poll(IDLE).should_sleep_for_wake
    new.lend(15)
    assert old.try_wake(2)


def test_the_release_uses_a_sleepers_room_and_gives_it_back(old):
    new = Account("cpu", "default", "new", 16)
    new.set_quota(10, 16, 20, 100, lendable=15)
    assert old.max_charge() == 6
    new.lend(15)
    assert old.charge(16)
    assert not new.try_wake(1)
    assert (old.target(), old.charge(1)) == (6, False)
    old.credit(9)
    assert not new.try_wake(1)
    old.credit(1)
    assert new.try_wake(1)


def test_the_new_engine_of_an_upgrade_takes_the_name_and_the_limit(old):
    new = Account("cpu", "default", "chat", 16)
    assert kvtide(["limit", "chat", "8"]) == kvtide(["budget", "32"]) == 0
    new.poll(IDLE)
    allowance = old.poll(IDLE)
    assert (allowance["limit"], allowance["budget"]) == (8, 32)
    assert (new.poll(IDLE).budget, new.name) == (32, "chat-2")
    old.kill()
    new.poll(IDLE)
    assert (new.poll(IDLE).budget, new.name, new.max_charge()) == (32, "chat", 8)


def test_both_keep_the_budget_while_engines_sleep_wake_and_are_killed(release, ledger):
    command = [sys.executable, ledger_processes.__file__, "kill-sleepers", "1000"]
    variables = os.environ | {"KVTIDE_TEST_RELEASE": str(release / "kvtide/_native.abi3.so")}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=variables)
    assert (result.returncode, result.stderr) == (0, "")
