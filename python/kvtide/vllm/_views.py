"""The shapes in which vLLM reads the manager. They are views: the state stays in the core."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide._layout import Layout
from kvtide.vllm._pool import BlockRow, PoolView

BlockIds = tuple[list[int], ...]


class Blocks:
    """Stands for `KVCacheBlocks`, with plain ids for each group."""

    __slots__ = ("_ids", "_pool")

    def __init__(self, pool: PoolView, ids: BlockIds) -> None:
        self._pool = pool
        self._ids = ids

    @property
    def blocks(self) -> tuple[BlockRow, ...]:
        return tuple(BlockRow(self._pool, row) for row in self._ids)

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Sequence[int] | None = None
    ) -> BlockIds | None:
        ids = self._ids if group_ids is None else tuple(self._ids[group] for group in group_ids)
        return None if allow_none and not any(ids) else ids

    def get_unhashed_block_ids_all_groups(self) -> list[list[int]]:
        """Where a connector loads to."""
        is_published = self._pool.core.is_published
        return [[block for block in row if block and not is_published(block)] for row in self._ids]

    def get_unhashed_block_ids(self) -> list[int]:
        """Unlike the above, vLLM's keeps the null blocks."""
        (row,) = self._ids
        return [block for block in row if not self._pool.core.is_published(block)]


class NoBlocks(Blocks):
    """The answer to most steps. It is shared, so it never gives out its own lists."""

    __slots__ = ()

    blocks = ()
    """The scheduler only hands this back, to say that there is no hit."""

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Sequence[int] | None = None
    ) -> BlockIds | None:
        if allow_none:
            return None
        return tuple([] for _ in (self._ids if group_ids is None else group_ids))


class CoordinatorView:
    """Stands for `KVCacheCoordinator`."""

    def __init__(self, pool: PoolView, config: KVCacheConfig, layout: Layout) -> None:
        self._core = pool.core
        self.enable_partial_hash_hits = layout.hits_inside_blocks
        groups = enumerate(zip(config.kv_cache_groups, layout.groups, strict=True))
        self.single_type_managers = tuple(
            _view_of(stock.manager_cls)(group.block_size, _GroupTables(pool, index), pool)
            for index, (stock, group) in groups
        )
        managers = enumerate(self.single_type_managers)
        dense = (index for index, it in managers if isinstance(it, FullAttentionManager))
        cached = (index for index in dense if layout.groups[index].is_cached)
        self.full_attention_group_id = next(cached, None)

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        total_computed_tokens: int,
        num_tokens_main_model: int,
        **_fixed_by_the_only_caller: object,
    ) -> int:
        """What a prefill under way still needs, which an asynchronous load must leave it."""
        start, end = total_computed_tokens, num_tokens_main_model
        return self._core.blocks_to_finish(request_id, (start, end, num_tokens, start, end))


class _GroupTables:
    """Read when the engine recovers from a failed step, to evict what that step touched."""

    def __init__(self, pool: PoolView, group: int) -> None:
        self._pool = pool
        self._group = group

    def get(self, request_id: str, default: BlockRow | None = None) -> BlockRow | None:
        if request_id not in self._pool.core:
            return default
        return BlockRow(self._pool, self._pool.core.blocks(request_id)[self._group])


@dataclass
class _GroupView:
    block_size: int
    req_to_blocks: _GroupTables
    block_pool: PoolView


@cache
def _view_of(manager: type[SingleTypeKVCacheManager]) -> type[_GroupView]:
    """The engine tells a group's kind by isinstance."""
    return manager.register(type(f"{manager.__name__}View", (_GroupView,), {}))
