"""A simulation's outcomes as text, and as JSON."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from kvtide._tables import print_table
from kvtide.simulate._results import Outcome, Results

FIGURES: dict[str, Callable[[Results], float]] = {
    "Requests a minute": lambda results: results.per_minute,
    "Median wait, s": lambda results: results.ttft(50),
    "p90 wait, s": lambda results: results.ttft(90),
    "Worst wait, s": lambda results: results.ttft(100),
}


def print_outcomes(outcomes: Sequence[Outcome], level_name: str) -> None:
    """A row for each outcome and class of client, and then what the tuned ones ran with."""
    has_classes = any(len(outcome.by_class) > 1 for outcome in outcomes)
    names = [level_name, "Setup", *(["Class"] * has_classes), *FIGURES, "Hit rate", "Failed"]
    rows = [[name.upper() for name in names]]
    for outcome in outcomes:
        for name, results in outcome.by_class.items() if has_classes else [("", outcome.total)]:
            figures = [read(results) for read in FIGURES.values()]
            cells = list(map(_cell, figures))
            cells += [f"{results.hit_rate:.0%}", f"{results.num_failed:,}"]
            rows.append([f"{outcome.level:g}", outcome.label, *([name] * has_classes), *cells])
    print_table(rows, "right")
    for label in dict.fromkeys(outcome.label for outcome in outcomes if outcome.tuning):
        print(f"\n{label}")
        for level, _, tuning, *_ in (outcome for outcome in outcomes if outcome.label == label):
            print(f"- At {level:g}: {tuning or 'the defaults'}")


def _cell(figure: float) -> str:
    if math.isnan(figure):
        return "-"
    return f"{figure:.2f}" if figure < 1 else f"{figure:,.1f}"


def carried(outcomes: Sequence[Outcome], max_p90_wait: float) -> dict[str, float | None]:
    """Each setup's highest load up to which the p90 wait is met and no turn fails."""

    def is_met(outcome: Outcome) -> bool:
        return outcome.total.ttft(90) <= max_p90_wait and not outcome.total.num_failed

    return {
        label: max((met.level for met in takewhile(is_met, of_setup)), default=None)
        for label, of_setup in by_setup(outcomes).items()
    }


def by_setup(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    """Each setup's outcomes, from the lowest load to the highest."""
    grouped: dict[str, list[Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.level):
        grouped.setdefault(outcome.label, []).append(outcome)
    return grouped


def print_carried(outcomes: Sequence[Outcome], level_name: str, max_p90_wait: float) -> None:
    print(f"\n{level_name} carried, with no failure and a p90 wait of at most {max_p90_wait:g} s")
    levels = sorted({outcome.level for outcome in outcomes})
    for label, level in carried(outcomes, max_p90_wait).items():
        if level is None:
            verdict = f"fewer than {levels[0]:g}"
        elif level == levels[-1]:
            verdict = f"{level:g} or more"
        else:
            verdict = f"{level:g}, but not {levels[levels.index(level) + 1]:g}"
        print(f"- {label}: {verdict}")


def as_json(outcome: Outcome, level_key: str) -> dict[str, Any]:
    total = outcome.total
    percentiles = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        level_key: outcome.level,
        "setup": outcome.label,
        "tuning": outcome.tuning,
        "requests_per_minute": total.per_minute,
        "wait_seconds": {
            name: total.ttft(percentile) if total.first_token_seconds else None
            for name, percentile in percentiles.items()
        },
        "hit_rate": total.hit_rate,
        "answered": total.num_answered,
        "timeouts": total.num_timeouts,
        "failed": total.num_failed,
    }
