"""One model's rows, from starting its engines to each row's verdict."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Literal

from kvtide.verify import _judge, _process
from kvtide.verify._messages import (
    Answer,
    Calibrated,
    Job,
    Model,
    Ran,
    Scored,
    Setup,
    Started,
    Stopped,
    Unproven,
)
from kvtide.verify._rows import ROWS, STOCK, Row

Status = Literal["passed", "failed", "error", "skipped"]


@dataclass
class Verdict:
    """These are the keys of a row in `--json`. A row's status is `error` until it is settled."""

    name: str
    status: Status = "error"
    detail: str = "not run"
    evidence: str | None = None
    num_tokens: int = 0
    difference: float | None = None
    log: str | None = None


@dataclass
class Report:
    """These are the keys of a model in `--json`."""

    model: str
    engine: Started | None = None
    noise: float | None = None
    signal: float | None = None
    tolerance: float | None = None
    rows: list[Verdict] = field(default_factory=lambda: [Verdict(it.name) for it in ROWS])

    @property
    def has_passed(self) -> bool:
        return all(it.status in ("passed", "skipped") for it in self.rows)


class Run:
    def __init__(
        self, model: Model, flags: list[str], folder: Path, show: Callable[[str], None]
    ) -> None:
        self._model, self._flags, self._folder, self._show = model, flags, folder, show
        self._report = Report(model.name)
        self._verdicts = {it.name: it for it in self._report.rows}
        self._answers: dict[str, list[Answer]] = {}

    def verify(self) -> Report:
        for setup, rows in groupby(ROWS, key=lambda it: it.setup):
            pending = list(rows)
            # A row that kills its engine leaves the rest to a new one.
            while pending := self._without_skipped(pending):
                pending = self._run_rows(setup, pending)
            if self._report.engine is None:
                for verdict in self._report.rows[1:]:
                    verdict.detail = "not run, as the first engine did not start"
                return self._report
        if self._answers:
            self._compare()
        return self._report

    def _without_skipped(self, rows: list[Row]) -> list[Row]:
        engine, kept = self._report.engine, []
        for row in rows:
            if engine and (reason := row.why_skipped(engine)):
                self._settle(row.name, "skipped", reason)
            else:
                kept.append(row)
        return kept

    def _run_rows(self, setup: Setup, rows: list[Row]) -> list[Row]:
        """Returns the rows that another engine should try."""
        self._show(f"starting kvtide ({setup.name})")
        job = Job(self._model, self._flags, setup, self._folder, [it.name for it in rows])
        has_started, last = False, rows[0]
        with closing(_process.run(job)) as messages:
            for message in messages:
                match message:
                    case Started():
                        has_started = True
                        self._report.engine = self._report.engine or message
                        rows = self._without_skipped(rows)
                    case Ran(name, evidence, answers):
                        self._answers[name], last = answers, rows.pop(0)
                        self._verdicts[name].evidence = evidence
                        self._show(f"{name}: {evidence}")
                    case Unproven(name, reason):
                        self._settle(name, "error", f"it did not happen: {reason}")
                        last = rows.pop(0)
                    case Stopped() if not has_started:
                        self._fail_to_start(rows, message)
                        return []
                    case Stopped(reason, log):
                        # A fault in a kernel can surface as late as the engine's shutdown.
                        name = rows[0].name if rows else last.name
                        self._answers.pop(name, None)
                        self._settle(name, "error", reason, log)
                        return rows[1:]
        for row in rows:
            self._settle(row.name, "error", "the engine ended before this row")
        return []

    def _fail_to_start(self, rows: list[Row], stop: Stopped) -> None:
        engine = self._report.engine
        for row in rows if engine else rows[:1]:
            if engine and row.is_declined(engine, stop.reason):
                self._settle(row.name, "skipped", stop.reason.removeprefix("ValueError: "))
            else:
                reason = f"the engine did not start: {stop.reason}"
                self._settle(row.name, "error", reason, stop.log)

    def _compare(self) -> None:
        self._show("starting stock")
        report, stop, blindness = self._report, Stopped("it ended early"), None
        assert report.engine is not None
        job = Job(self._model, self._flags, STOCK, self._folder, answers=dict(self._answers))
        with closing(_process.run(job)) as messages:
            for message in messages:
                match message:
                    case Calibrated(noise, signal):
                        report.noise, report.signal = noise, signal
                        report.tolerance = _judge.tolerance(message, report.engine.dtype)
                        blindness = _judge.why_blind(message, report.engine.dtype)
                    case Scored():
                        self._judge_row(message, blindness)
                    case Stopped():
                        stop = message
        for name in self._answers:
            self._settle(name, "error", f"stock did not score it: {stop.reason}", stop.log)

    def _judge_row(self, scores: Scored, blindness: str | None) -> None:
        answers, verdict = self._answers.pop(scores.row), self._verdicts[scores.row]
        size, request, position = _judge.largest_difference(answers, scores.logprobs)
        verdict.difference, verdict.num_tokens = size, sum(len(it.tokens) for it in answers)
        assert self._report.tolerance is not None
        assert verdict.evidence is not None
        if size > self._report.tolerance:
            what = "differs from stock" if math.isfinite(size) else "is NaN or not the likeliest"
            where = f"token {position + 1} of request {request + 1}"
            self._settle(scores.row, "failed", f"{where} {what} ({verdict.evidence})")
        elif blindness:
            self._settle(scores.row, "error", blindness)
        else:
            self._settle(scores.row, "passed", verdict.evidence)

    def _settle(self, name: str, status: Status, detail: str, log: str | None = None) -> None:
        verdict = self._verdicts[name]
        verdict.status, verdict.detail, verdict.log = status, detail, log
        self._show(f"{name}: {status}")
