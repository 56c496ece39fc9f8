"""The JSON values of a file with their lines, whether it is JSON Lines or one array."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO

from kvtide.replay._fields import show

MAX_ROW_CHARACTERS = 1 << 26
MAX_CHARACTERS = 1 << 30

# Files that were joined with `cat` have byte-order marks between their rows.
_GAP = re.compile("[ \t\n,\ufeff]*")
# An array of numbers is a row, so it does not count.
_ARRAY_OF_ROWS = re.compile(r"\[[ \t\n]*[\[\]{]")
_HEAD_CHARACTERS = 2000
_DECODER = json.JSONDecoder()


class RowError(ValueError):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(cause)
        self.line = line


class CutShortError(RowError):
    """The file ends inside a row, as it does if its writer was killed."""


class NotJsonError(ValueError):
    def __init__(self, start: str) -> None:
        super().__init__(f"it is not JSON or JSON Lines, since it starts with {show(start)}")
        self.start = start
        """The file's first lines, which may be the head of a table."""


def read_rows(file: io.BufferedReader) -> Iterator[tuple[int, object]]:
    """Streams a file's rows. It never seeks, so the file may be a pipe. It may be gzipped."""
    try:
        yield from _values(_text(file))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip data is cut short or damaged ({error})") from None
    except UnicodeError as error:
        raise ValueError(f"the text is cut short, or is not in UTF-8 or UTF-16 ({error})") from None


def _text(file: io.BufferedReader) -> IO[str]:
    data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    # Invalid bytes are kept as surrogates: unused fields may have them, and ids stay distinct.
    return io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")


def _values(stream: IO[str]) -> Iterator[tuple[int, object]]:
    text, position, line, num_read = "", 0, 1, 0
    has_more, has_started, array_line = True, False, None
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
        elif not has_started and text[position] not in "[{":
            raise NotJsonError(text[position : position + _HEAD_CHARACTERS])
        elif array_line is None and _ARRAY_OF_ROWS.match(text, position):
            has_started, array_line, end = True, line, position + 1
        elif array_line is not None and text[position] == "]":
            array_line, end = None, position + 1
        else:
            value, end = _decode(text, position, line)
            has_started = True
            yield line, value
        line += text.count("\n", position, end)
        position = end
    if array_line is not None:
        raise RowError(array_line, "the array that starts here is never closed")


def _decode(text: str, start: int, line: int) -> tuple[object, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        end = len(text) if error.msg.startswith("Unterminated") else error.pos
        if end - start <= MAX_ROW_CHARACTERS:
            place = f"line {line + text.count(chr(10), start, error.pos)}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            kind = CutShortError if text.find("\n", start) < 0 else RowError
            raise kind(line, f"this row is not valid JSON ({cause} at {place})") from None
    except (RecursionError, ValueError):
        raise RowError(line, "this row is nested too deeply, or has too long a number") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise RowError(line, f"the limit for a row is {MAX_ROW_CHARACTERS:,} characters")
    return value, end
