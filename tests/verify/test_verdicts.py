"""From what the engines report to the table and the exit status. The engines are scripted."""

import json
import math
from dataclasses import replace

import pytest

from kvtide.cli import main
from kvtide.verify import _process
from kvtide.verify._messages import Answer, Calibrated, Ran, Scored, Started, Stopped, Unproven
from kvtide.verify._rows import ROWS, STOCK

NAMES = [row.name for row in ROWS]
STARTED = Started(
    device="a device",
    dtype="float32",
    cuda_graphs="FULL",
    block_size=16,
    max_model_len=128,
    has_prefix_caching=True,
    uses_dedup=True,
    has_extra_checkpoints=True,
    has_gdn_layers=True,
    can_draft=True,
    pipeline_stages=1,
    user_options={},
)
NOT_ELASTIC = "ValueError: kvtide's memory cannot be elastic: a reason."


class Engines:
    """Each does its job without a fault, but for the messages in `instead`.

    A key there is a row, `start SETUP`, `end SETUP`, `calibrate` or `score ROW`.
    """

    def __init__(self):
        self.started, self.instead, self.jobs = STARTED, {}, []

    def run(self, job):
        self.jobs.append(job)
        for key, usual in self._script(job):
            if message := self.instead.get(key, usual):
                yield message
            if isinstance(message, Stopped):
                return

    def _script(self, job):
        yield f"start {job.setup.name}", self.started
        for row in ROWS:
            if row.name in job.rows and not row.why_skipped(self.started):
                yield row.name, Ran(row.name, "evidence", [Answer([1], [2], [[2]], [[-1.0]])])
        if job.setup == STOCK:
            yield "calibrate", Calibrated(noise=0.01, signal=2)
            yield from ((f"score {it}", Scored(it, [[[-1.02]]])) for it in job.answers)
        yield f"end {job.setup.name}", None


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setattr(_process, "run", (scripted := Engines()).run)
    return scripted


@pytest.fixture
def verify(engines, capsys):
    def run(*flags):
        """Returns the exit status, and the status and detail of each row that did not pass."""
        status = main(["verify", "--json", "model", "--", *flags])
        document = json.loads(capsys.readouterr().out)
        assert document["passed"] == (status == 0)
        rows = document["models"][0]["rows"]
        assert [row["name"] for row in rows] == NAMES
        others = (row for row in rows if row["status"] != "passed")
        return status, {row["name"]: f"{row['status']}: {row['detail']}" for row in others}

    return run


def test_rows_with_one_setup_share_an_engine_and_all_get_the_flags(engines, verify):
    assert verify("--dtype", "half") == (0, {})
    names = [job.setup.name for job in engines.jobs]
    assert names == ["fixed", "host", "disk", "elastic", "sleep", "gdn", "stock"]
    assert all(job.flags == ["--dtype", "half"] for job in engines.jobs)


@pytest.mark.parametrize("logprob", [-1.05, math.nan])
def test_a_difference_beyond_the_tolerance_fails_its_row(engines, verify, logprob):
    engines.instead["score hit"] = Scored("hit", [[[logprob]]])
    status, rows = verify()
    assert (status, list(rows)) == (1, ["hit"])
    assert rows["hit"].startswith("failed: token 1 of request 1")


def test_a_row_whose_event_did_not_happen_is_an_error(engines, verify):
    engines.instead["dedup"] = Unproven("dedup", "nothing was merged")
    assert verify() == (1, {"dedup": "error: it did not happen: nothing was merged"})


def test_a_row_that_does_not_apply_is_skipped_and_starts_no_engine(engines, verify):
    engines.started = replace(STARTED, has_gdn_layers=False, has_prefix_caching=False)
    assert verify() == (
        0,
        {
            "hit": "skipped: prefix caching is off",
            "host": "skipped: prefix caching is off",
            "disk": "skipped: prefix caching is off",
            "gdn": "skipped: the model has no Gated DeltaNet layers",
        },
    )
    assert "gdn" not in [job.setup.name for job in engines.jobs]


def test_a_new_engine_takes_the_rows_after_one_that_killed_its_own(engines, verify):
    engines.instead["hit"] = Stopped("it died")
    assert verify() == (1, {"hit": "error: it died"})
    assert engines.jobs[1].rows == ["checkpoint", "preemption", "dedup"]


def test_a_death_at_shutdown_takes_back_the_last_row(engines, verify):
    engines.instead["end gdn"] = Stopped("an illegal address")
    assert verify() == (1, {"gdn": "error: an illegal address"})


def test_nothing_passes_if_the_first_engine_does_not_start(engines, verify):
    engines.instead["start fixed"] = Stopped("no room")
    status, rows = verify()
    assert (status, list(rows), len(engines.jobs)) == (1, NAMES, 1)
    assert rows["cold"] == "error: the engine did not start: no room"


@pytest.mark.parametrize("when", ["start stock", "calibrate"])
def test_nothing_passes_that_stock_did_not_score(engines, verify, when):
    engines.instead[when] = Stopped("it died")
    assert verify() == (1, dict.fromkeys(NAMES, "error: stock did not score it: it died"))


def test_nothing_passes_where_a_wrong_cache_would_pass_too(engines, verify):
    engines.instead["calibrate"] = Calibrated(noise=1, signal=2)
    status, rows = verify()
    assert (status, list(rows)) == (1, NAMES)
    assert all(it.startswith("error: a wrong cache would not show") for it in rows.values())


@pytest.mark.parametrize(
    ("options", "reason", "outcome"),
    [
        ({}, NOT_ELASTIC, "skipped"),
        ({"budget": "1GiB"}, NOT_ELASTIC, "error"),
        ({}, "RuntimeError: elastic memory failed its self-test", "error"),
    ],
)
def test_refused_elastic_memory_is_an_error_if_it_was_asked_for(
    engines, verify, options, reason, outcome
):
    engines.started = replace(STARTED, user_options=options)
    engines.instead["start elastic"] = Stopped(reason)
    status, rows = verify()
    assert (status, list(rows)) == (int(outcome == "error"), ["elastic"])
    assert rows["elastic"].startswith(outcome)


@pytest.mark.parametrize(("options", "outcome"), [({}, "skipped"), ({"host": "9GiB"}, "error")])
def test_a_refused_host_tier_is_an_error_if_it_was_asked_for(engines, verify, options, outcome):
    engines.started = replace(STARTED, user_options=options)
    engines.instead["start host"] = Stopped("ValueError: kvtide cannot have a host tier: a reason.")
    status, rows = verify()
    assert (status, list(rows)) == (int(outcome == "error"), ["host"])
    assert rows["host"].startswith(outcome)


def test_the_table_names_the_row_and_keeps_control_characters_out(engines, capsys):
    engines.instead["hit"] = Stopped("bad \x1b[2J thing", log="first\nlast \x1b]0;title\x07")
    assert main(["verify", "my\x1b[31m[bold]model"]) == 1
    table, progress = capsys.readouterr()
    assert "\x1b" not in table + progress
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert lines[1].startswith(r"my\x1b[31m[bold]model on a device")
    assert "cold passed 1 2.0e-02 evidence" in lines
    assert r"hit ERROR - - bad \x1b[2J thing" in lines
    assert r"last \x1b]0;title\x07" in lines
    assert lines[-1] == "NOT verified: 9 passed, 0 failed, 1 could not be checked, 0 skipped."


@pytest.mark.parametrize("flags", [["--hf-token", "hf_secret"], ["--hf_token=hf_secret"]])
def test_a_token_is_not_printed(engines, capsys, flags):
    engines.instead["hit"] = Stopped("hf_secret is bad", log="args: {'hf_token': 'hf_secret'}")
    for form in ([], ["--json"]):
        main(["verify", *form, "model", "--", *flags])
        assert "hf_secret" not in "".join(capsys.readouterr())
    assert engines.jobs[0].flags == flags
