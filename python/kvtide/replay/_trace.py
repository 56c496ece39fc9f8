"""Loading a trace from a file or a folder, in whichever format its rows turn out to be."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import Any

from kvtide.replay._agent_trace import AgentTraceReader
from kvtide.replay._conversations import ConversationReader
from kvtide.replay._fields import name_of, parsed_if_json, show
from kvtide.replay._log import LogReader
from kvtide.replay._mooncake import MooncakeReader
from kvtide.replay._reader import Fields, Place, Reader, Settings
from kvtide.replay._recording import RecordingReader
from kvtide.replay._requests import TOKENS_PER_ID, Request, Trace, digest
from kvtide.replay._rows import MAX_CHARACTERS, CutShortError, NotJsonError, RowError, read_rows

__all__ = ["TOKENS_PER_ID", "Loader", "Request", "digest", "load_trace"]

# A trace is in the first of these formats that recognizes its first row.
_READERS = (RecordingReader, MooncakeReader, ConversationReader, LogReader, AgentTraceReader)
# Logs and batch files wrap a request and its response in these. Each may hold the next.
_WRAPPERS = ("request", "body", "extra_body", "response", "body", "usage")
_TRACE_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.gz)?", re.IGNORECASE | re.DOTALL)
_LENGTH_NAME = re.compile(r"(context|input|prompt|request)[ _]?(tokens|len)", re.IGNORECASE)
_CONTENT_NAME = re.compile(r"hash_ids|token_ids|input_ids|messages|\bprompt\b", re.IGNORECASE)
_EXPECTED = (
    "expected an object with input_length and hash_ids, or with prompt_token_ids, prompt, "
    "messages, conversations or requests"
)
_LENGTHS_ONLY = (
    "it has lengths only, which do not say what prompts share, so no hit rate follows from it. "
    """A server writes a trace with --kv-cache-backend-config '{"record": "trace.jsonl"}'"""
)
_BATCH_OUTPUT = "this row is a batch's output, which has no prompt. Replay the input file alone"


def load_trace(
    path: Path, advance: Callable[[int], None] = lambda _: None, **settings: Any
) -> Trace:
    """Reads a file, or the JSON files of a folder in the order of their names."""
    loader = Loader(Settings(**settings), advance)
    try:
        files, others = _in_folder(path) if path.is_dir() else ([path], [])
        _check_sizes(files)
        for file in files:
            with file.open("rb") as opened:
                loader.read(opened, str(file))
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or str(path)!r}: {error.strerror}") from None
    trace = loader.finish(str(path))
    left_out = [f"The folder's other entries are left out: {show(others)}."] if others else []
    return replace(trace, assumptions=[*trace.assumptions, *left_out])


def _in_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """A folder's traces, with `log-2` before `log-10`, and the names of its other entries."""
    names = [it.name for it in folder.iterdir() if not it.name.startswith(".")]
    names.sort(key=lambda name: (re.sub("[0-9]+", lambda it: it[0].zfill(20), name), name))
    if not (files := [folder / name for name in names if _TRACE_NAME.fullmatch(name)]):
        raise ValueError(f"the folder {str(folder)!r} has no .json or .jsonl files, gzipped or not")
    return files, [name for name in names if not _TRACE_NAME.fullmatch(name)]


def _check_sizes(files: list[Path]) -> None:
    for file in files:
        if (size := file.stat().st_size) > MAX_CHARACTERS:
            raise ValueError(
                f"cannot read {str(file)!r}: it has {size:,} bytes, and the limit is "
                f"{MAX_CHARACTERS:,}"
            )


class Loader:
    """Hands the rows of some files to the reader that the first row calls for."""

    def __init__(self, settings: Settings, advance: Callable[[int], None]) -> None:
        self._settings, self._advance = settings, advance
        self._first: tuple[Reader, Place] | None = None
        self._num_files = self._num_rows = self._num_cut_short = 0
        self._models: set[str] = set()

    def read(self, file: BufferedReader, name: str) -> None:
        most = self._settings.max_rows
        self._num_files += self._num_rows != most
        for place, value in self._values(file, name) if self._num_rows != most else ():
            try:
                self._read_row(_fields(value), place)
            except ValueError as error:
                raise place.error(error) from None
            if self._num_rows == most:
                break

    def _values(self, file: BufferedReader, name: str) -> Iterator[tuple[Place, object]]:
        try:
            for line, value in read_rows(file):
                yield Place(name, line), value
        except RowError as error:
            is_recording = self._first and isinstance(self._first[0], RecordingReader)
            if not (is_recording and isinstance(error, CutShortError)):
                raise Place(name, error.line).error(error) from None
            self._num_cut_short += 1
        except NotJsonError as error:
            cause = _LENGTHS_ONLY if _has_lengths_only(error.start) else error
            raise ValueError(f"cannot replay {name!r}: {cause}") from None
        except ValueError as error:
            raise ValueError(f"cannot read {name!r}: {error}") from None

    def _read_row(self, fields: Fields, place: Place) -> None:
        reader, first = self._first = self._first or (self._format(fields)(self._settings), place)
        if not reader.accepts(fields):
            found = self._format(fields).contents
            raise ValueError(
                f"this row has {found}, and {first.seen_from(place)} has {reader.contents}"
            )
        self._num_rows += reader.counts(fields)
        num_before = len(reader.rows)
        reader.read(fields, place)
        self._advance(len(reader.rows) - num_before)
        if fields.get("model") and not isinstance(reader, AgentTraceReader):
            self._models.add(name_of(fields["model"]))

    def _format(self, fields: Fields) -> type[Reader]:
        for kind in _READERS:
            if kind.recognizes(fields):
                return kind
        given = [key for key, value in fields.items() if value is not None]
        if "custom_id" in given and "url" not in given:
            raise ValueError(_BATCH_OUTPUT)
        if _has_lengths_only(" ".join(given)) and self._first is None:
            raise ValueError(_LENGTHS_ONLY)
        raise ValueError(f"{_EXPECTED}, got the keys {show(given)}")

    def finish(self, name: str) -> Trace:
        if self._first is None or not self._first[0].rows:
            raise ValueError(f"cannot read {name!r}: it holds no requests that ran")
        if self._settings.sessions == "deltas" and not isinstance(self._first[0], MooncakeReader):
            raise ValueError("--sessions deltas needs rows with session_id and hash_ids")
        trace = self._first[0].finish()
        return replace(trace, assumptions=[*trace.assumptions, *self._assumptions()])

    def _assumptions(self) -> Iterator[str]:
        if self._num_rows == self._settings.max_rows:
            yield f"Only the first {self._num_rows:,} rows are read (--max-rows)."
        if self._num_files > 1:
            yield f"All {self._num_files:,} files are the traffic of one engine."
        if len(self._models) > 1:
            yield f"The {len(self._models):,} models share one pool, and no prefix."
        if self._num_cut_short:
            yield "The recording was cut short, so its last row is left out."


def _fields(value: object) -> Fields:
    """A row's fields, with those of the request and the response that it wraps."""
    if isinstance(value, list):
        return {"prompt_token_ids": value}
    if not isinstance(value, dict):
        raise ValueError(f"{_EXPECTED}, got {show(value)}")
    fields = value
    for key in _WRAPPERS:
        inner = parsed_if_json(fields.pop(key, None))
        if key == "response" and isinstance(inner, str):
            inner = {"choices": [{"text": inner}]}
        if isinstance(inner, dict):
            fields = inner | {name: field for name, field in fields.items() if field is not None}
    return fields


def _has_lengths_only(names: str) -> bool:
    return bool(_LENGTH_NAME.search(names)) and not _CONTENT_NAME.search(names)
