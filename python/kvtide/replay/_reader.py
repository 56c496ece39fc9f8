"""What the readers of all formats share: their settings, their limits, and the order of rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from kvtide.replay._fields import first_key, timestamp, whole_number
from kvtide.replay._requests import (
    MAX_BLOCKS,
    MAX_PROMPT_TOKENS,
    MAX_REQUESTS,
    TOKEN_BLOCK_SIZE,
    TOKENS_PER_ID,
    Prefixes,
    Row,
    Trace,
)

Fields = Mapping[str, Any]

SESSIONS = ("auto", "whole", "deltas")


@dataclass(frozen=True)
class Settings:
    tokens_per_id: int = TOKENS_PER_ID
    token_block_size: int = TOKEN_BLOCK_SIZE
    """The tokens that get one id, where a trace has token ids or text."""
    tokenizer: str | None = None
    concurrency: int | None = None
    sessions: str = "auto"
    """What a session's later rows hold: one of `SESSIONS`."""
    max_rows: int | None = None


class Place(NamedTuple):
    file: str
    line: int

    def error(self, cause: object) -> ValueError:
        return ValueError(f"{self.file!r}, line {self.line}: {cause}")

    def seen_from(self, other: "Place") -> str:
        return f"line {self.line}" + ("" if self.file == other.file else f" of {self.file!r}")


class Reader(ABC):
    """Gathers the rows of one format, from one file or several."""

    contents: ClassVar[str]
    """What a row of this format has, for messages."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.prefixes = Prefixes()
        self.rows: list[Row] = []
        self._num_ids = 0

    @classmethod
    @abstractmethod
    def recognizes(cls, fields: Fields) -> bool:
        """Whether a trace that starts with this row is in this format."""

    def accepts(self, fields: Fields) -> bool:
        """Whether this can be a later row of such a trace."""
        return self.recognizes(fields)

    def counts(self, fields: Fields) -> bool:
        """Whether this is a row for `--max-rows`, and not a note beside the requests."""
        return True

    @abstractmethod
    def read(self, fields: Fields, place: Place) -> None:
        """Takes in one JSON object, or raises a `ValueError` that says what is wrong with it."""

    @abstractmethod
    def finish(self) -> Trace: ...

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.count_ids(len(row.request.prefixes))

    def count_ids(self, count: int) -> None:
        self._num_ids += count
        if len(self.rows) > MAX_REQUESTS or self._num_ids > MAX_BLOCKS:
            raise ValueError(
                f"the limits are {MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} ids or blocks. "
                "Replay the part before this row, with --max-rows"
            )


class Timestamps:
    """The time of each row. Either all rows have one, or none has."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._first: tuple[Place, bool] | None = None

    def add(self, fields: Fields, place: Place) -> None:
        given = fields.get("timestamp")
        first, has_time = self._first = self._first or (place, given is not None)
        if has_time != (given is not None):
            raise ValueError(f"only one of this row and {first.seen_from(place)} has a timestamp")
        self.times.append(timestamp(given) if has_time else 0)

    def add_after(self, earlier: int, delay: float) -> None:
        """Adds a row that follows an earlier one. With no timestamps, the file's order holds."""
        self.times.append(self.times[earlier] + delay if self._has_times else 0)

    @property
    def _has_times(self) -> bool:
        return self._first is not None and self._first[1]

    def assumptions(self) -> list[str]:
        return [] if self._has_times else ["Rows have no `timestamp`, and so keep their order."]

    def sort(self, rows: list[Row]) -> list[Row]:
        return [rows[it] for it in sorted(range(len(rows)), key=self.times.__getitem__)]


def output_length(fields: Fields, *keys: str) -> int:
    """The length of the answer, under the first of `keys` that has one, or else 0."""
    key = first_key(fields, *keys)
    return whole_number(key, fields[key] or 0, 0, MAX_PROMPT_TOKENS) if key else 0
