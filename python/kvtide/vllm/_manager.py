"""vLLM's `KVCacheManager` interface, answered by the Rust core. The cache's state is all there."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import Request, RequestStatus

from kvtide._errors import BlocksInUseError
from kvtide._native import Bookmark, DetachedBlocks, Manager
from kvtide.vllm._support import require_supported_layers
from kvtide.vllm._views import Blocks, CoordinatorView, NoBlocks, PoolView

logger = init_logger("vllm.kvtide")

_AWAITING_ADMISSION = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class CacheManager:
    def __init__(
        self,
        kv_cache_config: KVCacheConfig,
        max_model_len: int,
        hash_block_size: int,
        enable_caching: bool = True,
        collect_stats: bool = False,
        dcp_world_size: int = 1,
        watermark: float = 0.0,
        **_for_other_layer_kinds_and_refused_features: object,
    ) -> None:
        require_supported_layers(kv_cache_config)
        # Under context parallelism, one block id stands for a block on each rank.
        block_sizes = [
            group.block_size * (dcp_world_size if group.dcp_sharded else 1)
            for group in kv_cache_config.kv_cache_groups
        ]
        self.kv_cache_config = kv_cache_config
        self.max_model_len = max_model_len
        self.enable_caching = enable_caching and bool(block_sizes)
        self._core = Manager(
            kv_cache_config.num_blocks, block_sizes, hash_block_size if self.enable_caching else 1
        )
        self._watermark_blocks = int(watermark * kv_cache_config.num_blocks)
        self._needs_zeroing = kv_cache_config.needs_kv_cache_zeroing
        self._blocks_to_zero: list[int] = []
        self._bookmarks = WeakKeyDictionary[Request, Bookmark]()
        self.prefix_cache_stats = PrefixCacheStats() if collect_stats else None
        self.empty_kv_cache_blocks = NoBlocks(tuple([] for _ in block_sizes))
        self.block_pool = PoolView(self._core)
        self.coordinator = CoordinatorView(self._core, block_sizes)

    # Lookups

    def prefix_cache_lookup_enabled(self, request: Request) -> bool:
        return self.enable_caching and request.prefix_cache_hit_limit != 0

    def get_computed_blocks(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        """The hit's blocks, its length, and a checkpoint position that full attention lacks."""
        if not self.prefix_cache_lookup_enabled(request):
            return self.empty_kv_cache_blocks, 0, 0
        limit = request.get_max_cache_hit_length(max_cache_hit_length)
        block_ids, num_tokens = self._core.lookup(request.block_hashes, limit)
        return Blocks(block_ids), num_tokens, 0

    def get_num_cached_tokens(self, request: Request) -> int:
        if not self.prefix_cache_lookup_enabled(request):
            return 0
        return self._core.lookup(request.block_hashes, request.num_tokens - 1)[1]

    def extend_cached_prefix(self, request: Request, num_tokens: int) -> int:
        """Under pipeline parallelism, this is asked of waiting requests at every step."""
        if not self.prefix_cache_lookup_enabled(request):
            return num_tokens
        if (last := self._bookmarks.get(request)) is None:
            last = self._bookmarks[request] = Bookmark()
        hit = self._core.estimate_hit(request.block_hashes, request.num_tokens - 1, last)
        return max(num_tokens, hit)

    def estimate_cached_tokens(self, request: Request) -> int:
        known = request.request_id in self._core
        return self._core.num_published(request.request_id) if known else 0

    def get_blocks(self, request_id: str) -> Blocks:
        known = request_id in self._core
        return Blocks(self._core.blocks(request_id)) if known else self.empty_kv_cache_blocks

    def get_block_ids(self, request_id: str) -> tuple[list[int], ...] | None:
        return self.get_blocks(request_id).get_block_ids()

    # A request's life

    def allocate_slots(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Blocks | None = None,
        num_lookahead_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
        num_encoder_tokens: int = 0,
        full_sequence_must_fit: bool = False,
        reserved_blocks: int = 0,
        has_scheduled_reqs: bool = True,
        skip_zeroing_group_ids: tuple[int, ...] = (),
    ) -> Blocks | None:
        """Called for every running request at every step, so it makes one call and few objects.

        The core finds the hit again from its length, so `new_computed_blocks` goes unread.
        """
        if num_external_computed_tokens or delay_cache_blocks or reserved_blocks:
            raise NotImplementedError("kvtide does not support KV connectors yet")
        end = request.num_computed_tokens + num_new_computed_tokens + num_new_tokens
        num_slots, longest = end + num_lookahead_tokens, self.max_model_len
        keeps_watermark = (
            self._watermark_blocks and has_scheduled_reqs and request.status in _AWAITING_ADMISSION
        )
        new_blocks = self._core.allocate(
            request.request_id,
            request.block_hashes,
            # Drafts may be rejected, but they have no hashes, so they are never published.
            end if self.enable_caching else 0,
            num_slots if num_slots < longest else longest,
            num_new_computed_tokens,
            min(request.num_tokens, longest) if full_sequence_must_fit else 0,
            self._watermark_blocks if keeps_watermark else 0,
        )
        if not new_blocks:
            return None if new_blocks is None else self.empty_kv_cache_blocks
        if self._needs_zeroing:
            for block_ids in new_blocks:
                self._blocks_to_zero += block_ids
        return Blocks(new_blocks)

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        if self.enable_caching:
            self._core.publish(request.request_id, request.block_hashes, num_computed_tokens)

    def withdraw_undispatched(self, request: Request) -> None:
        """Unpublish the chunk that the step being built has given to `request`, if any."""
        # The scheduler counts a chunk as computed only once its step is complete.
        if request.request_id in self._core:
            self._core.withdraw(request.request_id, request.num_computed_tokens)

    def free(self, request: Request) -> None:
        # vLLM also frees requests that it aborts while they wait.
        if request.request_id in self._core:
            self._core.free(request.request_id)

    def pop_blocks_for_free(self, request: Request) -> list[DetachedBlocks]:
        """Begin a deferred free, which `block_pool.free_blocks` ends."""
        return [self._core.detach(request.request_id)] if request.request_id in self._core else []

    # The whole cache

    @property
    def usage(self) -> float:
        return self._core.num_held / max(self.kv_cache_config.num_blocks - 1, 1)

    def evict_blocks(self, block_ids: Iterable[int]) -> None:
        self._core.evict(block_ids)

    def reset_prefix_cache(self) -> bool:
        try:
            self._core.reset()
        except BlocksInUseError as error:
            logger.warning("kvtide %s", error)
            return False
        if self.prefix_cache_stats is not None:
            self.prefix_cache_stats.reset = True
        logger.info("kvtide reset the prefix cache")
        return True

    def check_integrity(self) -> None:
        self._core.check_integrity()

    def record_prefix_cache_stats(self, request: Request, num_hits: int) -> None:
        if self.prefix_cache_stats is not None and self.prefix_cache_lookup_enabled(request):
            resumed = request.num_preemptions > 0
            self.prefix_cache_stats.record(request.num_tokens, num_hits, preempted=resumed)

    def make_prefix_cache_stats(self) -> PrefixCacheStats | None:
        stats = self.prefix_cache_stats
        if stats is not None:
            self.prefix_cache_stats = PrefixCacheStats()
        return stats

    def take_new_block_ids(self) -> list[int]:
        block_ids, self._blocks_to_zero = self._blocks_to_zero, []
        return block_ids

    # The scheduler asks at every step. Only other layer kinds and KV events have an answer.

    def new_step_starts(self) -> None:
        pass

    def take_events(self) -> list[object]:
        return []

    def take_kv_cache_block_copies(self) -> tuple[list[object], list[object]]:
        return [], []

    def take_boundary_state_offloads(self) -> dict[str, object]:
        return {}
