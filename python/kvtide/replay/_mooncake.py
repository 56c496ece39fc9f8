"""Mooncake's format, in which a prompt is a length and an id for each run of its tokens.

In its variant with sessions, a session's later rows may hold only what each turn adds. The prompt
of such a turn is all the session's earlier rows and their answers, and then its own tokens.
"""

from collections.abc import Sequence
from itertools import pairwise

from kvtide._sizes import cdiv
from kvtide.replay._fields import duration, name_of, spellings, whole_number
from kvtide.replay._left_out import LeftOut, Place
from kvtide.replay._reader import Fields, Reader, Settings, output_length
from kvtide.replay._requests import MAX_PROMPT_TOKENS, Request, Row, Trace, digest, root_of
from kvtide.replay._times import After, Time, Timeline, time_of
from kvtide.replay._timing import in_order

# Rows hold whole prompts if more than this share are longer than the row before, even if a clock
# changes their first id. Where rows hold only what a turn adds, about half are longer.
_MOSTLY = 0.75


class MooncakeReader(Reader):
    contents = "hash_ids"
    _unit_source = "--tokens-per-id"

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self._places: list[Place] = []
        self._unit = settings.tokens_per_id
        self._times: list[Time] = []
        self._sessions: dict[str, list[int]] = {}
        self._first_ids: list[list[bytes]] = []
        self._has_delays = False

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        return fields.get("hash_ids") is not None

    def read(self, fields: Fields, place: Place) -> None:
        ids = spellings(fields["hash_ids"])
        length = whole_number("input_length", fields.get("input_length"), 1, MAX_PROMPT_TOKENS)
        num_output = output_length(fields, "output_length")
        session = []
        if fields.get("session_id") not in (None, ""):
            session = self._sessions.setdefault(name_of(fields["session_id"]), [])
        if (time := time_of(fields)) is None and session:
            self._has_delays |= fields.get("delay") is not None
            time = After(session[-1], duration("delay", fields.get("delay") or 0))
        self._times.append(time)
        session.append(len(self.rows))
        self._places.append(place)
        self._first_ids.append(ids[:1])
        self.add(Row(Request(length, num_output, self.prefixes.of(ids, root_of(fields))), length))

    def finish(self) -> Trace:
        unit, assumptions, timeline = self._unit, [], Timeline(self._times, is_in_ms=True)
        fit_ids(self.rows, self._places, unit, self._unit_source)
        sessions = [
            sorted(session, key=timeline.times.__getitem__)
            for session in self._sessions.values()
            if len(session) > 1
        ]
        if sessions and self._hold_only_new_tokens(sessions):
            assumptions.append("A session's later rows hold only what each turn adds (--sessions).")
            for session in sessions:
                self._join_turns(session)
        elif sessions:
            assumptions.append("Each row of a session holds its whole prompt (--sessions).")
        rows, arrivals = timeline.sort(self.rows)
        rows, timing = in_order(rows, unit, self.settings.concurrency)
        warnings = list(timeline.warnings())
        return Trace(rows, unit, [*assumptions, timing], arrivals=arrivals, warnings=warnings)

    def _hold_only_new_tokens(self, sessions: list[list[int]]) -> bool:
        """Whether later rows neither start like the row before, nor keep growing."""
        if self.settings.sessions != "auto":
            return self.settings.sessions == "deltas"
        pairs = [pair for session in sessions for pair in pairwise(session)]
        lengths, unit = [row.request.num_tokens for row in self.rows], self._unit
        # A partly filled id changes as a prompt grows, so it is no evidence.
        starts = [self._first_ids[a] == self._first_ids[b] for a, b in pairs if lengths[a] >= unit]
        if starts and starts.count(True) >= starts.count(False):
            return False
        num_longer = sum(lengths[b] > lengths[a] for a, b in pairs)
        return self._has_delays or num_longer <= _MOSTLY * len(pairs)

    def _join_turns(self, session: list[int]) -> None:
        """Gives each turn its whole prompt. What follows the first prompt is the session's own."""
        unit, first = self._unit, self.rows[session[0]].request
        prefixes, total = first.prefixes[: first.num_tokens // unit], 0
        for number in session:
            num_added, num_output, old = self.rows[number].request
            try:
                name = "the length of this session so far"
                length = whole_number(name, total + num_added, 1, MAX_PROMPT_TOKENS)
                total = length + num_output
                self.count_ids(cdiv(total, unit) - len(old))
            except ValueError as error:
                raise self._places[number].error(error) from None
            new = range(len(prefixes), cdiv(total, unit))
            prefixes = prefixes + [digest(b"id %d of row %d" % (it, session[0])) for it in new]
            self.rows[number] = Row(Request(length, num_output, prefixes), total)


def fit_ids(rows: Sequence[Row], places: Sequence[Place], unit: int, setting: str) -> None:
    """Checks that the ids fit the lengths, at `unit` tokens each. `setting` is the unit's source.

    Either all partly filled last blocks have an id, or none has and each is given a unique one.
    """
    counts = [(row.request.num_tokens, len(row.request.prefixes)) for row in rows]
    misfits = min(
        [number for number, (length, n) in enumerate(counts) if n != cdiv(length, unit)],
        [number for number, (length, n) in enumerate(counts) if n != length // unit],
        key=len,
    )
    if misfits:
        length, num_ids = counts[misfits[0]]
        raise places[misfits[0]].error(
            f"input_length {length} does not fit {num_ids} hash_ids of {unit} tokens each. "
            + _advice(counts, len(misfits), setting)
        )
    for number, (length, num_ids) in enumerate(counts):
        if num_ids * unit < length:
            rows[number].request.prefixes.append(digest(b"the tail of row %d" % number))


def _advice(counts: Sequence[tuple[int, int]], num_misfits: int, setting: str) -> str:
    # These are the tokens per id that would fit every row, with lengths rounded up or else down.
    rounded_up = range(
        max(cdiv(length, n) if n else MAX_PROMPT_TOKENS + 1 for length, n in counts),
        min((length - 1) // (n - 1) if n > 1 else MAX_PROMPT_TOKENS for length, n in counts) + 1,
    )
    rounded_down = range(
        max(length // (n + 1) + 1 for length, n in counts),
        min(length // n if n else MAX_PROMPT_TOKENS for length, n in counts) + 1,
    )
    candidates = [_roundest(units) for units in (rounded_up, rounded_down) if units]
    if candidates:
        return f"Every row fits {setting} {max(candidates, key=lambda it: it & -it)}."
    fitting = len(counts) - num_misfits
    return f"{fitting:,} of {len(counts):,} rows fit, and no {setting} fits them all."


def _roundest(units: range) -> int:
    """The least power of two in a range, or else its number with the most factors of two."""
    steps = [1 << bit for bit in range(MAX_PROMPT_TOKENS.bit_length())]
    multiples = [cdiv(units.start, step) * step for step in reversed(steps)]
    return next(it for it in steps + multiples if it in units)
