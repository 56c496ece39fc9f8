"""The rows that a replay goes on without, counted by cause."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int

    def error(self, cause: object) -> ValueError:
        return ValueError(f"{self.file!r}, line {self.line}: {cause}")

    def seen_from(self, other: "Place") -> str:
        return f"line {self.line}" + ("" if self.file == other.file else f" of {self.file!r}")


class UnusableError(ValueError):
    """A row that replay can make nothing of, in a trace that may well be sound."""

    def __init__(self, cause: str, detail: object) -> None:
        super().__init__(detail)
        self.cause = cause
        """A few words, under which such rows are counted."""


class NeverRanError(UnusableError):
    """A request that no engine ran. The result is right without it, however many there are."""


class FatalError(ValueError):
    """A fault that is not the row's, such as a missing tokenizer, or a limit."""


class LeftOut:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._firsts: dict[str, tuple[Place, str]] = {}
        self._never_ran: set[str] = set()

    def add(self, place: Place, error: ValueError) -> None:
        """Counts the row that has raised this error, unless the error must end the run."""
        if isinstance(error, FatalError):
            raise place.error(error) from None
        cause = error.cause if isinstance(error, UnusableError) else "malformed"
        self.counts[cause] += 1
        self._firsts.setdefault(cause, (place, str(error)))
        if isinstance(error, NeverRanError):
            self._never_ran.add(cause)

    def require_a_minority(self, num_rows: int) -> None:
        """Raises if most rows are unusable, since the rest would not stand for the traffic."""
        unusable = [pair for pair in self.counts.most_common() if pair[0] not in self._never_ran]
        total = sum(count for _, count in unusable)
        if total > num_rows - self.counts.total():
            place, detail = self._firsts[unusable[0][0]]
            causes = ", ".join(f"{cause}: {count:,}" for cause, count in unusable)
            raise place.error(f"{detail}. Most rows are unusable ({causes}, of {num_rows:,})")

    def warnings(self, num_rows: int, names_files: bool) -> Iterator[str]:
        for cause, count in self.counts.most_common():
            (file, line), detail = self._firsts[cause]
            place = f"line {line}" + (f" of {file!r}" if names_files else "")
            yield f"Left out {count:,} of {num_rows:,} rows: {cause}. At {place}, {detail}."
