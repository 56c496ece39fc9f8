"""KV events for the disk tier.

Any engine can evict from the disk, and tells no other. So an engine announces the blocks that it
has written or met there, and withdraws one when it misses it, or when it has announced too many.
"""

from collections import OrderedDict
from collections.abc import Iterable

from vllm.distributed.kv_events import MEDIUM_STORAGE
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.request import Request

from kvtide._core.presence import Presence
from kvtide.vllm._cache.announcer import Announcer

# An announced block's tokens stay in memory, at about 500 bytes for a block of 16.
_MAX_ANNOUNCED = 1 << 17
_HASH_BYTES = 32


class DiskEvents:
    def __init__(self, announcers: list[Announcer], digest_size: int, num_blocks: int) -> None:
        self._announcers, self._digest_size = announcers, digest_size
        self._capacity = min(num_blocks, _MAX_ANNOUNCED)
        self._announced = OrderedDict[bytes, None]()
        """The keys, from the one that was met longest ago."""

    def on_answer(self, keys: list[bytes], presences: bytes, request: Request | None) -> None:
        gained, lost = [], []
        # A tail counts as older than its head, so it is withdrawn first.
        for key, presence in zip(reversed(keys), reversed(presences), strict=True):
            if key not in self._announced:
                announcer, digest = self._split(key)
                if presence == Presence.PRESENT and announcer.knows(digest):
                    self._announced[key] = None
                    gained.append(key)
            elif presence == Presence.PRESENT:
                self._announced.move_to_end(key)
            elif presence == Presence.MISSING:
                del self._announced[key]
                lost.append(key)
        while len(self._announced) > self._capacity:
            lost.append(self._announced.popitem(last=False)[0])
        for announcer, digests in self._by_group(gained).items():
            announcer.store(digests, MEDIUM_STORAGE, request)
        for announcer, digests in self._by_group(lost).items():
            announcer.remove(digests, MEDIUM_STORAGE)

    def clear(self) -> None:
        self._announced.clear()

    def _split(self, key: bytes) -> tuple[Announcer, BlockHash]:
        group = int.from_bytes(key[_HASH_BYTES:], "little")
        return self._announcers[group], BlockHash(key[: self._digest_size])

    def _by_group(self, keys: Iterable[bytes]) -> dict[Announcer, list[BlockHash]]:
        digests: dict[Announcer, list[BlockHash]] = {}
        for announcer, digest in map(self._split, keys):
            digests.setdefault(announcer, []).append(digest)
        return digests
