"""The core's events as vLLM's KV events. Only an engine that publishes them runs this code."""

from collections.abc import Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import (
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

from kvtide._core.messages import Cleared, Removed, Stored
from kvtide._native import DeferredFree
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._cache.views import Blocks
from kvtide.vllm._compat import releases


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
            self._collect_events()
            for group, row in enumerate(blocks.get_block_ids() or ()):
                size = self.layout.groups[group].block_size
                ends = zip(range(size, num_hit + 1, size), row, strict=False)
                self._add_stored(request, group, (end for end, block in ends if block))
        return blocks, num_hit, junction

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> Blocks | None:
        new_blocks = super().allocate_slots(request, *args, **kwargs)
        self._collect_events(request)
        return new_blocks

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        super().cache_blocks(request, num_computed_tokens)
        self._collect_events(request)

    def pop_blocks_for_free(self, request: Request) -> list[DeferredFree]:
        deferred = super().pop_blocks_for_free(request)
        self._collect_events(request)
        return deferred

    def take_events(self) -> list[KVCacheEvent]:
        self._collect_events()
        events, self._events = self._events, []
        return events

    def _collect_events(self, publisher: Request | None = None) -> None:
        """Converts the core's new events. `publisher` is the request of any that store a block.

        One call to the core evicts before it publishes, so all removals can come first.
        """
        removed: dict[int, list[Any]] = {}
        stored: dict[int, list[int]] = {}
        for event in self.core.take_events():
            match event:
                case Stored(group, position):
                    stored.setdefault(group, []).append(position)
                case Removed(group, padded):
                    digest = BlockHash(padded[: self.block_pool.digest_size])
                    removed.setdefault(group, []).append(maybe_convert_block_hash(digest))
                case Cleared():
                    self._events.append(AllBlocksCleared())
        for group, hashes in removed.items():
            self._events.append(BlockRemoved(hashes, MEDIUM_GPU, group))
        for group, ends in stored.items():
            assert publisher is not None
            self._add_stored(publisher, group, ends)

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
