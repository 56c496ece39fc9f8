"""The JSON values of a file with their lines, whether it is JSON Lines or one array."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO

from kvtide.replay._fields import show
from kvtide.replay._left_out import UnusableError

MAX_ROW_CHARACTERS = 1 << 26
MAX_CHARACTERS = 1 << 30

# Files that were joined with `cat` have byte-order marks between their rows.
_GAP = re.compile("[ \t\n,\ufeff]*")
# An array of numbers is a row, so it does not count.
_ARRAY_OF_ROWS = re.compile(r"\[[ \t\n]*[\[\]{]")
_NEXT_ROW = re.compile(r"\n(\{|\[\s*[\[{]|\[[\d, ]+\]$)", re.MULTILINE)
# What a cut can leave of a number, a word or an escape. A crash can add zeros after it.
_STUMP = re.compile(r"[\w.+\\-]*+[\s\0]*+\Z")
# For each of these, the decoder counts all the lines before it.
_MAX_BROKEN_ROWS = 1000
_HEAD_CHARACTERS = 2000
_DECODER = json.JSONDecoder()


class BrokenRowError(ValueError):
    """Text that is no JSON value."""


class CutShortError(UnusableError):
    """The file ends inside a row, as it does if its writer was killed."""

    def __init__(self) -> None:
        super().__init__("cut short", "the file ends too soon")


class RowError(ValueError):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(cause)
        self.line = line


class NotJsonError(ValueError):
    def __init__(self, start: str) -> None:
        super().__init__(f"it is not JSON or JSON Lines, since it starts with {show(start)}")
        self.start = start
        """The file's first lines, which may be the head of a table."""


class _Gzip(gzip.GzipFile):
    """Ends where its data is cut short, so that what came before is still read."""

    is_cut_short = False

    def read1(self, size: int = -1) -> bytes:
        try:
            return super().read1(size)
        except EOFError:
            self.is_cut_short = True
            return b""


def read_rows(file: io.BufferedReader) -> Iterator[tuple[int, object]]:
    """Streams a file's rows. It never seeks, so the file may be a pipe. It may be gzipped.

    In place of a row that is broken or cut short, it yields the error.
    """
    data = _Gzip(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    line, value = 0, None
    try:
        # Invalid bytes are kept as surrogates: unused fields may have them, and ids stay distinct.
        text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")
        for line, value in _values(text):
            yield line, value
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip data is cut short or damaged ({error})") from None
    except UnicodeError as error:
        raise ValueError(f"the text is cut short, or is not in UTF-8 or UTF-16 ({error})") from None
    if isinstance(data, _Gzip) and data.is_cut_short and not isinstance(value, CutShortError):
        yield line + 1, CutShortError()


def _values(stream: IO[str]) -> Iterator[tuple[int, object]]:
    text, position, line, num_read, num_broken = "", 0, 1, 0, 0
    has_more, has_started, is_in_array = True, False, False
    while True:
        # The buffer holds at least the longest row allowed, so it never cuts a valid row short.
        if has_more and len(text) - position <= MAX_ROW_CHARACTERS:
            more = stream.read(2 * MAX_ROW_CHARACTERS)
            text, position, has_more = text[position:] + more, 0, bool(more)
            if (num_read := num_read + len(more)) > MAX_CHARACTERS:
                raise ValueError(f"the limit is {MAX_CHARACTERS:,} characters of text")
            continue
        if position == len(text):
            break
        if (gap := _GAP.match(text, position)) and gap.end() > position:
            end = gap.end()
        elif not is_in_array and text[position] not in "[{":
            if not (has_started or _NEXT_ROW.search(text, position)):
                raise NotJsonError(text[position : position + _HEAD_CHARACTERS])
            end = _start_of_next_row(text, position)
            detail = f"the text {show(text[position:end].strip())} is not JSON"
            yield line, UnusableError("not JSON", detail)
        elif not is_in_array and _ARRAY_OF_ROWS.match(text, position):
            has_started, is_in_array, end = True, True, position + 1
        elif is_in_array and text[position] == "]":
            is_in_array, end = False, position + 1
        else:
            value, end = _decode(text, position, line)
            has_started = True
            if isinstance(value, BrokenRowError):
                # In an array, nothing says where the next row starts.
                if is_in_array:
                    raise RowError(line, value)
                if (num_broken := num_broken + 1) > _MAX_BROKEN_ROWS:
                    raise RowError(line, f"{value}, as are {_MAX_BROKEN_ROWS:,} rows before it")
            is_in_array &= not isinstance(value, CutShortError)
            yield line, value
        line += text.count("\n", position, end)
        position = end
    if is_in_array:
        yield line, CutShortError()


def _start_of_next_row(text: str, start: int) -> int:
    return found.start() if (found := _NEXT_ROW.search(text, start)) else len(text)


def _decode(text: str, start: int, line: int) -> tuple[object, int]:
    """The value at `start` or else its error, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        end = _start_of_next_row(text, start)
        is_at_the_end = error.msg.startswith("Unterminated") or _STUMP.match(text, error.pos)
        if end == len(text) and is_at_the_end:
            value = CutShortError()
        else:
            place = f"line {line + text.count(chr(10), start, error.pos)}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            value = BrokenRowError(f"this row is not valid JSON ({cause} at {place})")
    except (RecursionError, ValueError):
        raise RowError(line, "this row is nested too deeply, or has too long a number") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise RowError(line, f"the limit for a row is {MAX_ROW_CHARACTERS:,} characters")
    return value, end
