"""When a row's request arrived, under whichever key and in whichever spelling a log has that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

from kvtide.replay._fields import show
from kvtide.replay._requests import Row

_TIME_KEY = re.compile(r"time|(^|[^a-z])(date|created|received|start\w*|arriv\w*|at|ts|msec)(_|$)")
_OF_THE_START = re.compile(r"start|arriv|request|received|sent")
_OF_THE_END = re.compile(r"(^|_)end|finish|complet|response|update")
_OF_SOMETHING_ELSE = re.compile(r"expir|deadline|timeout|reset")
# Under other keys, such as `time`, a small number can be how long the request took.
_MAY_COUNT_FROM_ZERO = re.compile(
    r"\W*(time_?stamp|ts|(start|arrival)_?time|arriv\w+|request_received)(_?(ms|s|us|ns))?"
)

# For seconds, milliseconds, microseconds and nanoseconds: the nanoseconds in one.
_UNITS = (10**9, 10**6, 10**3, 1)
# A number counts from 1970 if in one of those units it lies between 2001 and 2100.
_FIRST_NS, _LAST_NS = 10**18, 41 * 10**17
_MAX_NUMBER = 1e200

_ZONE_NAME = re.compile(r" (UTC|GMT)$|(?<=[+-]\d{4}) [A-Z]{3,5}$")
_CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S %z", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
# The dates of Go's log, of web servers, of Kibana, and of much of Europe.
_DATES = ("%Y/%m/%d ", "%d/%b/%Y:", "%b %d, %Y @ ", "%b %d, %Y ", "%d.%m.%Y ")
_DAY_OR_MONTH_FIRST = ("%d/%m/%Y ", "%m/%d/%Y ")

NO_TIMES = (
    "No row has a time, so requests are replayed in the order of the file. If that is not the "
    "order in which they arrived, the hit rates are wrong. Give each row a `timestamp`."
)


class _EitherDate(NamedTuple):
    """A date like 01/02/2026, in milliseconds under each reading that it allows."""

    text: str
    readings: tuple[float | None, ...]


class After(NamedTuple):
    """The time of a row that follows an earlier one."""

    earlier: int
    delay_ms: float


Time = float | _EitherDate | After | None


def time_of(fields: Mapping[str, object]) -> Time:
    """The row's `timestamp`, or else the time that is nearest to its request's arrival."""
    if (given := fields.get("timestamp")) not in (None, ""):
        if (time := _parse(given)) is None:
            raise ValueError(f"timestamp must be a number, or a date and time, got {show(given)}")
        return time
    for key in _time_keys(tuple(fields)):
        time = _parse(given := fields[key])
        if key == "time" and time is None and "date" in fields:
            time = _parse(f"{fields['date']} {given}")
        is_only_a_day = isinstance(given, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", given)
        if time is None or is_only_a_day:
            continue
        if isinstance(time, _EitherDate) or _unit(time) or _MAY_COUNT_FROM_ZERO.fullmatch(key):
            return time
    return None


@lru_cache(maxsize=64)
def _time_keys(keys: tuple[str, ...]) -> list[str]:
    found = [key for key in keys if _TIME_KEY.search(key) and not _OF_SOMETHING_ELSE.search(key)]
    # A response's `created` has whole seconds only.
    return sorted(
        found,
        key=lambda key: (
            bool(_OF_THE_END.search(key)),
            not _OF_THE_START.search(key),
            key == "created",
            key,
        ),
    )


def _parse(value: object) -> float | _EitherDate | None:
    """A number as it is, or a date in milliseconds. Nanoseconds keep every digit."""
    match value:
        case {"$date": inner} | {"$numberLong": inner}:  # MongoDB
            return _parse(inner)
        case {"seconds": seconds, **rest}:  # Protocol Buffers
            with suppress(TypeError, ValueError, OverflowError):
                return _parse(int(seconds) * 10**9 + int(str(rest.get("nanos", 0))))
        case int() | float() if not isinstance(value, bool):
            return value if abs(value) < _MAX_NUMBER else None
        case str():
            for number in (int, float):
                with suppress(ValueError):
                    return _parse(number(value))
            return _parse_date(value.strip())
    return None


def _parse_date(text: str) -> float | _EitherDate | None:
    with suppress(ValueError, OverflowError):
        return _milliseconds(datetime.fromisoformat(_ZONE_NAME.sub("", text.upper())))
    if ":" not in text:
        return None
    if (time := _in_one_of(text, _DATES)) is not None:
        return time
    if any(readings := tuple(_in_one_of(text, [date]) for date in _DAY_OR_MONTH_FIRST)):
        return _EitherDate(text, readings)
    with suppress(ValueError, OverflowError):
        return _milliseconds(parsedate_to_datetime(text))
    return None


def _in_one_of(text: str, dates: Sequence[str]) -> float | None:
    for date, clock in product(dates, _CLOCKS):
        with suppress(ValueError, OverflowError):
            return _milliseconds(datetime.strptime(text, date + clock))
    return None


def _milliseconds(time: datetime) -> float:
    return 1000 * time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _unit(number: float) -> int | None:
    return next((unit for unit in _UNITS if _FIRST_NS <= number * unit < _LAST_NS), None)


class Timeline:
    """The times of a trace's rows, which are given in the order of its files."""

    def __init__(self, times: Sequence[Time], is_in_ms: bool = False) -> None:
        """`is_in_ms` says whether the format has numbers in milliseconds, even from 0."""
        numbers = _with_dates_settled(times)
        known = [number for number in numbers if number is not None]
        self.has_times = bool(known)
        self._num_missing = times.count(None)
        self._has_unit = is_in_ms
        if known and all(map(_unit, known)):
            self._has_unit = True
            numbers = [number and number * (_unit(number) or 1) for number in numbers]
            first = min(filter(None, numbers))
            numbers = [None if number is None else (number - first) / 1e6 for number in numbers]
        self.times: list[float] = []
        latest = next((number for number in numbers if number is not None), 0)
        for time, number in zip(times, numbers, strict=True):
            if isinstance(time, After) and self.has_times:
                number = self.times[time.earlier] + time.delay_ms
            self.times.append(latest := latest if number is None else number)

    def warnings(self) -> Iterator[str]:
        if not self.has_times:
            yield NO_TIMES
        elif self._num_missing:
            yield f"Requests with no time, which follow the row before: {self._num_missing:,}."

    def sort(self, rows: Sequence[Row]) -> tuple[list[Row], list[float] | None]:
        """The rows by time, and their arrivals in seconds if the times have a known unit.

        Rows of one moment keep their order in a file that is oldest first, and reverse it in one
        that is newest first. In any other, a shorter prompt goes first, as an earlier turn did.
        """
        times, order = self.times, list(range(len(rows)))
        if all(earlier <= later for earlier, later in pairwise(times)):
            pass
        elif all(earlier >= later for earlier, later in pairwise(times)):
            order.reverse()
        else:
            order.sort(key=lambda number: (times[number], rows[number].request.num_tokens))
        arrivals = None
        if self.has_times and self._has_unit:
            arrivals = [(times[number] - times[order[0]]) / 1000 for number in order]
        return [rows[number] for number in order], arrivals


def _with_dates_settled(times: Sequence[Time]) -> list[float | None]:
    """Reads dates like 01/02/2026 in the one way that they all allow, unless either will do."""
    dates = [time for time in times if isinstance(time, _EitherDate)]
    ways = [way for way in range(2) if all(date.readings[way] for date in dates)]
    gaps = {round((date.readings[0] or 0) - (date.readings[1] or 0)) for date in dates}
    if not ways or (len(ways) == 2 and len(gaps) > 1):
        raise ValueError(
            f"dates like {show(dates[0].text)} may have the day first or the month. "
            "Write them as ISO 8601, like 2026-12-01T10:00:00Z"
        )
    return [
        time.readings[ways[0]]
        if isinstance(time, _EitherDate)
        else (None if isinstance(time, After) else time)
        for time in times
    ]
