"""A cache-aware router's index, built from an engine's KV events alone."""

from collections import Counter

import msgspec
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, maybe_convert_block_hash

EVENTS = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


class Router:
    """Holds the device's prefixes, as pairs of a group and a hash."""

    follows_host = False

    def __init__(self, hash_block_size):
        self.index, self.events, self.seen = set(), [], Counter()
        self.on_host = set()
        self._hash_size = hash_block_size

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
                self.index.clear()
                self.on_host.clear()
            elif event.medium == "GPU":
                self.events.append(event)
                self._apply(event)
            elif self.follows_host:
                self._apply_to_host(event)

    def _apply_to_host(self, event):
        """The host's events have no tokens, so a router must know each block from the device."""
        keys = {(event.group_idx, it) for it in event.block_hashes}
        if isinstance(event, BlockRemoved):
            assert keys <= self.on_host, "a prefix left the host that was not there"
            self.on_host -= keys
        else:
            assert keys <= self.index - self.on_host, "the host stored an unknown or stored prefix"
            self.on_host |= keys

    def _apply(self, event):
        """Each prefix comes once and goes once, so a router that counts copies would agree."""
        keys = {(event.group_idx, it) for it in event.block_hashes}
        assert len(keys) == len(event.block_hashes)
        if isinstance(event, BlockRemoved):
            assert keys <= self.index, "a prefix was removed that was not stored"
            self.index -= keys
        else:
            assert not keys & self.index, "a prefix was stored twice"
            self._check_tokens(event)
            self.index |= keys

    def _check_tokens(self, event):
        """A router hashes the tokens for itself."""
        if not event.token_ids:
            assert {(event.group_idx, it) for it in event.block_hashes} <= self.on_host
            return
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
