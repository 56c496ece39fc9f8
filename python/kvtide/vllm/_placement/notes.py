"""The note that placement sends with each request, so that its rank can count what was decided.

It travels among the trace headers, the one open map of a request that no HTTP client can add to.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from vllm.v1.request import Request

from kvtide.vllm._cache.manager import CacheManager

OUTCOMES = ("new", "stayed", "moved", "pinned", "failed")

_HEADER = "kvtide-placement"


def with_note(
    headers: Mapping[str, str] | None, outcome: str, num_tokens_elsewhere: int
) -> dict[str, str]:
    return {**(headers or {}), _HEADER: f"{outcome} {num_tokens_elsewhere}"}


class Notes:
    """Hooks on a rank's scheduler and its cache manager."""

    def __init__(self, manager: CacheManager) -> None:
        self.num_requests = Counter[str]()
        self.num_tokens_elsewhere = 0
        """The part of the misses `never_seen` that another rank had."""
        self._manager, self._missed = manager, manager.missed_tokens
        self._elsewhere = WeakKeyDictionary[Request, int]()

    def add_request(self, stock: Callable[[Request], None], request: Request) -> None:
        headers = dict(request.trace_headers or {})
        outcome, _, num_tokens = headers.pop(_HEADER, "").partition(" ")
        if outcome in OUTCOMES and num_tokens.isdecimal():
            request.trace_headers = headers or None
            self.num_requests[outcome] += 1
            self._elsewhere[request] = int(num_tokens)
        stock(request)

    def record_prefix_cache_stats(
        self, stock: Callable[[Request, int], None], request: Request, num_hits: int
    ) -> None:
        """vLLM calls this as a request starts, so the misses since the last call are its own."""
        stock(request, num_hits)
        before, self._missed = self._missed, self._manager.missed_tokens
        unseen = self._missed["never_seen"] - before["never_seen"]
        tail = self._missed["unaligned_tail"] - before["unaligned_tail"]
        first_unseen = request.num_tokens - tail - unseen
        elsewhere = self._elsewhere.pop(request, 0) - first_unseen
        self.num_tokens_elsewhere += min(max(elsewhere, 0), unseen)
