"""A trace: requests in time order, each with digests that name its prompt's prefixes."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from kvtide.replay._fields import first_key, identifier, show, timestamp, whole_number
from kvtide.replay._rows import MAX_CHARACTERS, RowError, read_rows

TOKENS_PER_ID = 512
TOKEN_BLOCK_SIZE = 16
MAX_REQUESTS = 1_000_000
MAX_BLOCKS = 20_000_000
MAX_PROMPT_TOKENS = 1 << 24

_TOKEN_KEYS = ("prompt_token_ids", "token_ids", "input_ids", "tokens", "prompt")
_EXPECTED = "expected an object with input_length and hash_ids, or with prompt_token_ids"


class Request(NamedTuple):
    num_tokens: int
    num_output_tokens: int
    prefixes: list[bytes]
    """A digest for each id, of that id and all before it. The last may cover fewer tokens."""


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    tokens_per_id: int

    @property
    def num_tokens(self) -> int:
        return sum(request.num_tokens for request in self.requests)


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


class Prefixes:
    """Chains ids into digests, and keeps one object for all the requests that share a prefix."""

    def __init__(self) -> None:
        self._known: dict[bytes, bytes] = {}

    def of(self, ids: Iterable[bytes]) -> list[bytes]:
        chain, parent = [], bytes(16)
        for part in ids:
            parent = digest(parent + part)
            chain.append(self._known.setdefault(parent, parent))
        return chain


class _Row(NamedTuple):
    line: int
    time: float | None
    has_tokens: bool
    request: Request


def load_trace(
    path: Path,
    tokens_per_id: int = TOKENS_PER_ID,
    token_block_size: int = TOKEN_BLOCK_SIZE,
    advance: Callable[[int], None] = lambda _: None,
) -> Trace:
    """Reads Mooncake's format, or token ids, which get an id for each `token_block_size`."""
    try:
        if (size := path.stat().st_size) > MAX_CHARACTERS:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_CHARACTERS:,}")
        with path.open("rb") as file:
            return read_trace(file, tokens_per_id, token_block_size, advance)
    except RowError as error:
        raise ValueError(f"{str(path)!r}, {error}") from None
    except (ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {str(path)!r}: {cause}") from None


def read_trace(
    file: BufferedReader, tokens_per_id: int, token_block_size: int, advance: Callable[[int], None]
) -> Trace:
    rows = []
    for row in _parse(file, token_block_size):
        rows.append(row)
        advance(1)
    if not rows:
        raise ValueError("it holds no requests")
    has_tokens = rows[0].has_tokens
    if not has_tokens:
        _fit_ids(rows, tokens_per_id)
    rows.sort(key=lambda row: row.time or 0)
    return Trace([row.request for row in rows], token_block_size if has_tokens else tokens_per_id)


def _parse(file: BufferedReader, block_size: int) -> Iterator[_Row]:
    prefixes, first, num_ids = Prefixes(), None, 0
    for number, (line, value) in enumerate(read_rows(file), 1):
        try:
            row = _parse_row(line, value, block_size, prefixes)
            _require_alike(row, first := first or row)
        except ValueError as error:
            raise RowError(line, error) from None
        num_ids += len(row.request.prefixes)
        if number > MAX_REQUESTS or num_ids > MAX_BLOCKS:
            limits = f"{MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} ids or blocks"
            raise RowError(line, f"the limits are {limits}. Replay the part before this line")
        yield row


def _parse_row(line: int, value: object, block_size: int, prefixes: Prefixes) -> _Row:
    fields = {"prompt_token_ids": value} if isinstance(value, list) else value
    if not isinstance(fields, dict):
        raise ValueError(f"{_EXPECTED}, got {show(value)}")
    key = first_key(fields, "hash_ids", *_TOKEN_KEYS)
    if key is None:
        raise ValueError(f"{_EXPECTED}, got the keys {show(list(fields))}")
    if not isinstance(ids := fields[key], list):
        raise ValueError(f"{key} must be a list of ids, got {show(ids)}")
    if key == "hash_ids":
        length = whole_number("input_length", fields.get("input_length"), 1, MAX_PROMPT_TOKENS)
        parts = _spellings(ids)
    else:
        length = whole_number(f"the length of {key}", len(ids), 1, MAX_PROMPT_TOKENS)
        parts = _blocks(key, ids, block_size)
    output, time = fields.get("output_length"), fields.get("timestamp")
    num_output = whole_number("output_length", output or 0, 0, MAX_PROMPT_TOKENS)
    request = Request(length, num_output, prefixes.of(parts))
    return _Row(line, None if time is None else timestamp(time), key != "hash_ids", request)


def _spellings(ids: list[object]) -> list[bytes]:
    return [
        b"%d" % it if type(it) is int else identifier("hash_ids", it).encode(errors="surrogatepass")
        for it in ids
    ]


def _blocks(key: str, ids: list[Any], block_size: int) -> list[bytes]:
    try:
        tokens = array("I", ids)
    except (TypeError, OverflowError):
        tokens = array("I", [whole_number(f"an id in {key}", it, 0, 2**32 - 1) for it in ids])
    return [tokens[i : i + block_size].tobytes() for i in range(0, len(tokens), block_size)]


def _require_alike(row: _Row, first: _Row) -> None:
    if row.has_tokens != first.has_tokens:
        raise ValueError(f"one of this row and line {first.line} has token ids, and one hash_ids")
    if (row.time is None) != (first.time is None):
        raise ValueError(f"only one of this row and line {first.line} has a timestamp")


def _fit_ids(rows: Sequence[_Row], unit: int) -> None:
    """Checks the ids against the lengths. All partly filled last blocks have an id, or none has."""
    misfits = min(
        [row for row in rows if len(row.request.prefixes) != -(-row.request.num_tokens // unit)],
        [row for row in rows if len(row.request.prefixes) != row.request.num_tokens // unit],
        key=len,
    )
    if misfits:
        length, _, ids = misfits[0].request
        raise RowError(
            misfits[0].line,
            f"input_length {length} does not fit {len(ids)} hash_ids of {unit} tokens each. "
            + _advice([row.request for row in rows], len(misfits)),
        )
    for number, row in enumerate(rows):
        if len(row.request.prefixes) * unit < row.request.num_tokens:
            row.request.prefixes.append(digest(b"the tail of row %d" % number))


def _advice(requests: Sequence[Request], num_misfits: int) -> str:
    counts = [(request.num_tokens, len(request.prefixes)) for request in requests]
    # These are the tokens per id that would fit every row, with lengths rounded up or else down.
    rounded_up = range(
        max(-(-length // n) if n else MAX_PROMPT_TOKENS + 1 for length, n in counts),
        min((length - 1) // (n - 1) if n > 1 else MAX_PROMPT_TOKENS for length, n in counts) + 1,
    )
    rounded_down = range(
        max(length // (n + 1) + 1 for length, n in counts),
        min(length // n if n else MAX_PROMPT_TOKENS for length, n in counts) + 1,
    )
    candidates = [_roundest(units) for units in (rounded_up, rounded_down) if units]
    if candidates:
        return f"Every row fits --tokens-per-id {max(candidates, key=lambda it: it & -it)}."
    fitting = len(counts) - num_misfits
    return f"{fitting:,} of {len(counts):,} rows fit, and no --tokens-per-id fits them all."


def _roundest(units: range) -> int:
    """The least power of two in a range, or else its number with the most factors of two."""
    steps = [1 << bit for bit in range(MAX_PROMPT_TOKENS.bit_length())]
    multiples = [-(-units.start // step) * step for step in reversed(steps)]
    return next(it for it in steps + multiples if it in units)
