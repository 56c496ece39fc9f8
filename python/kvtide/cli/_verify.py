"""`kvtide verify`."""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kvtide.verify._messages import Model
from kvtide.verify._output import as_json, as_table, printable
from kvtide.verify._run import Run

_TINY_MODELS = ("dense", "window", "hybrid")


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [-h] [--json] [MODEL] [-- vLLM's flags]"
    command.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="as `vllm serve` takes it. With none, tiny random models are built",
    )
    command.add_argument(
        "--json", action="store_true", dest="is_json", help="print JSON, for a bug report"
    )


def verify(model: str | None, is_json: bool, flags: Sequence[str] = ()) -> int:
    started = time.monotonic()

    def show(name: str, text: str) -> None:
        seconds = time.monotonic() - started
        print(printable(f"[{seconds:4.0f} s] {name}: {text}"), file=sys.stderr, flush=True)

    with _exiting_on_signals(), tempfile.TemporaryDirectory(prefix="kvtide-verify-") as name:
        folder = Path(name)
        tiny = [Model(f"tiny {it}", str(folder / it), it) for it in _TINY_MODELS]
        models = tiny if model is None else [Model(model, model)]
        reports = [Run(it, list(flags), folder, partial(show, it.name)).verify() for it in models]
    output = as_json(reports, flags, time.monotonic() - started) if is_json else as_table(reports)
    for token in _hub_tokens(flags):
        output = output.replace(token, "***")
    print(output)
    return 0 if all(it.has_passed for it in reports) else 1


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turns a signal into `SystemExit`, so that the engine is stopped and the folder removed."""
    # A signal that is ignored, as under nohup, stays so.
    numbers = [
        it for it in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(it) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _hub_tokens(flags: Sequence[str]) -> Iterator[str]:
    """The values of --hf-token, which must be masked because people post the output."""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        name, _, value = flag.partition("=")
        token = value or following
        if name.replace("_", "-").startswith("--hf-t") and token and not token.startswith("-"):
            yield token
