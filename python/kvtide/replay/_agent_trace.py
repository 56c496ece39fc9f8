"""kv-cache-tester's trace format: a JSON object for each conversation and its subagents.

Times are seconds from the conversation's start, and ids mean nothing outside the conversation
unless its `hash_id_scope` is `global`.
"""

from itertools import pairwise

from kvtide.replay._fields import duration, objects, one_of, spellings, whole_number
from kvtide.replay._left_out import LeftOut, Place
from kvtide.replay._mooncake import fit_ids
from kvtide.replay._reader import Fields, Reader, Settings, output_length
from kvtide.replay._requests import MAX_PROMPT_TOKENS, Request, Row, Span, Trace, digest, root_of
from kvtide.replay._timing import by_clients

_MAX_NESTING = 16


class AgentTraceReader(Reader):
    contents = "a conversation of kv-cache-tester"

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self._places: list[Place] = []
        self._ends: list[int] = []
        self._block_size = 0
        self._has_local_ids = False

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        return fields.get("requests") is not None

    def read(self, fields: Fields, place: Place) -> None:
        size = whole_number("block_size", fields.get("block_size"), 1, MAX_PROMPT_TOKENS)
        if self._block_size not in (0, size):
            raise ValueError(f"its block_size is {size}, and earlier ones are {self._block_size}")
        self._block_size = size
        scope = one_of("hash_id_scope", fields.get("hash_id_scope") or "local", ("local", "global"))
        self._has_local_ids |= scope == "local"
        self._read_agent(fields, 0, b"%d" % len(self._ends) if scope == "local" else b"", 0)
        self._places += [place] * (len(self.rows) - len(self._places))
        self._ends.append(len(self.rows))

    def _read_agent(self, agent: Fields, start: float, scope: bytes, depth: int) -> None:
        if depth > _MAX_NESTING:
            raise ValueError(f"subagents may be nested {_MAX_NESTING} deep at most")
        entries = objects("requests", agent["requests"])
        times = [duration("t", entry.get("t")) for entry in entries]
        # Some builds of the traces count a subagent's times from its own start.
        offset = start if min(times, default=start) < start else 0
        for entry, time in zip(entries, times, strict=True):
            if entry.get("requests") is not None:
                self._read_agent(entry, offset + time, scope, depth + 1)
            else:
                self._read_request(entry, offset + time, scope)

    def _read_request(self, entry: Fields, start: float, scope: bytes) -> None:
        # A call that failed has no tokens, and never reached a cache.
        if not (length := whole_number("in", entry.get("in"), 0, MAX_PROMPT_TOKENS)):
            return
        root = digest(root_of(entry) + scope)
        prefixes = self.prefixes.of(spellings(entry.get("hash_ids")), root)
        span = Span(start, start, start + duration("api_time", entry.get("api_time") or 0))
        self.add(Row(Request(length, output_length(entry, "out"), prefixes), length, span))

    def finish(self) -> Trace:
        fit_ids(self.rows, self._places, self._block_size, "block_size")
        conversations = [self.rows[start:end] for start, end in pairwise([0, *self._ends])]
        rows, timing = by_clients(conversations, self.settings.concurrency)
        assumptions = [timing]
        if self._has_local_ids and len(conversations) > 1:
            assumptions.append("Conversations share no prefix, as each has ids of its own.")
        return Trace(rows, self._block_size, assumptions, span_seconds=1)
