"""The shapes in which vLLM reads the manager. They are views: the state stays in the core."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide._core.layout import Layout
from kvtide._core.messages import BlockIds
from kvtide.vllm._cache.pool import BlockRow, PoolView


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
        """The blocks that a connector loads into."""
        is_published = self._pool.core.is_published
        return [[block for block in row if block and not is_published(block)] for row in self._ids]

    def get_unhashed_block_ids(self) -> list[int]:
        """The same for one group. Like vLLM's, it keeps the null blocks."""
        (row,) = self._ids
        return [block for block in row if not self._pool.core.is_published(block)]


class NoBlocks(Blocks):
    """No new blocks, as in most steps. One object serves all, so it gives out only fresh lists."""

    __slots__ = ()

    blocks = ()
    """The rows, which the scheduler only hands back to say that there is no hit."""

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
        self.enable_partial_hash_hits = layout.partial_hash_hits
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
        """The blocks that a prefill under way still needs. An asynchronous load must leave them."""
        start, end = total_computed_tokens, num_tokens_main_model
        return self._core.blocks_to_finish(request_id, (start, end, num_tokens, start, end))


class _GroupTables:
    """One group's rows by request. An engine reads them to evict what a failed step touched."""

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
    """A view's class that passes for vLLM's, since the engine tells kinds by `isinstance`."""
    return manager.register(type(f"{manager.__name__}View", (_GroupView,), {}))
