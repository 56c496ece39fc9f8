"""Runs each of the library's calls with ever more memory to spare, until it succeeds.

`test_out_of_memory.py` runs this as a process, since it limits the process's address space.
"""

import resource
import sys
from array import array
from contextlib import contextmanager, suppress
from pathlib import Path

import kvtide

NUM_BLOCKS = 60_000
NO_LIMIT = resource.getrlimit(resource.RLIMIT_AS)


@contextmanager
def sparing(num_bytes):
    """Limits the address space, and takes what the allocators have free inside it."""
    hoard = [None] * 100_000
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = (mapped + num_bytes, NO_LIMIT[1])
    places = iter(list(range(len(hoard))))
    resource.setrlimit(resource.RLIMIT_AS, (mapped, NO_LIMIT[1]))
    for size in (1 << 20, 1 << 14, 600):
        with suppress(MemoryError):
            for place in places:
                hoard[place] = bytes(size)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, NO_LIMIT)


def until_it_succeeds(call, state=lambda: None):
    before, spare = state(), 0
    while True:
        with suppress(MemoryError), sparing(spare):
            return call()
        assert state() == before
        refusals.append(call)
        spare = spare * 3 // 2 + 300_000


def state():
    pool.check_integrity()
    tables = [pool.block_table(it) if it in pool else None for it in "ab"]
    return repr(pool), tables, pool.lookup(hashes), pool.missed_tokens, list(row)


refusals, row = [], []
tokens = array("i", range(NUM_BLOCKS))
hashes = until_it_succeeds(lambda: kvtide.hash_blocks(tokens, 1))
assert until_it_succeeds(lambda: kvtide.hash_blocks(range(NUM_BLOCKS), 1)) == hashes
until_it_succeeds(lambda: kvtide.BlockPool(2_000_000, 512, sys.argv[1]))
pool = kvtide.BlockPool(2 * NUM_BLOCKS + 1, 1, sys.argv[1])
for call in [
    lambda: pool.enqueue("a", NUM_BLOCKS, hashes),
    lambda: pool.allocate("a", NUM_BLOCKS // 2),
    lambda: pool.allocate("a", NUM_BLOCKS),
    lambda: pool.publish("a", hashes),
    lambda: pool.lookup(hashes),
    lambda: pool.allocate("b", NUM_BLOCKS),
]:
    until_it_succeeds(call, state)
# A short request needs little, however long the others are.
pool.enqueue("short", 1, [])
with sparing(8 << 20):
    pool.free("short")
row = list(until_it_succeeds(lambda: pool.block_table("b"), state))
remap = until_it_succeeds(lambda: pool.publish("b", hashes), state)
for call in [
    lambda: remap.apply(row),
    remap.commit,
    lambda: pool.free("b", ttl_s=60),
    lambda: pool.withdraw("a", NUM_BLOCKS // 2),
    lambda: pool.free("a"),
    lambda: pool.evict(range(1, NUM_BLOCKS // 4)),
    pool.check_integrity,
    pool.reset,
]:
    until_it_succeeds(call, state)
print(len(set(refusals)), "calls were refused, and", pool.num_free_blocks, "blocks are free")
