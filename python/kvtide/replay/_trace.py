"""Loading a trace from a file or a folder, in whichever format its rows turn out to be."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import Any

from kvtide.replay._agent_trace import AgentTraceReader
from kvtide.replay._calls import require_generation
from kvtide.replay._conversations import ConversationReader
from kvtide.replay._dynamo import DynamoReader
from kvtide.replay._fields import name_of, show
from kvtide.replay._left_out import FatalError, LeftOut, Place, UnusableError
from kvtide.replay._log import LogReader
from kvtide.replay._mooncake import MooncakeReader
from kvtide.replay._reader import Fields, Reader, Settings
from kvtide.replay._recording import RecordingReader
from kvtide.replay._requests import TOKENS_PER_ID, Request, Trace, digest
from kvtide.replay._rows import MAX_CHARACTERS, NotJsonError, RowError, read_rows
from kvtide.replay._wrappers import unwrapped

__all__ = ["TOKENS_PER_ID", "Loader", "Request", "digest", "load_trace"]

# A trace is in the first of these formats that recognizes its first row.
_READERS = (
    RecordingReader,
    DynamoReader,
    MooncakeReader,
    ConversationReader,
    LogReader,
    AgentTraceReader,
)
_TRACE_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.gz)?", re.IGNORECASE | re.DOTALL)
_LENGTH_NAME = re.compile(r"(context|input|prompt|request)[ _]?(tokens|len)", re.IGNORECASE)
_CONTENT_NAME = re.compile(r"hash_ids|token_ids|input_ids|messages|\bprompt\b", re.IGNORECASE)
_EXPECTED = (
    "expected an object with input_length and hash_ids, or with prompt_token_ids, prompt, "
    "input, text, messages, conversations or requests"
)
_LENGTHS_ONLY = (
    "it has lengths only, which do not say what prompts share, so no hit rate follows from it. "
    """A server writes a trace with --kv-cache-backend-config '{"record": "trace.jsonl"}'"""
)
_BATCH_OUTPUT = "this row is a batch's output, which has no prompt. Replay the input file alone"


def load_trace(
    path: Path | Sequence[Path], advance: Callable[[int], None] = lambda _: None, **settings: Any
) -> Trace:
    """Reads some files as one trace. A folder stands for its JSON files, in order of name."""
    loader, paths = (
        Loader(Settings(**settings), advance),
        [path] if isinstance(path, Path) else path,
    )
    files, others = [], []
    try:
        for given in paths:
            inside, beside = _in_folder(given) if given.is_dir() else ([given], [])
            files += inside
            others += beside
        _check_sizes(files)
        for file in files:
            with file.open("rb") as opened:
                loader.read(opened, str(file))
    except OSError as error:
        name = error.filename or str(paths[0])
        raise ValueError(f"cannot read {name!r}: {error.strerror}") from None
    trace = loader.finish(str(paths[0]))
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
        self._num_files = self._num_rows = 0
        self._left_out = LeftOut()
        self._models: set[str] = set()

    def read(self, file: BufferedReader, name: str) -> None:
        if self._num_rows == self._settings.max_rows:
            return
        self._num_files += 1
        for place, value in self._values(file, name):
            self._num_rows += 1
            try:
                self._read_row(_fields(value), place)
            except ValueError as error:
                if (
                    self._first
                    and self._first[0].is_strict
                    and not isinstance(error, UnusableError)
                ):
                    raise place.error(error) from None
                self._left_out.add(place, error)
            if self._num_rows == self._settings.max_rows:
                return

    def _values(self, file: BufferedReader, name: str) -> Iterator[tuple[Place, object]]:
        try:
            for line, value in read_rows(file):
                yield Place(name, line), value
        except RowError as error:
            raise Place(name, error.line).error(error) from None
        except NotJsonError as error:
            cause = _LENGTHS_ONLY if _has_lengths_only(error.start) else error
            raise ValueError(f"cannot replay {name!r}: {cause}") from None
        except ValueError as error:
            raise ValueError(f"cannot read {name!r}: {error}") from None

    def _read_row(self, fields: Fields, place: Place) -> None:
        if self._first is None:
            self._first = _format(fields)(self._settings, self._left_out), place
        reader, first = self._first
        if not reader.accepts(fields):
            found = _format(fields).contents
            raise FatalError(
                f"this row has {found}, and {first.seen_from(place)} has {reader.contents}"
            )
        self._num_rows -= not reader.counts(fields)
        num_before = len(reader.rows)
        reader.read(fields, place)
        self._advance(num_new := len(reader.rows) - num_before)
        if num_new and fields.get("model") and not isinstance(reader, AgentTraceReader):
            self._models.add(name_of(fields["model"]))

    def finish(self, name: str) -> Trace:
        trace = self._first[0].finish() if self._first else Trace([], 1)
        self._left_out.require_a_minority(self._num_rows)
        if not (self._first and trace.rows):
            raise ValueError(f"cannot read {name!r}: it holds no requests that ran")
        if self._settings.sessions == "deltas" and type(self._first[0]) is not MooncakeReader:
            raise ValueError("--sessions deltas needs rows with session_id and hash_ids")
        return replace(
            trace,
            assumptions=[*trace.assumptions, *self._assumptions(trace)],
            warnings=[
                *trace.warnings,
                *self._left_out.warnings(self._num_rows, self._num_files > 1),
            ],
            left_out=dict(self._left_out.counts),
        )

    def _assumptions(self, trace: Trace) -> Iterator[str]:
        if self._num_rows == self._settings.max_rows:
            yield f"Only the first {self._num_rows:,} rows are read (--max-rows)."
        if self._num_files > 1 and not (trace.recorded and trace.recorded.num_ranks > 1):
            yield f"All {self._num_files:,} files are the traffic of one server."
        if len(self._models) > 1:
            yield f"The {len(self._models):,} models share one pool, and no prefix."


def _fields(value: object) -> Fields:
    if isinstance(value, ValueError):
        raise value
    if isinstance(value, list):
        return {"prompt_token_ids": value}
    if not isinstance(value, dict):
        raise ValueError(f"{_EXPECTED}, got {show(value)}")
    return unwrapped(value)


def _format(fields: Fields) -> type[Reader]:
    for kind in _READERS:
        if kind.recognizes(fields):
            return kind
    require_generation(fields)
    if "custom_id" in fields and "url" not in fields:
        raise UnusableError("no prompt", _BATCH_OUTPUT)
    if _has_lengths_only(" ".join(fields)):
        raise UnusableError("lengths only", _LENGTHS_ONLY)
    raise UnusableError("no prompt", f"{_EXPECTED}, got the keys {show(list(fields))}")


def _has_lengths_only(names: str) -> bool:
    return bool(_LENGTH_NAME.search(names)) and not _CONTENT_NAME.search(names)
