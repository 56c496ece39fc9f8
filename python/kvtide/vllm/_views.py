"""The shapes in which vLLM reads the manager. They are views: the state stays in the core."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide._layout import Layout
from kvtide._native import DetachedBlocks, Manager

BlockIds = tuple[list[int], ...]


class Blocks:
    """Stands for `KVCacheBlocks`, with plain ids for each group."""

    __slots__ = ("_core", "_ids")

    def __init__(self, core: Manager, ids: BlockIds) -> None:
        self._core = core
        self._ids = ids

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Sequence[int] | None = None
    ) -> BlockIds | None:
        ids = self._ids if group_ids is None else tuple(self._ids[group] for group in group_ids)
        return None if allow_none and not any(ids) else ids

    def get_unhashed_block_ids_all_groups(self) -> list[list[int]]:
        """Where a connector loads to."""
        is_published = self._core.is_published
        return [[block for block in row if block and not is_published(block)] for row in self._ids]

    def get_unhashed_block_ids(self) -> list[int]:
        """Unlike the above, vLLM's keeps the null blocks."""
        (row,) = self._ids
        return [block for block in row if not self._core.is_published(block)]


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


class PoolView:
    """Stands for `BlockPool`."""

    def __init__(self, core: Manager) -> None:
        self._core = core

    def get_num_free_blocks(self) -> int:
        return self._core.num_available

    def free_blocks(self, deferred: Iterable[DetachedBlocks]) -> None:
        for blocks in deferred:
            self._core.release(blocks)


class CoordinatorView:
    """Stands for `KVCacheCoordinator`."""

    def __init__(self, core: Manager, config: KVCacheConfig, layout: Layout) -> None:
        self._core = core
        self.enable_partial_hash_hits = layout.hits_inside_blocks
        groups = enumerate(zip(config.kv_cache_groups, layout.groups, strict=True))
        self.single_type_managers = tuple(
            _view_of(stock.manager_cls)(group.block_size, _GroupTables(core, index))
            for index, (stock, group) in groups
        )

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

    def __init__(self, core: Manager, group: int) -> None:
        self._core = core
        self._group = group

    def get(
        self, request_id: str, default: Sequence[KVCacheBlock] | None = None
    ) -> Sequence[KVCacheBlock] | None:
        if request_id not in self._core:
            return default
        row = self._core.blocks(request_id)[self._group]
        return [KVCacheBlock(block, is_null=not block) for block in row]


@dataclass
class _GroupView:
    block_size: int
    req_to_blocks: _GroupTables


@cache
def _view_of(manager: type[SingleTypeKVCacheManager]) -> type[_GroupView]:
    """The engine tells a group's kind by isinstance."""
    return manager.register(type(f"{manager.__name__}View", (_GroupView,), {}))
