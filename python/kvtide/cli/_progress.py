"""The progress of a long command."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

_SECONDS_BETWEEN_LOGS = 10


@contextmanager
def progress(activity: str, total: int | None) -> Iterator[Callable[[float], None]]:
    """With no total, it counts requests. A terminal gets a bar, and a log a line now and then."""
    console = Console(stderr=True)
    if console.is_interactive:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(activity, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, next_log = 0.0, time.monotonic() + _SECONDS_BETWEEN_LOGS

    def advance(count: float) -> None:
        nonlocal done, next_log
        done += count
        if (now := time.monotonic()) >= next_log:
            next_log = now + _SECONDS_BETWEEN_LOGS
            amount = f"{done / total:.0%}" if total else f"{done:,.0f} requests"
            print(f"{activity}: {amount}", file=sys.stderr)

    yield advance
