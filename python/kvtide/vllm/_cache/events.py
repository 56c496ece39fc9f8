"""The core's events as vLLM's KV events. Only an engine that publishes them runs this code."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_utils import (
    BlockHash,
    generate_block_hash_extra_keys,
    generate_lookahead_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvtide._core.messages import Cleared, Loaded, OnHost, Published, Removed
from kvtide._native import DeferredFree
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._cache.views import Blocks
from kvtide.vllm._compat import releases


class _Kind(NamedTuple):
    event: type
    is_stored: bool


def _kind_of(event: object) -> _Kind:
    is_stored = event.is_stored if isinstance(event, OnHost) else not isinstance(event, Removed)
    return _Kind(type(event), is_stored)


class EventManager(CacheManager):
    """A manager that reports KV events.

    An event carries its request's tokens, so the core's are collected after each publish.
    """

    def __init__(self, config: VllmConfig, kv_cache_config: KVCacheConfig, **others: Any) -> None:
        super().__init__(config, kv_cache_config, **others)
        self.core.record_events()
        self._events: list[KVCacheEvent] = []
        self._kinds = [
            (
                get_kv_cache_kind(group.manager_config, releases.specs_of(group)).value,
                getattr(group.manager_config.params, "sliding_window", None),
            )
            for group in kv_cache_config.kv_cache_groups
        ]

    def get_computed_blocks(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        blocks, num_hit, junction = super().get_computed_blocks(request, max_cache_hit_length)
        if num_hit and getattr(request, "kv_cache_report_mode", None) == "full":
            self.collect_events()
            for group, row in enumerate(blocks.get_block_ids() or ()):
                size = self.layout.groups[group].block_size
                ends = zip(range(size, num_hit + 1, size), row, strict=False)
                self._add_stored(request, group, (end for end, block in ends if block))
        return blocks, num_hit, junction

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

    def take_events(self) -> list[KVCacheEvent]:
        self.collect_events()
        events, self._events = self._events, []
        return events

    def collect_events(self, request: Request | None = None) -> None:
        """Converts the core's new events, in order. Those of one kind in a row go together."""
        for kind, run in groupby(self.core.take_events(), _kind_of):
            by_group: dict[int, list[Any]] = {}
            for event in run:
                if isinstance(event, Cleared):
                    self._events.append(AllBlocksCleared())
                else:
                    by_group.setdefault(event.group, []).append(event)
            for group, events in by_group.items():
                self._add(kind, group, events, request)

    def _add(self, kind: _Kind, group: int, events: list[Any], request: Request | None) -> None:
        if kind.event is Published:
            assert request is not None
            self._add_stored(request, group, (it.position for it in events))
            return
        digests = [BlockHash(it.hash[: self.block_pool.digest_size]) for it in events]
        if kind.event is Loaded:
            assert request is not None
            unit = self.layout.hash_block_size
            ends = {digest: unit * depth for depth, digest in enumerate(request.block_hashes, 1)}
            self._add_stored(request, group, (ends[it] for it in digests if it in ends))
            # The last block of a hit can go on with tokens that this request does not have.
            digests = [it for it in digests if it not in ends]
        hashes = [maybe_convert_block_hash(it) for it in digests]
        medium = MEDIUM_CPU if kind.event is OnHost else MEDIUM_GPU
        if not kind.is_stored:
            self._events.append(BlockRemoved(hashes, medium, group))
        elif hashes:
            self._events.append(self._stored_by_hash(hashes, medium, group))

    def _stored_by_hash(self, hashes: list[Any], medium: str, group: int) -> BlockStored:
        """An event with no tokens. Subscribers have had those with the block's first event."""
        kind, window = self._kinds[group]
        return BlockStored(
            block_hashes=hashes,
            parent_block_hash=None,
            token_ids=[],
            block_size=self.layout.groups[group].block_size,
            lora_id=None,
            medium=medium,
            lora_name=None,
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
        )

    def _add_stored(self, request: Request, group: int, ends: Iterable[int]) -> None:
        """Adds an event for each unbroken range of blocks, so each hash has only its own tokens."""
        block_size = self.layout.groups[group].block_size
        ranges: list[range] = []
        for end in ends:
            # As in vLLM, a prefix that ends inside a block is reported as one hash's tokens.
            size = self.layout.hash_block_size if end % block_size else block_size
            if ranges and (ranges[-1].stop, ranges[-1].step) == (end - size, size):
                ranges[-1] = range(ranges[-1].start, end, size)
            else:
                ranges.append(range(end - size, end, size))
        self._events += (self._stored(request, group, starts) for starts in ranges)

    def _stored(self, request: Request, group: int, starts: range) -> BlockStored:
        size, lookahead = starts.step, self.layout.hash_lookahead
        tokens, lora = request.all_token_ids, request.lora_request
        ends = [start + size for start in starts]

        def hash_at(end: int) -> Any:
            return maybe_convert_block_hash(
                request.block_hashes[end // self.layout.hash_block_size - 1]
            )

        kind, window = self._kinds[group]
        return BlockStored(
            block_hashes=[hash_at(end) for end in ends],
            parent_block_hash=hash_at(starts.start) if starts.start else None,
            token_ids=tokens[starts.start : starts.stop],
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            medium=MEDIUM_GPU,
            lora_name=lora.name if lora else None,
            extra_keys=to_event_extra_keys(_extra_keys(request, starts, lookahead)),
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            session_id=request.session_id,
            lookahead_token_ids=[tokens[it : it + lookahead] for it in ends] if lookahead else None,
        )


def _extra_keys(request: Request, starts: range, lookahead: int) -> list[tuple[Any, ...] | None]:
    all_keys, next_media = [], 0
    for start in starts:
        end = start + starts.step
        if lookahead:
            keys, next_media = generate_lookahead_block_hash_extra_keys(
                request, start, end, end + lookahead, next_media
            )
        else:
            keys, next_media = generate_block_hash_extra_keys(request, start, end, next_media)
        all_keys.append(keys)
    return all_keys
