"""What vLLM's scheduler and connectors use of its block pool, as views on the core."""

from collections.abc import Iterable, Sequence
from typing import overload

from vllm.v1.core.kv_cache_utils import BlockHash, make_block_hash_with_group_id

from kvtide._core.layout import Layout
from kvtide._native import DeferredFree, Manager


class PoolView:
    """Stands for `BlockPool`."""

    def __init__(
        self, core: Manager, layout: Layout, hash_block_size: int, digest_size: int
    ) -> None:
        self.core = core
        self.digest_size = digest_size
        self.hash_block_size = hash_block_size
        self.blocks = BlockRow(self, range(layout.num_blocks))
        self.cached_block_hashes_by_block = _PartialHashes(self)

    def get_num_free_blocks(self) -> int:
        return self.core.num_free

    def get_cached_block(
        self, block_hash: bytes, kv_cache_group_ids: Iterable[int]
    ) -> list["BlockView"] | None:
        found = [self.core.find(block_hash, group) for group in kv_cache_group_ids]
        return None if None in found else [BlockView(self, block) for block in filter(None, found)]

    def touch(self, blocks: Iterable["BlockView"]) -> None:
        # The core is busy while it reads its argument, and a generator could call it.
        self.core.pin([block.block_id for block in blocks])

    def free_blocks(
        self, ordered_blocks: Iterable["BlockView | DeferredFree"], evict_first: bool = False
    ) -> None:
        """Finishes the scheduler's deferred frees, and ends a connector's pins.

        Only lazy offloading, which is refused, sets `evict_first`.
        """
        pinned = []
        for it in ordered_blocks:
            if isinstance(it, DeferredFree):
                self.core.finish_free(it)
            else:
                pinned.append(it.block_id)
        if pinned:
            self.core.unpin(pinned)

    def key_of(self, padded_hash: bytes, group: int) -> bytes:
        return make_block_hash_with_group_id(BlockHash(padded_hash[: self.digest_size]), group)


class BlockView:
    """Stands for `KVCacheBlock`. It is made when asked for, and reads the core each time."""

    __slots__ = ("_pool", "block_id")

    def __init__(self, pool: PoolView, block_id: int) -> None:
        self._pool = pool
        self.block_id = block_id

    @property
    def is_null(self) -> bool:
        return not self.block_id

    @property
    def block_hash(self) -> bytes | None:
        hashes = self._pool.core.block_hashes(self.block_id)
        return hashes and self._pool.key_of(hashes.hash, hashes.group)

    @property
    def block_hash_num_tokens(self) -> int | None:
        hashes = self._pool.core.block_hashes(self.block_id)
        return hashes and hashes.num_tokens


class BlockRow(Sequence[BlockView]):
    def __init__(self, pool: PoolView, ids: Sequence[int]) -> None:
        self._pool = pool
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> BlockView: ...
    @overload
    def __getitem__(self, index: slice) -> "BlockRow": ...
    def __getitem__(self, index: int | slice) -> "BlockView | BlockRow":
        if isinstance(index, slice):
            return BlockRow(self._pool, self._ids[index])
        return BlockView(self._pool, self._ids[index])


class _PartialHashes:
    """The second hash of each block that has two: that of a prefix which ends inside it."""

    def __init__(self, pool: PoolView) -> None:
        self._pool = pool

    def get(self, block_id: int, default: Iterable[bytes] | None = None) -> Iterable[bytes] | None:
        hashes = self._pool.core.block_hashes(block_id)
        if hashes is None or hashes.partial_hash is None:
            return default
        return {self._pool.key_of(hashes.partial_hash, hashes.group)}
