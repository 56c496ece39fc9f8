"""The format that the option `record` writes: JSON Lines, with a header and a row for each request.

```text
{"kvtide_recording": 1, "block_bytes": 65536, "step_tokens": 8192, "layout": {...}}
{"timestamp": 5.0, "start": 5.2, "end": 90.1, "input_length": 20, "output_length": 14,
 "hit_length": 16, "hash_ids": ["8f14e45fceea167a", "c9f0f895fb98ab91"]}
```

Rows are in the order of their ends, and times are in milliseconds since 1970. There is an id for
each of the engine's block hashes, the answer's too. An aborted prompt has only those that it
had computed.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from dataclasses import fields as fields_of

from kvtide._core.layout import Group, LayerKind, Layout
from kvtide._errors import KvtideError
from kvtide._native import Manager
from kvtide.replay._fields import duration, first_key, first_line, spellings, whole_number
from kvtide.replay._geometry import Geometry
from kvtide.replay._reader import Fields, Place, Reader, Settings, output_length
from kvtide.replay._requests import MAX_PROMPT_TOKENS, Recorded, Request, Row, Span, Trace

HEADER_KEY, VERSION = "kvtide_recording", 1

_KINDS = {kind.name: kind for kind in LayerKind.__subclasses__()}
_TIME_KEYS = ("timestamp", "start", "end")


def format_header(layout: Layout, block_bytes: int, step_tokens: int) -> bytes:
    described = asdict(layout)
    for group, fields in zip(layout.groups, described["groups"], strict=True):
        fields["kind"] = {"name": group.kind.name, **fields["kind"]}
    sizes = {"block_bytes": block_bytes, "step_tokens": step_tokens}
    return _line({HEADER_KEY: VERSION, **sizes, "layout": described})


def format_row(span: Span, length: int, num_output: int, hit: int, ids: Sequence[str]) -> bytes:
    times = {key: round(time, 3) for key, time in zip(_TIME_KEYS, span, strict=True)}
    lengths = {"input_length": length, "output_length": num_output, "hit_length": hit}
    return _line({**times, **lengths, "hash_ids": ids})


def _line(fields: Fields) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


class RecordingReader(Reader):
    contents = "a recording"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._geometry: Geometry | None = None
        self._hit_tokens = 0

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        is_row = all(fields.get(key) is not None for key in (*_TIME_KEYS, "hit_length"))
        return is_row or fields.get(HEADER_KEY) is not None

    def accepts(self, fields: Fields) -> bool:
        return first_key(fields, HEADER_KEY, "hit_length") is not None

    def read(self, fields: Fields, place: Place) -> None:
        if fields.get(HEADER_KEY) is not None:
            geometry = _parse_header(fields)
            first = self._geometry = self._geometry or geometry
            if (geometry.groups, geometry.hash_size) != (first.groups, first.hash_size):
                raise ValueError("this recording is of another cache layout than the first")
        elif self._geometry is None:
            raise ValueError("this row is from a recording, and its first line is missing")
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
        self._hit_tokens += whole_number("hit_length", fields.get("hit_length"), 0, length)
        self.add(Row(Request(length, num_output, self.prefixes.of(ids)), len(ids) * unit, span))

    def finish(self) -> Trace:
        assert self._geometry is not None, "a first row that is no header is refused"
        if self.settings.concurrency is not None:
            raise ValueError("a recording says which requests ran at once. Drop --concurrency")
        rows = sorted(self.rows, key=lambda row: row.span.start)
        recorded = Recorded(self._geometry, self._hit_tokens)
        assumptions = ["Requests start and end when they did, or as soon after as there is room."]
        if self._geometry.block_bytes is not None:
            assumptions.append("Memory is that of one device.")
        return Trace(rows, self._geometry.hash_size, assumptions, recorded)


def _parse_header(fields: Fields) -> Geometry:
    if (version := whole_number(HEADER_KEY, fields[HEADER_KEY], 1, 2**32)) != VERSION:
        raise ValueError(
            f"this recording has version {version}, and this kvtide reads version {VERSION}. "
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
