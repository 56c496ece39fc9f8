"""What the readers of all formats share: their settings, their limits, and the order of rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kvtide.replay._fields import first_key, whole_number
from kvtide.replay._left_out import FatalError, LeftOut, Place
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


class Reader(ABC):
    """Gathers the rows of one format, from one file or several."""

    contents: ClassVar[str]
    """What a row of this format has, for messages."""
    is_strict: ClassVar[bool] = True
    """Whether a malformed row means a damaged file. A log has whatever its clients sent."""

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        self.settings, self.left_out = settings, left_out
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
            raise FatalError(
                f"the limits are {MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} ids or blocks. "
                "Replay the part before this row, with --max-rows"
            )


def output_length(fields: Fields, *keys: str) -> int:
    """The length of the answer, under the first of `keys` that has one, or else 0."""
    key = first_key(fields, *keys)
    return whole_number(key, fields[key] or 0, 0, MAX_PROMPT_TOKENS) if key else 0
