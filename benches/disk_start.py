"""What a full disk tier of 2 TiB costs a process that opens it: time, and memory.

The index is real, and is written here as docs/disk-format.md describes it. It starts outside the
page cache. The data file is one hole, so that any disk has room for it.
"""

import argparse
import mmap
import os
import random
import sqlite3
import struct
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil  # type: ignore[import-untyped]
import xxhash

from kvtide._core.disk import Outcome
from kvtide._native import DiskStore, disk_status
from kvtide._sizes import format_size, parse_bytes

SIZE = 2 * 2**40
NUM_KEYS, NUM_BLOCKS = 4096, 64


def fill(folder: Path, block_bytes: int) -> None:
    DiskStore(folder, SIZE).close(10)
    status, rng = disk_status(folder), random.Random(0)
    assert status is not None
    end = status.capacity_bytes
    num_blobs, rest = divmod(end, block_bytes)

    def blobs() -> Iterator[tuple[bytes, float, int, bytes, bytes]]:
        for number in range(num_blobs):
            name = (2**128 // num_blobs * number).to_bytes(16)
            place = struct.pack("<2Q", number * block_bytes, (number + 1) * block_bytes)
            yield name, rng.random(), block_bytes, name, place

    totals = struct.pack("<7Q", SIZE, end, rest, num_blobs, end, 0, True)
    with closing(sqlite3.connect(folder / "kvtide-v1.index")) as index, index:
        index.execute("PRAGMA cache_size = -500000")
        index.executemany("INSERT INTO blobs VALUES (?, ?, ?, ?, ?)", blobs())
        if rest:
            index.execute("INSERT INTO free VALUES (?, ?)", (end - rest, rest))
        index.execute(
            "UPDATE totals SET fields = ?", [totals + xxhash.xxh128(totals).digest()[::-1]]
        )
    os.truncate(folder / "kvtide-v1.data", end)
    with (folder / "kvtide-v1.index").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def finish(store: DiskStore, expected: Outcome) -> float:
    store.wait(600)
    (ended,) = store.poll()
    assert set(ended.outcomes) == {expected}, store.take_faults()
    return ended.seconds


def measure(folder: Path, block_bytes: int) -> None:
    host, rng = mmap.mmap(-1, NUM_BLOCKS * block_bytes), random.Random(1)
    host.write(bytes(len(host)))
    keys = [rng.randbytes(36) for _ in range(NUM_KEYS)]
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    store = DiskStore(folder, SIZE, memory=[host], num_blocks=NUM_BLOCKS)
    print(
        f"It opened with {store.stats().num_blobs:,} blobs in {time.perf_counter() - start:.3f} s"
    )
    for turn in ("first", "second"):
        store.lookup(b"model", keys)
        print(f"The {turn} lookup of {NUM_KEYS} keys took {finish(store, Outcome.MISSING):.3f} s")
    store.write(b"model", keys[:NUM_BLOCKS], range(NUM_BLOCKS), [2.0] * NUM_BLOCKS)
    finish(store, Outcome.DONE)
    assert store.stats().num_evicted >= NUM_BLOCKS
    growth = psutil.Process().memory_info().rss - before
    print(f"With {NUM_BLOCKS} writes that evict, the process has grown by {format_size(growth)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="on the disk to measure")
    parser.add_argument("--block", type=parse_bytes, default=2**20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        # Another process fills it, so that this one has no freed memory to grow into.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(fill, folder, options.block).result()
        print(f"The index has {format_size((folder / 'kvtide-v1.index').stat().st_size)}")
        measure(folder, options.block)


if __name__ == "__main__":
    main()
