"""One group's KV events, in a form from which a router can build its index.

A router names a block by its parent and its tokens, and ignores one whose parent it does not know.
So every stored event has both, and parents come first. The core knows a block only by its hash, and
moves it between tiers long after its request has gone, so the tokens are kept here until then.

Some routers also forget the descendants of a removed block. When that block comes back, those that
stayed are *announced again*: removed and then stored, since routers count the two. For example,
`abc` is on the device, and `a` leaves for the host. Its load is announced as the removal of `c` and
`b`, and the store of `abc`.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_GPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_utils import (
    BlockHash,
    generate_block_hash_extra_keys,
    generate_lookahead_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.request import Request

from kvtide._core.layout import FullAttention, Layout, Rswa
from kvtide.vllm._compat import releases

# The media that a router may keep in one tree, from the most.
_TREES = (
    frozenset((MEDIUM_GPU, MEDIUM_CPU, MEDIUM_STORAGE)),
    frozenset((MEDIUM_GPU, MEDIUM_CPU)),
    frozenset((MEDIUM_GPU,)),
)


class _Block(msgspec.Struct, gc=False):
    """What a stored event says of a block. One whose tokens are unknown has only its hash."""

    digest: BlockHash
    media: tuple[str, ...] = ()
    parent: BlockHash | None = None
    end: int = 0
    size: int = 0
    token_ids: Sequence[int] = ()
    """The block's tokens, and then those that its hash looks ahead to."""
    extra_keys: tuple[Any, ...] | None = None
    lora: LoRARequest | None = None


_Copy = tuple[_Block, str]
"""A block in one medium."""


class Announcer:
    def __init__(
        self, layout: Layout, index: int, group: KVCacheGroup, send: Callable[[KVCacheEvent], None]
    ) -> None:
        self._index, self._send = index, send
        self._block_size = layout.groups[index].block_size
        self._hash_size, self._lookahead = layout.hash_block_size, layout.hash_lookahead
        self._kind = get_kv_cache_kind(group.manager_config, releases.specs_of(group)).value
        self._window = getattr(group.manager_config.params, "sliding_window", None)
        # Routers leave out windows and states, which skip blocks all the time.
        self._is_indexed = isinstance(layout.groups[index].kind, FullAttention | Rswa)
        self._blocks: dict[BlockHash, _Block] = {}
        self._children: dict[BlockHash, list[BlockHash]] = {}

    def publish(self, request: Request, ends: Iterable[int]) -> None:
        """Announces on the device the blocks that end at these positions of a request."""
        self._store(self._describe(request, ends), MEDIUM_GPU, request)

    def store(self, digests: list[BlockHash], medium: str, request: Request | None) -> None:
        """Announces blocks that a medium has gained, in any order.

        A block that no medium had is described from `request`, if it is one of that request's.
        """
        unknown = {digest for digest in digests if digest not in self._blocks}
        if unknown and request is not None:
            depths = enumerate(request.block_hashes, 1)
            ends = (depth * self._hash_size for depth, digest in depths if digest in unknown)
            self._describe(request, ends)
        for digest in unknown:
            self._blocks.setdefault(digest, _Block(digest))
        self._store([self._blocks[digest] for digest in digests], medium, request)

    def knows(self, digest: BlockHash) -> bool:
        return digest in self._blocks

    def remove(self, digests: list[BlockHash], medium: str) -> None:
        for digest in digests:
            if block := self._blocks.get(digest):
                block.media = tuple(other for other in block.media if other != medium)
                if not block.media:
                    self._forget(block)
        self._send_removed(digests, medium)

    def report(self, request: Request) -> None:
        """Repeats the stored events of a request's whole blocks, for a router that has restarted.

        As in vLLM, no removal goes first. It would make a router forget other requests' blocks.
        """
        stride = self._block_size // self._hash_size
        blocks = filter(None, map(self._blocks.get, request.block_hashes[stride - 1 :: stride]))
        self._send_stored([(block, medium) for block in blocks for medium in block.media], request)

    def clear(self) -> None:
        self._blocks.clear()
        self._children.clear()

    def _describe(self, request: Request, ends: Iterable[int]) -> list[_Block]:
        """The request's blocks that end at these positions, which are in order."""
        hashes, unit, lookahead = request.block_hashes, self._hash_size, self._lookahead
        blocks, next_image = [], 0
        for end in ends:
            digest = hashes[end // unit - 1]
            block = self._blocks.setdefault(digest, _Block(digest))
            blocks.append(block)
            if block.size:
                continue
            # As in vLLM, a prefix that ends inside a block is reported as one hash's tokens.
            block.end, block.size = end, unit if end % self._block_size else self._block_size
            start = end - block.size
            block.token_ids = array("i", request.all_token_ids[start : end + lookahead])
            block.extra_keys, next_image = _extra_keys(request, start, end, lookahead, next_image)
            block.lora = request.lora_request
            if start:
                block.parent = hashes[start // unit - 1]
                self._children.setdefault(block.parent, []).append(digest)
        return blocks

    def _forget(self, block: _Block) -> None:
        del self._blocks[block.digest]
        if block.parent is not None:
            siblings = self._children[block.parent]
            siblings.remove(block.digest)
            if not siblings:
                del self._children[block.parent]

    def _store(self, blocks: list[_Block], medium: str, request: Request | None) -> None:
        forgotten = self._forgotten_below(blocks, medium) if self._is_indexed else []
        for other, digests in _by_medium(reversed(forgotten)).items():
            self._send_removed(digests, other)
        for block in blocks:
            block.media += (medium,)
        self._send_stored([(block, medium) for block in blocks] + forgotten, request)

    def _forgotten_below(self, blocks: list[_Block], medium: str) -> list[_Copy]:
        """The descendants that a router may have forgotten while `medium` lacked these blocks."""
        forgotten: dict[tuple[BlockHash, str], _Copy] = {}
        parents = [(block, _tree_without(block.media)) for block in blocks]
        parents = [(block, tree) for block, tree in parents if medium in tree]
        while parents:
            parent, tree = parents.pop()
            for digest in self._children.get(parent.digest, ()):
                child = self._blocks[digest]
                if media := [other for other in child.media if other in tree]:
                    forgotten.update(((digest, other), (child, other)) for other in media)
                    parents.append((child, _tree_without(set(child.media) - tree)))
        return sorted(forgotten.values(), key=_end_of)

    def _send_removed(self, digests: list[BlockHash], medium: str) -> None:
        self._send(BlockRemoved(list(map(maybe_convert_block_hash, digests)), medium, self._index))

    def _send_stored(self, copies: list[_Copy], request: Request | None) -> None:
        for blocks, medium in _unbroken_runs(copies):
            first, size = blocks[0], blocks[0].size
            event = BlockStored(
                block_hashes=[maybe_convert_block_hash(block.digest) for block in blocks],
                parent_block_hash=first.parent and maybe_convert_block_hash(first.parent),
                token_ids=[token for block in blocks for token in block.token_ids[:size]],
                block_size=size or self._block_size,
                lora_id=first.lora.adapter_id if first.lora else None,
                medium=medium,
                lora_name=first.lora.name if first.lora else None,
                group_idx=self._index,
                kv_cache_spec_kind=self._kind,
                kv_cache_spec_sliding_window=self._window,
                session_id=request.session_id if request else None,
            )
            if size:
                event.extra_keys = to_event_extra_keys([block.extra_keys for block in blocks])
            if size and self._lookahead:
                event.lookahead_token_ids = [list(block.token_ids[size:]) for block in blocks]
            self._send(event)


def _tree_without(media: Iterable[str]) -> frozenset[str]:
    """The widest of the routers' trees that lacks a block which is only in these media."""
    return next((tree for tree in _TREES if tree.isdisjoint(media)), frozenset())


def _end_of(copy: _Copy) -> int:
    return copy[0].end


def _by_medium(copies: Iterator[_Copy]) -> dict[str, list[BlockHash]]:
    digests: dict[str, list[BlockHash]] = {}
    for block, medium in copies:
        digests.setdefault(medium, []).append(block.digest)
    return digests


def _unbroken_runs(copies: list[_Copy]) -> list[tuple[list[_Block], str]]:
    """Joins each block to its parent's run, if it can. No run comes before that of its parent."""
    runs = []
    by_last_block: dict[tuple[BlockHash | None, str, int], list[_Block]] = {}
    for block, medium in sorted(copies, key=_end_of):
        run = by_last_block.pop((block.parent, medium, block.size), [])
        if not run:
            runs.append((run, medium))
        run.append(block)
        # Blocks with no tokens have no parent, and all go in one run.
        by_last_block[block.digest if block.size else None, medium, block.size] = run
    return runs


def _extra_keys(
    request: Request, start: int, end: int, lookahead: int, next_image: int
) -> tuple[tuple[Any, ...] | None, int]:
    if lookahead:
        return generate_lookahead_block_hash_extra_keys(
            request, start, end, end + lookahead, next_image
        )
    return generate_block_hash_extra_keys(request, start, end, next_image)
