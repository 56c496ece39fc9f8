"""A trace: requests in the order of their starts, with digests that name their prefixes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from kvtide.replay._fields import name_of
from kvtide.replay._geometry import Geometry

TOKENS_PER_ID = 512
TOKEN_BLOCK_SIZE = 16
MAX_REQUESTS = 1_000_000
MAX_BLOCKS = 20_000_000
MAX_PROMPT_TOKENS = 1 << 24
MAX_RANKS = 1024

ROOT = bytes(16)

_STEP_SECONDS = 0.025


class Request(NamedTuple):
    num_tokens: int
    num_output_tokens: int
    prefixes: list[bytes]
    """A digest for each id, of that id and all before it. The last may cover fewer tokens."""


class Span(NamedTuple):
    """When a request joins the queue, starts to run, and ends. Only the order of times matters."""

    arrival: float = 0
    start: float = 0
    end: float = 0


class Row(NamedTuple):
    request: Request
    num_known_tokens: int
    """The tokens that the request's prefixes name: its prompt, and what is known of its answer."""
    span: Span = Span()
    rank: int = 0
    """In a recording, which of its ranks served the request."""


class Step(NamedTuple):
    """A step that an engine has timed."""

    seconds: float
    num_requests: int
    num_tokens: int
    num_pairs: int
    """The pairs of a query and a key in full attention."""
    num_context_tokens: int
    """The tokens of its requests, up to the last that it computes."""


class Recorded(NamedTuple):
    """What a recording says of the engines that made it. Version 1 has only the first two."""

    geometry: Geometry
    hit_tokens: int
    num_ranks: int = 1
    """The ranks whose files were read."""
    steps: Sequence[Step] = ()
    max_num_seqs: int | None = None
    num_draft_tokens: int = 0


@dataclass(frozen=True)
class Trace:
    rows: list[Row]
    tokens_per_id: int
    assumptions: Sequence[str] = ()
    """What the file left open and replay had to settle, as sentences for the report."""
    recorded: Recorded | None = None
    arrivals: Sequence[float] | None = None
    """When each row really arrived, in seconds after the first, if the trace says."""
    span_seconds: float = _STEP_SECONDS
    """The unit of the spans, where there are no arrivals. Most formats count in steps."""
    warnings: Sequence[str] = ()
    """What may make the result wrong, as sentences that go before it."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """The numbers of rows that are not replayed, by cause."""

    @property
    def requests(self) -> list[Request]:
        return [row.request for row in self.rows]

    @property
    def num_tokens(self) -> int:
        return sum(row.request.num_tokens for row in self.rows)


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def root_of(fields: Mapping[str, object]) -> bytes:
    """The digest before a request's first id. Requests share nothing across models or salts."""
    names = {
        key: name_of(fields[key])
        for key in ("model", "cache_salt")
        if fields.get(key) not in (None, "")
    }
    return digest(ascii(names).encode()) if names else ROOT


class Prefixes:
    """Chains ids into digests, and keeps one object for all the requests that share a prefix."""

    def __init__(self) -> None:
        self._known: dict[bytes, bytes] = {}

    def of(self, ids: Iterable[bytes], parent: bytes = ROOT) -> list[bytes]:
        chain = []
        for part in ids:
            parent = digest(parent + part)
            chain.append(self._known.setdefault(parent, parent))
        return chain
