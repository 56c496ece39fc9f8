"""A cache-aware router's index, built from an engine's KV events alone."""

from collections import Counter
from itertools import pairwise

import msgspec
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, maybe_convert_block_hash

from support.oracle.traffic import Traffic

EVENTS = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


class Tree:
    """An index of some media that ignores an orphan, and forgets a lost block's descendants."""

    def __init__(self, *media):
        self._media, self.blocks, self._children = media, {}, {}

    def apply(self, event):
        if event.medium not in self._media:
            return
        if isinstance(event, BlockRemoved):
            for digest in filter(self.blocks.__contains__, event.block_hashes):
                self.blocks[digest].discard(event.medium)
                if not self.blocks[digest]:
                    self._forget(digest)
        elif event.token_ids and self.knows(event.parent_block_hash):
            for parent, digest in pairwise([event.parent_block_hash, *event.block_hashes]):
                self.blocks.setdefault(digest, set()).add(event.medium)
                self._children.setdefault(parent, set()).add(digest)

    def knows(self, parent):
        return parent is None or parent in self.blocks

    def _forget(self, digest):
        lost = [digest]
        for digest in lost:
            self.blocks.pop(digest, None)
            lost += self._children.pop(digest, ())


class Router:
    """Holds the device's prefixes and the host's, as pairs of a group and a hash."""

    follows_host = False

    def __init__(self, hash_block_size):
        self.events, self.seen = [], Counter()
        self._hash_size = hash_block_size
        self._clear()

    def _clear(self):
        self.index, self.on_host, self.on_disk = set(), set(), set()
        self._parents, self._trees = {}, {}

    @classmethod
    def behind(cls, engine):
        """Takes the place of a `CheckedEngine`'s publisher."""
        engine.scheduler.kv_event_publisher = router = cls(engine.scheduler.hash_block_size)
        return router

    def publish(self, batch):
        self.receive(msgspec.msgpack.encode(batch))

    def receive(self, payload):
        for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
            self.seen[type(event).__name__] += 1
            if not isinstance(event, BlockStored | BlockRemoved):
                self._clear()
            elif event.medium == "GPU" or self.follows_host:
                self.events.append(event)
                self._apply(event)

    def check_trees(self):
        """A tree of the device, and one of both tiers, have every block whose parent they have."""
        for medium, keys in (("GPU", self.index), ("CPU", self.on_host)):
            for group, digest in keys & self._parents.keys():
                of_device, of_both = self._trees[group]
                for tree in (of_device, of_both) if medium == "GPU" else (of_both,):
                    if tree.knows(self._parents[group, digest]):
                        assert medium in tree.blocks.get(digest, ()), "a tree lacks a block"

    def _apply(self, event):
        """Each prefix comes once and goes once, so a router that counts copies would agree."""
        keys = {(event.group_idx, digest) for digest in event.block_hashes}
        held = {"GPU": self.index, "CPU": self.on_host, "STORAGE": self.on_disk}[event.medium]
        assert len(keys) == len(event.block_hashes)
        if isinstance(event, BlockRemoved):
            assert keys <= held, "a prefix was removed that was not stored"
            held -= keys
        else:
            assert not keys & held, "a prefix was stored twice"
            self._check_tokens(event)
            held |= keys
            if event.kv_cache_spec_kind == "full_attention":
                self._note_parents(event)
        for tree in self._trees.get(event.group_idx, ()):
            tree.apply(event)

    def _note_parents(self, event):
        self._trees.setdefault(event.group_idx, (Tree("GPU"), Tree("GPU", "CPU")))
        for parent, digest in pairwise([event.parent_block_hash, *event.block_hashes]):
            self._parents[event.group_idx, digest] = parent

    def _check_tokens(self, event):
        """A router hashes the tokens for itself."""
        assert len(event.token_ids) == len(event.block_hashes) * event.block_size
        parent = event.parent_block_hash or kv_cache_utils.NONE_HASH
        if any(event.extra_keys) or event.lookahead_token_ids or not isinstance(parent, bytes):
            return
        hashes, size = [], self._hash_size
        for end in range(size, len(event.token_ids) + 1, size):
            parent = sha256((parent, tuple(event.token_ids[end - size : end]), None))
            hashes += [maybe_convert_block_hash(parent)] * (end % event.block_size == 0)
        assert hashes == event.block_hashes, "the tokens are not the hashes'"
        self.seen["rehashed"] += len(hashes)


def cached_prefixes(manager):
    pool, keys = manager.block_pool, set()
    for block in pool.blocks:
        keys |= {block.block_hash, *pool.cached_block_hashes_by_block.get(block.block_id, ())}
    return {
        (get_group_id(it), maybe_convert_block_hash(get_block_hash(it))) for it in keys - {None}
    }


class RoutedTraffic(Traffic):
    """After each step, a router must know exactly what the device has."""

    def __init__(self, engine):
        super().__init__(engine)
        self.router = Router.behind(engine)
        self.router.follows_host = engine.manager.host is not None

    def _step(self):
        step = super()._step()
        self.scheduler.publish_events()
        assert self.router.index == cached_prefixes(self.engine.manager)
        self.router.check_trees()
        return step
