"""`make test-long`: runs of `kvtide verify` that are too long for `make test`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvtide.cli import _verify, main
from kvtide.verify import _run
from support import tiny_models


@pytest.fixture
def verify(monkeypatch, capsys):
    """Runs some rows of one tiny model. Returns the exit status, and the model's JSON."""

    def run(model, names, *flags, fault=None):
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        monkeypatch.setattr(_verify, "_TINY_MODELS", [model])
        monkeypatch.setattr(_run, "ROWS", [it for it in _run.ROWS if it.name in names])
        planted = [f"--worker-extension-cls=support.planted_faults.{fault}"] if fault else []
        status = main(["verify", "--json", "--", *flags, *planted])
        (report,) = json.loads(capsys.readouterr().out)["models"]
        print(json.dumps(report, indent=1))
        return status, report

    return run


def statuses(report):
    return {row["name"]: row["status"] for row in report["rows"]}


def test_the_tiny_models_pass_every_row_that_applies(capsys):
    assert main(["verify", "--json"]) == 0
    dense, window, hybrid = map(statuses, json.loads(capsys.readouterr().out)["models"])
    assert set(hybrid.values()) == {"passed"}
    assert window == hybrid | {"gdn": "skipped"}
    assert dense == window | {"checkpoint": "skipped"}


def test_a_model_passes_and_the_hosts_ledger_is_left_alone(ledger, tmp_path):
    model = tiny_models.save_sliding_window(tmp_path / "model")
    command = [sys.executable, "-m", "kvtide.verify", "--json", model]
    output = subprocess.check_output(command, env=os.environ | {"TMPDIR": str(tmp_path)})
    (report,) = json.loads(output)["models"]
    rows = {row["name"]: row for row in report["rows"]}
    assert rows.pop("gdn")["status"] == "skipped"
    assert all(row["status"] == "passed" and row["num_tokens"] for row in rows.values())
    assert not ledger.exists()
    assert not list(tmp_path.glob("kvtide-verify-*"))


@pytest.mark.parametrize(
    ("fault", "model", "row"),
    [
        ("FreeBeforeRemap", "dense", "dedup"),
        ("StateUnderWrongPosition", "hybrid", "hit"),
        ("FirstStateUnderWrongPosition", "hybrid", "checkpoint"),
        ("LoadsThatCopyNothing", "hybrid", "host"),
        ("ReadsTheWrongBlock", "dense", "disk"),
        ("CacheKeptThroughSleep", "dense", "sleep"),
        ("GatesSkipTheIndex", "hybrid", "gdn"),
    ],
)
def test_a_planted_fault_fails_its_row(verify, fault, model, row):
    status, report = verify(model, [row], fault=fault)
    assert (status, statuses(report)) == (1, {row: "failed"})
    assert report["rows"][0]["difference"] > 10 * report["tolerance"]


def test_right_answers_do_not_pass_a_row_whose_event_did_not_happen(verify):
    status, report = verify("dense", ["hit", "dedup", "elastic"], fault="NothingHappens")
    assert (status, set(statuses(report).values())) == (1, {"error"})
    assert all(row["detail"].startswith("it did not happen") for row in report["rows"])


def test_an_engine_that_dies_costs_only_its_row(verify):
    status, report = verify("dense", ["cold", "hit", "dedup"], fault="DiesOnAHit")
    assert (status, statuses(report)) == (1, {"cold": "passed", "hit": "error", "dedup": "passed"})
    assert report["rows"][1]["detail"].startswith("the engine died of SIGKILL")


def test_bfloat16_passes_within_stocks_own_noise(verify):
    status, report = verify("dense", ["cold", "hit", "dedup"], "--dtype=bfloat16", fault="Bfloat16")
    assert (status, report["engine"]["dtype"]) == (0, "bfloat16")
    assert 0 < report["noise"] < report["tolerance"] < report["signal"]


def test_a_fault_still_shows_in_bfloat16(verify):
    status, report = verify(
        "dense", ["dedup"], "--dtype=bfloat16", fault="FreeBeforeRemapInBfloat16"
    )
    assert (status, statuses(report)) == (1, {"dedup": "failed"})


def test_the_other_rows_pass_with_a_users_host_tier(verify):
    options = ("--kv-cache-backend-config", '{"host": "64MiB"}')
    status, report = verify("hybrid", [it.name for it in _run.ROWS], *options)
    assert (status, set(statuses(report).values())) == (0, {"passed"})


def test_a_users_disk_tier_is_left_alone(verify, tmp_path):
    options = {"host": "64MiB", "disk": "1GiB", "disk_path": str(tmp_path / "disk")}
    rows = ["hit", "disk"]
    status, report = verify("hybrid", rows, "--kv-cache-backend-config", json.dumps(options))
    assert (status, statuses(report)) == (0, dict.fromkeys(rows, "passed"))
    assert not (tmp_path / "disk").exists()


def test_two_workers_pass(verify):
    status, report = verify(
        "dense", rows := ["dedup", "host", "disk", "elastic", "sleep"], "--tensor-parallel-size=2"
    )
    assert (status, statuses(report)) == (0, dict.fromkeys(rows, "passed"))
