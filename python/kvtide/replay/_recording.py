"""The format that the option `record` writes: JSON Lines, with a header and three kinds of row.

```text
{"kvtide_recording": 2, "block_bytes": 65536, "step_tokens": 8192, "rank": 0, ..., "layout": {...}}
{"timestamp": 5.0, "start": 5.2, "end": 90.1, "input_length": 20, "output_length": 14,
 "hit_length": 16, "hash_ids": ["8f14e45fceea167a", "c9f0f895fb98ab91"]}
{"step_ms": 31.4, "requests": 5, "tokens": 260, "pairs": 183000, "context": 4100}
{"reset": 95.5}
```

Requests are in the order of their ends, and times are in milliseconds since 1970. There is an id
for each of the engine's block hashes, the answer's too. An aborted prompt has only those that it
had computed. A request or a reset that is of one LoRA adapter has an id for it under `adapter`.

Version 1 has only requests, and a header with the layout and the two sizes.
"""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from dataclasses import fields as fields_of

from kvtide._core.layout import Group, LayerKind, Layout
from kvtide._errors import KvtideError
from kvtide._native import Manager
from kvtide.replay._fields import duration, first_key, first_line, name_of, spellings, whole_number
from kvtide.replay._geometry import Geometry
from kvtide.replay._left_out import LeftOut, Place
from kvtide.replay._reader import Fields, Reader, Settings, output_length
from kvtide.replay._requests import (
    MAX_PROMPT_TOKENS,
    MAX_RANKS,
    Recorded,
    Request,
    Row,
    Span,
    Step,
    Trace,
)
from kvtide.replay._resets import Reset, Served, renamed

HEADER_KEY, VERSION = "kvtide_recording", 2

_KINDS = {kind.name: kind for kind in LayerKind.__subclasses__()}
_TIME_KEYS = ("timestamp", "start", "end")
_STEP_KEYS = ("requests", "tokens", "pairs", "context")
_MAX_STEPS = 100_000


@dataclass(frozen=True)
class Origin:
    """What a header says of its engine, besides the layout and its sizes."""

    rank: int = 0
    num_ranks: int = 1
    key_id: str = ""
    """Equal in two recordings if their ids are comparable."""
    max_num_seqs: int | None = None
    num_draft_tokens: int = 0


def format_header(layout: Layout, block_bytes: int, step_tokens: int, origin: Origin) -> bytes:
    described = asdict(layout)
    for group, fields in zip(layout.groups, described["groups"], strict=True):
        fields["kind"] = {"name": group.kind.name, **fields["kind"]}
    sizes = {"block_bytes": block_bytes, "step_tokens": step_tokens}
    return _line({HEADER_KEY: VERSION, **sizes, **asdict(origin), "layout": described})


def format_row(
    span: Span, length: int, num_output: int, hit: int, ids: Sequence[str], adapter: str | None
) -> bytes:
    times = {key: round(time, 3) for key, time in zip(_TIME_KEYS, span, strict=True)}
    lengths = {"input_length": length, "output_length": num_output, "hit_length": hit}
    return _line({**times, **lengths, "adapter": adapter, "hash_ids": ids})


def format_step(step: Step) -> bytes:
    counts = dict(zip(_STEP_KEYS, step[1:], strict=True))
    return _line({"step_ms": round(1000 * step.seconds, 3), **counts})


def format_reset(time: float, adapter: str | None) -> bytes:
    return _line({"reset": round(time, 3), "adapter": adapter})


def _line(fields: Fields) -> bytes:
    given = {key: value for key, value in fields.items() if value is not None}
    return json.dumps(given, separators=(",", ":")).encode() + b"\n"


class RecordingReader(Reader):
    contents = "a recording"

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self._geometry: Geometry | None = None
        self._origins: list[Origin] = []
        self._served: list[Served] = []
        self._resets: list[Reset] = []
        self._steps = deque[Step](maxlen=_MAX_STEPS)

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        is_row = all(fields.get(key) is not None for key in (*_TIME_KEYS, "hit_length"))
        return is_row or fields.get(HEADER_KEY) is not None

    def accepts(self, fields: Fields) -> bool:
        return first_key(fields, HEADER_KEY, "hit_length", "step_ms", "reset") is not None

    def counts(self, fields: Fields) -> bool:
        return first_key(fields, "step_ms", "reset") is None

    def read(self, fields: Fields, place: Place) -> None:
        if fields.get(HEADER_KEY) is not None:
            geometry = _parse_geometry(fields)
            first = self._geometry = self._geometry or geometry
            if (geometry.groups, geometry.hash_size) != (first.groups, first.hash_size):
                raise ValueError("this recording is of another cache layout than the first")
            self._origins.append(_parse_origin(fields, place))
        elif self._geometry is None:
            raise ValueError("this row is from a recording, and its first line is missing")
        elif fields.get("step_ms") is not None:
            counts = (whole_number(key, fields.get(key), 0, 2**63) for key in _STEP_KEYS)
            self._steps.append(Step(duration("step_ms", fields["step_ms"]) / 1000, *counts))
        elif fields.get("reset") is not None:
            time = duration("reset", fields["reset"])
            self._resets.append(Reset(time, self._origins[-1].rank, _adapter(fields)))
        else:
            self._read_request(fields, self._geometry.hash_size)

    def _read_request(self, fields: Fields, unit: int) -> None:
        length = whole_number("input_length", fields.get("input_length"), 1, MAX_PROMPT_TOKENS)
        num_output = output_length(fields, "output_length")
        span = Span(*(duration(key, fields.get(key)) for key in _TIME_KEYS))
        if not span.arrival <= span.start <= span.end:
            raise ValueError("timestamp, start and end must be in that order")
        ids = spellings(fields.get("hash_ids"))
        if len(ids) > (length + num_output) // unit:
            raise ValueError(f"{length + num_output} tokens have no {len(ids)} blocks of {unit}")
        num_hit = whole_number("hit_length", fields.get("hit_length"), 0, length)
        request = Request(length, num_output, self.prefixes.of(ids))
        self.add(row := Row(request, len(ids) * unit, span, self._origins[-1].rank))
        self._served.append(Served(row, num_hit, _adapter(fields)))

    def finish(self) -> Trace:
        assert self._geometry is not None, "a first row that is no header is refused"
        if self.settings.concurrency is not None:
            raise ValueError("a recording says which requests ran at once. Drop --concurrency")
        unit, origin = self._geometry.hash_size, self._origins[0]
        served = sorted(self._served, key=lambda request: request.row.span.start)
        rows = renamed(served, self._resets, unit) if self._resets else (row for row, *_ in served)
        ranks = sorted({origin.rank for origin in self._origins})
        numbers = {rank: number for number, rank in enumerate(ranks)}
        recorded = Recorded(
            self._geometry,
            sum(request.num_hit for request in served),
            len(ranks),
            list(self._steps),
            origin.max_num_seqs,
            origin.num_draft_tokens,
        )
        assumptions = ["Requests start and end when they did, or as soon after as there is room."]
        if self._geometry.block_bytes is not None:
            assumptions.append("Memory is that of one device.")
        first = min((row.span.arrival for row in self.rows), default=0)
        return Trace(
            [row._replace(rank=numbers[row.rank]) for row in rows],
            unit,
            assumptions,
            recorded,
            arrivals=[(request.row.span.arrival - first) / 1000 for request in served],
            warnings=list(self._warnings(len(ranks))),
        )

    def _warnings(self, num_ranks: int) -> Iterator[str]:
        if num_ranks < (expected := max(origin.num_ranks for origin in self._origins)):
            yield (
                f"The server had {expected} ranks, and this is the traffic of {num_ranks}. "
                "Replay the files of all its ranks together."
            )
        if (num_keys := len({origin.key_id for origin in self._origins})) > 1:
            yield (
                f"The files were recorded under {num_keys} keys, as on several hosts, across a "
                "restart or in version 1. Replay sees no prefix that is shared between those."
            )


def _adapter(fields: Fields) -> str | None:
    return None if fields.get("adapter") is None else name_of(fields["adapter"])


def _parse_origin(fields: Fields, place: Place) -> Origin:
    def count(key: str, least: int, most: int = 2**32) -> int | None:
        return None if fields.get(key) is None else whole_number(key, fields[key], least, most)

    return Origin(
        count("rank", 0, MAX_RANKS - 1) or 0,
        count("num_ranks", 1, MAX_RANKS) or 1,
        # In version 1, each recording has a key of its own.
        name_of(fields.get("key_id", place)),
        count("max_num_seqs", 1),
        count("num_draft_tokens", 0) or 0,
    )


def _parse_geometry(fields: Fields) -> Geometry:
    if (version := whole_number(HEADER_KEY, fields[HEADER_KEY], 1, 2**32)) > VERSION:
        raise ValueError(
            f"this recording has version {version}, and this kvtide reads up to version {VERSION}. "
            "Upgrade kvtide"
        )
    block_bytes = whole_number("block_bytes", fields.get("block_bytes"), 0, 2**63)
    step_tokens = whole_number("step_tokens", fields.get("step_tokens"), 1, 2**32)
    try:
        layout = _parse_layout(fields["layout"])
        whole_number("num_blocks", layout.num_blocks, 2, 2**32)
        # The core checks the rest.
        Manager(replace(layout, num_blocks=2))
    except (AttributeError, KeyError, TypeError, KvtideError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ValueError(f"the layout in this header is damaged ({cause})") from None
    if not any(group.is_cached for group in layout.groups):
        raise ValueError("the layout in this header has no prefix caching")
    return Geometry(layout, block_bytes or None, step_tokens)


def _parse_layout(given: Fields) -> Layout:
    def known(cls: type, fields: Fields) -> dict[str, object]:
        return {it.name: fields[it.name] for it in fields_of(cls) if it.name in fields}

    groups = []
    for group in given["groups"]:
        kind = _KINDS[group["kind"]["name"]]
        parsed = known(Group, group) | {"kind": kind(**known(kind, group["kind"]))}
        groups.append(Group(**parsed))  # type: ignore[arg-type]
    return Layout(**known(Layout, given) | {"groups": groups})  # type: ignore[arg-type]
