"""Requests to benchmark on: a trace in Mooncake's format, or a synthetic one."""

import gzip
import io
import json
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TOKENS_PER_ID = 512
MAX_MODEL_LEN = 1 << 18


@dataclass(frozen=True)
class Row:
    input_length: int
    output_length: int
    hash_ids: tuple[str, ...]
    """One for every `TOKENS_PER_ID` prompt tokens. Equal ids stand for equal tokens."""


def conversations(num_requests: int) -> list[Row]:
    """Chats under a few system prompts. Two requests in five continue an earlier one."""
    rng = random.Random(0)
    rows: list[Row] = []
    for index in range(num_requests):
        if rows and rng.random() < 0.4:
            history = rng.choice(rows[-200:]).hash_ids[:-1]
        else:
            history = (f"system {rng.randrange(4)}",)
        added = min(1 + int(rng.lognormvariate(2.3, 1.0)), 128)
        ids = (*history, *(f"{index}.{part}" for part in range(added)))[:256]
        input_length = len(ids) * TOKENS_PER_ID - rng.randrange(TOKENS_PER_ID)
        rows.append(Row(input_length, 1 + int(rng.expovariate(1 / 300)), ids))
    return rows


def short_prompts(num_requests: int, output_length: int) -> list[Row]:
    """Unrelated prompts of up to 64 tokens, where a fixed cost for each call would show."""
    rng = random.Random(0)
    return [Row(rng.randint(4, 64), output_length, (str(i),)) for i in range(num_requests)]


def read_trace(path: Path) -> Iterator[Row]:
    """The rows of a JSON Lines file, plain or gzipped. Raises `ValueError` with the bad line."""
    number = 0
    try:
        with _open_text(path) as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007 (the error names it)
                if line.strip():
                    yield _parse_row(line)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{str(path)!r}, line {number}: {error}") from None


def _open_text(path: Path) -> io.TextIOWrapper:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    raw = gzip.GzipFile(path) if is_gzip else path.open("rb")
    return io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4]))


def _parse_row(line: str) -> Row:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"expected one JSON object on each line ({error.msg})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("hash_ids"), list):
        raise ValueError("expected an object with input_length, output_length and hash_ids")
    ids = tuple(map(_plain, fields["hash_ids"]))
    row = Row(_length(fields, "input_length"), _length(fields, "output_length"), ids)
    if not 0 < row.input_length <= len(ids) * TOKENS_PER_ID:
        raise ValueError(
            f"input_length is {row.input_length}, but must be from 1 to {TOKENS_PER_ID} tokens "
            f"for each of the {len(ids)} hash_ids"
        )
    if row.input_length >= MAX_MODEL_LEN:
        raise ValueError(f"input_length is {row.input_length}; the limit is {MAX_MODEL_LEN - 1}")
    return row


def _length(fields: dict[str, object], key: str) -> int:
    text = _plain(fields.get(key))
    if not text.isdecimal():
        raise ValueError(f"{key} must be a whole number, got {fields.get(key)!r}")
    return int(text)


def _plain(value: object) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
