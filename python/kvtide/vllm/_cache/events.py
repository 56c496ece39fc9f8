"""The core's events as vLLM's KV events. Only an engine that publishes them runs this code."""

from collections import Counter
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakSet

from vllm.config import VllmConfig
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_GPU, AllBlocksCleared, KVCacheEvent
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvtide._core.messages import Cleared, DiskJob, OnHost, Published, Removed
from kvtide._native import DeferredFree
from kvtide.vllm._cache.announcer import Announcer
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._cache.views import Blocks
from kvtide.vllm._disk.events import DiskEvents


class _Change(NamedTuple):
    event: type
    medium: str
    is_stored: bool


def _change_of(event: object) -> _Change:
    if isinstance(event, OnHost):
        return _Change(OnHost, MEDIUM_CPU, event.is_stored)
    return _Change(type(event), MEDIUM_GPU, not isinstance(event, Removed))


class EventManager(CacheManager):
    """A manager that reports KV events.

    An event carries its request's tokens, so the core's are collected after each publish.
    """

    def __init__(self, config: VllmConfig, kv_cache_config: KVCacheConfig, **others: Any) -> None:
        super().__init__(config, kv_cache_config, **others)
        self.core.record_events()
        self._events: list[KVCacheEvent] = []
        self.announcers = [
            Announcer(self.layout, index, group, self._events.append)
            for index, group in enumerate(kv_cache_config.kv_cache_groups)
        ]
        digest_size = self.block_pool.digest_size
        self._disk_events = DiskEvents(self.announcers, digest_size, self.num_disk_blocks)
        self._num_on_host = Counter[tuple[int, bytes]]()
        self._reported = WeakSet[Request]()

    def get_computed_blocks(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        # A waiting request can be looked up at every step. One report is enough, since whatever
        # changes after it has events of its own.
        wants_report = getattr(request, "kv_cache_report_mode", None) == "full"
        if wants_report and request not in self._reported:
            self._reported.add(request)
            self.collect_events()
            for announcer in self.announcers:
                announcer.report(request)
        return super().get_computed_blocks(request, max_cache_hit_length)

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> Blocks | None:
        new_blocks = super().allocate_slots(request, *args, **kwargs)
        self.collect_events(request)
        return new_blocks

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        super().cache_blocks(request, num_computed_tokens)
        self.collect_events(request)

    def pop_blocks_for_free(self, request: Request) -> list[DeferredFree]:
        deferred = super().pop_blocks_for_free(request)
        self.collect_events(request)
        return deferred

    def on_disk_job(self, job: DiskJob, presences: bytes, request: Request | None) -> None:
        self.collect_events(request)
        self._disk_events.on_answer(job.keys, presences, request)

    def take_events(self) -> list[KVCacheEvent]:
        self.collect_events()
        events = self._events.copy()
        self._events.clear()
        return events

    def collect_events(self, request: Request | None = None) -> None:
        """Converts the core's new events, in order. Those of one kind in a row go together."""
        for change, run in groupby(self.core.take_events(), _change_of):
            by_group: dict[int, list[Any]] = {}
            for event in run:
                if isinstance(event, Cleared):
                    self._clear()
                elif not isinstance(event, OnHost) or self._is_first_or_last(event):
                    by_group.setdefault(event.group, []).append(event)
            for group, events in by_group.items():
                self._announce(self.announcers[group], change, events, request)

    def _is_first_or_last(self, event: OnHost) -> bool:
        """Counts the host's copies of a prefix. Two device blocks can each have one."""
        key = event.group, event.hash
        self._num_on_host[key] += 1 if event.is_stored else -1
        if not self._num_on_host[key]:
            del self._num_on_host[key]
        return self._num_on_host[key] == int(event.is_stored)

    def _clear(self) -> None:
        self._num_on_host.clear()
        self._events.append(AllBlocksCleared())
        self._disk_events.clear()
        for announcer in self.announcers:
            announcer.clear()

    def _announce(
        self, announcer: Announcer, change: _Change, events: list[Any], request: Request | None
    ) -> None:
        if change.event is Published:
            assert request is not None
            announcer.publish(request, sorted(event.position for event in events))
            return
        digests = [BlockHash(event.hash[: self.block_pool.digest_size]) for event in events]
        if change.is_stored:
            announcer.store(digests, change.medium, request)
        else:
            announcer.remove(digests, change.medium)
