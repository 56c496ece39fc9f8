"""The shapes in which vLLM reads the manager. They are views: the state stays in the core."""

from collections.abc import Iterable, Sequence

from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kvtide._native import DetachedBlocks, Manager


class Blocks:
    """Stands for `KVCacheBlocks`, with plain ids for each group."""

    __slots__ = ("_ids",)

    def __init__(self, ids: tuple[list[int], ...]) -> None:
        self._ids = ids

    def get_block_ids(self, allow_none: bool = False) -> tuple[list[int], ...] | None:
        return None if allow_none and not any(self._ids) else self._ids


class NoBlocks(Blocks):
    """The answer to most steps. It is shared, so it never gives out its own lists."""

    __slots__ = ()

    def get_block_ids(self, allow_none: bool = False) -> tuple[list[int], ...] | None:
        return None if allow_none else tuple([] for _ in self._ids)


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

    def __init__(self, core: Manager, block_sizes: Sequence[int]) -> None:
        self.single_type_managers = tuple(
            _GroupView(size, _GroupTables(core, group)) for group, size in enumerate(block_sizes)
        )


class _GroupTables:
    """Read when the engine recovers from a failed step, to evict what that step touched."""

    def __init__(self, core: Manager, group: int) -> None:
        self._core = core
        self._group = group

    def get(self, request_id: str) -> list[KVCacheBlock] | None:
        if request_id not in self._core:
            return None
        return [KVCacheBlock(block) for block in self._core.blocks(request_id)[self._group]]


# The engine tells a group's kind by isinstance.
@FullAttentionManager.register
class _GroupView:
    def __init__(self, block_size: int, req_to_blocks: _GroupTables) -> None:
        self.block_size = block_size
        self.req_to_blocks = req_to_blocks
