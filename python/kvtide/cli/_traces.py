"""The options that say how a trace is read, for the commands that take one."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvtide._tables import printable
from kvtide.cli._progress import progress
from kvtide.replay._fields import whole_number
from kvtide.replay._reader import SESSIONS
from kvtide.replay._requests import MAX_PROMPT_TOKENS, TOKENS_PER_ID, Trace
from kvtide.replay._trace import load_trace


def add_reading_arguments(add: Callable[..., object]) -> None:
    add("--tokenizer", help="for a trace with text: a folder or a name (default: the model's)")
    add(
        "--sessions",
        choices=SESSIONS,
        default="auto",
        help="whether a session's later rows hold whole prompts, or only what each turn adds "
        "(default: auto, which tells from their ids and lengths)",
    )
    add("--max-rows", metavar="N", help="read only the first N rows of the trace")
    add(
        "--tokens-per-id",
        metavar="N",
        default=TOKENS_PER_ID,
        help="how many tokens each of the hash_ids stands for (default: %(default)s)",
    )


def reading_settings(max_rows: str | None, tokens_per_id: str | int) -> dict[str, Any]:
    unit = whole_number("--tokens-per-id", tokens_per_id, 1, MAX_PROMPT_TOKENS)
    most = None if max_rows is None else whole_number("--max-rows", max_rows, 1, sys.maxsize)
    return {"tokens_per_id": unit, "max_rows": most}


def read_trace(names: Sequence[str], **settings: Any) -> Trace:
    with progress("Reading", total=None) as advance:
        return load_trace(list(map(Path, names)), advance, **settings)


def title_of(names: Sequence[str]) -> str:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return printable(Path(names[0]).absolute().name) + others
