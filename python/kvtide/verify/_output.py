"""The reports as a table, and as JSON."""

import json
import math
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

from kvtide import __version__
from kvtide.verify._run import Report

_LOG_LINES = 12


def as_table(reports: list[Report]) -> str:
    """Plain lines, which survive being pasted into a bug report."""
    lines = []
    for report in reports:
        title = report.model
        if engine := report.engine:
            title += f" on {engine.device}: {engine.dtype}, blocks of {engine.block_size}, "
            title += f"CUDA graphs {engine.cuda_graphs}"
        lines += ["", title]
        if report.noise is not None:
            lines.append(
                f"Stock differs from itself by {report.noise:.1e} in logprob, "
                f"so {report.tolerance:.1e} is allowed."
            )
        lines.append(f"  {'ROW':<12}{'RESULT':<9}{'TOKENS':>6}  {'DIFFERENCE':<12}DETAIL")
        for row in report.rows:
            status = row.status.upper() if row.status in ("failed", "error") else row.status
            difference = "-" if row.difference is None else f"{row.difference:.1e}"
            figures = f"{row.num_tokens or '-':>6}  {difference:<12}"
            lines.append(f"  {row.name:<12}{status:<9}{figures}{' '.join(row.detail.split())}")
    rows = [(report.model, row) for report in reports for row in report.rows]
    for model, row in [it for it in rows if it[1].log][:1]:
        lines += ["", f"The end of the engine's log for {model}, {row.name} (--json has more):"]
        lines += [f"  {line}" for line in (row.log or "").splitlines()[-_LOG_LINES:]]
    counts = Counter(row.status for _, row in rows)
    outcome = "Verified" if all(it.has_passed for it in reports) else "NOT verified"
    summary = (
        f"{counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['error']} could not be checked, {counts['skipped']} skipped"
    )
    return "\n".join(map(printable, [*lines, "", f"{outcome}: {summary}."]))


def as_json(reports: list[Report], flags: Sequence[str], seconds: float) -> str:
    versions = {"kvtide": __version__, "python": platform.python_version()}
    document = {
        "passed": all(it.has_passed for it in reports),
        "versions": versions | {it: _version(it) for it in ("vllm", "torch", "triton")},
        "flags": list(flags),
        "seconds": round(seconds, 1),
        "models": [asdict(it, dict_factory=_finite) for it in reports],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {k: None if isinstance(it, float) and not math.isfinite(it) else it for k, it in fields}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def printable(text: str) -> str:
    """Control characters are escaped, so that no name or log can drive the terminal."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
