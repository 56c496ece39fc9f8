import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from kvtide._native import Account
from kvtide.cli import main
from support.ledger_processes import Neighbour, usage

GIB = 2**30


@pytest.fixture(autouse=True)
def folder(ledger):
    return ledger


@pytest.fixture
def kvtide(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def engine(name="org/model", device="cpu", pool="default"):
    account = Account(device, pool, name, 16 * GIB)
    account.set_quota(GIB, 12 * GIB, 0, 80 * GIB)
    assert account.charge(4 * GIB)
    account.poll(usage(in_use=GIB, cached=2 * GIB, needed=GIB))
    return account


def test_with_no_engines(kvtide, folder):
    assert json.loads(kvtide("status", "--json"))["engines"] == []
    assert "No elastic engines" in kvtide("status")
    assert "No elastic engines" in kvtide("top")
    assert not folder.exists()


def test_status_has_a_row_for_each_live_engine_on_each_device(kvtide):
    _engines = [engine(device="GPU-0"), engine(device="GPU-1"), engine("b", pool="other")]
    Neighbour("cpu", "default", "dead", None).kill()
    rows = json.loads(kvtide("status", "--json"))["engines"]
    assert [(it["name"], it["device"], it["pool"]) for it in rows] == [
        ("org/model", "GPU-0", "default"),
        ("org/model", "GPU-1", "default"),
        ("b", "cpu", "other"),
    ]
    sizes = [rows[0][f"{key}_bytes"] for key in ("mapped", "in_use", "cached", "limit")]
    assert sizes == [4 * GIB, GIB, 2 * GIB, None]
    last = " ".join(kvtide("status").splitlines()[3].split())
    assert last == f"b cpu other {os.getpid()} idle 4 GiB 1 GiB 2 GiB 1 GiB 12 GiB - 16 GiB -"


def test_status_warns_of_a_record_that_it_cannot_read(kvtide, folder):
    _engine = engine()
    next(folder.iterdir()).write_bytes(b"")
    (warning,) = json.loads(kvtide("status", "--json"))["warnings"]
    assert "is cut short" in warning


@pytest.mark.parametrize("command", ["status", "top"])
def test_names_stay_text(kvtide, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "160")
    _engine = engine("[red]a[/b]:smile:\x1b[2J", device="[/x]", pool="[/y]")
    output = kvtide(command)
    assert all(text in output for text in [r"[red]a[/b]:smile:\u{1b}[2J", "[/x]", "[/y]"])
    assert "\x1b" not in output


def test_status_cuts_and_wraps_nothing_on_a_narrow_screen(kvtide, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    name = "模型 model " * 17 + "end"
    _engine = engine(name)
    headings, row = kvtide("status").splitlines()
    assert row.startswith(f"{name}  cpu     default")
    # A Chinese character takes two columns.
    assert headings.index("DEVICE") == row.index("cpu") + 2 * 17


def test_top_draws_bars_to_scale(kvtide, monkeypatch):
    monkeypatch.setenv("COLUMNS", "96")
    _engine = engine()
    assert kvtide("top").count(f" ██▒▒▒▒░░{'·' * 24}  4 GiB of 16 GiB") == 2


def test_top_follows_changes_on_a_terminal_until_interrupted(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    account = engine()
    ours, theirs = pty.openpty()
    code = (
        "import signal, sys; from kvtide.cli import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); signal.alarm(60);"
        "sys.exit(main())"
    )
    with (
        subprocess.Popen([sys.executable, "-c", code, "top"], stdout=theirs) as top,
        os.fdopen(ours, "rb", buffering=0) as screen,
    ):
        os.close(theirs)
        for figure in (b"4 GiB of", b"5 GiB of"):
            seen = b""
            while figure not in seen:
                seen += screen.read(4096)
            assert account.charge(GIB)
        top.send_signal(signal.SIGINT)
        assert top.wait() == 0


def test_a_limit_reaches_an_idle_engine_and_can_be_lifted(kvtide, folder):
    account = engine()
    assert kvtide("limit", "org/model", "2g") == "org/model on cpu is limited to 2 GiB.\n"
    assert (account.charge(1), account.target()) == (False, 2 * GIB)
    shutil.rmtree(folder)
    assert account.target() == 2 * GIB
    kvtide("limit", "org/model", "50%")
    assert (account.charge(4 * GIB), account.charge(1)) == (True, False)
    kvtide("limit", "org/model", "none")
    assert account.charge(1)


def test_a_limit_does_not_pass_to_a_later_engine(kvtide):
    with Neighbour("cpu", "default", "org/model", None):
        kvtide("limit", "org/model", "2g")
    assert engine().target() == 4 * GIB


def test_a_limit_covers_all_devices_of_one_engine(kvtide):
    accounts = [engine(device="GPU-0"), engine(device="GPU-1")]
    kvtide("limit", "org/model", "2g")
    assert [account.target() for account in accounts] == [2 * GIB] * 2


def test_limit_says_what_is_wrong(kvtide):
    account = engine()
    assert "Running: org/model on cpu" in kvtide("limit", "model", "2g", status=1)
    assert '"min" of org/model, which is 1 GiB' in kvtide("limit", "org/model", "0", status=1)
    assert "not a size" in kvtide("limit", "org/model", "lots", status=1)
    with Neighbour("GPU-0", "default", "org/model", None):
        assert "Choose with --device" in kvtide("limit", "org/model", "2g", status=1)
        assert account.target() == 4 * GIB
        kvtide("limit", "org/model", "2g", "--device", "cpu")
    assert account.target() == 2 * GIB


IDLE = usage()


def of_each(kvtide, key):
    return [it[key] for it in json.loads(kvtide("status", "--json"))["engines"]]


def test_the_survivor_of_a_rolling_deploy_gets_the_name_and_the_limit(kvtide):
    with Neighbour("cpu", "default", "chat", None) as old:
        new, newest = engine("chat"), engine("chat")
        kvtide("limit", "chat", "2g")
        old.target()
        kvtide("limit", "chat-3", "3g")
        assert new.poll(IDLE).limit is None
        assert of_each(kvtide, "name") == ["chat", "chat-2", "chat-3"]
    for account in (new, newest):
        account.poll(IDLE)
    assert (of_each(kvtide, "name"), new.target()) == (["chat", "chat-3"], 2 * GIB)
    new.close()
    newest.poll(IDLE)
    assert (of_each(kvtide, "name"), newest.target()) == (["chat"], 3 * GIB)


def test_a_budget_changes_for_a_pool_and_lasts_as_long_as_its_engines(kvtide):
    first, other = engine("a"), engine("b", pool="other")
    for account in (first, other):
        account.poll(IDLE)
    assert kvtide("budget", "3g") == "The pool default on cpu has a budget of 3 GiB.\n"
    assert of_each(kvtide, "budget_bytes") == [3 * GIB, 16 * GIB]
    assert of_each(kvtide, "max_bytes") == [3 * GIB, 12 * GIB]
    assert (first.target(), other.target()) == (3 * GIB, 4 * GIB)

    kvtide("budget", "20g")
    first.poll(IDLE)
    second = engine("c")
    first.close()
    assert second.poll(IDLE).budget == 20 * GIB
    second.close()
    assert engine("d").poll(IDLE).budget == 16 * GIB


def test_budget_says_if_the_engines_cannot_use_it(capsys):
    _engines = [engine("a"), engine("b")]
    for size, can_use in (("24g", True), ("25g", False)):
        assert main(["budget", size]) == 0
        assert ("can map only 24 GiB in all" in capsys.readouterr().err) != can_use


def test_budget_says_what_is_wrong_and_then_changes_no_device(kvtide):
    accounts = [engine(device="GPU-0"), engine(device="GPU-1"), engine("b", device="GPU-1")]
    assert "minimums add up to 2.00 GiB" in kvtide("budget", "1.5g", status=1)
    assert {account.poll(IDLE).budget for account in accounts} == {16 * GIB}
    assert "Pools: default on GPU-0" in kvtide("budget", "8g", "--pool", "x", status=1)
    assert "'50%' is not a size: write one like 24GiB" in kvtide("budget", "50%", status=1)


def test_status_and_top_show_the_state_and_the_time_to_wake(kvtide, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    asleep, busy, _idle = engine("a"), engine("b"), engine("c")
    _starting = Account("cpu", "default", "d", None)
    asleep.poll(usage(is_asleep=True))
    asleep.report_wake(1250)
    busy.poll(usage(is_busy=True))
    assert of_each(kvtide, "state") == ["asleep", "busy", "idle", "starting"]
    assert of_each(kvtide, "wake_seconds") == [1.25, None, None, None]
    assert kvtide("status").splitlines()[1].endswith("1.25 s")
    assert "asleep, last woke in 1.25 s" in kvtide("top")
