"""The disk tier's reads and writes, with their checksums, beside fio's on the same disk.

Both move blocks of the same length past the page cache, into a new file and back. fio gets the
better of two engines. The rounds alternate, and each figure is their median.
"""

import argparse
import json
import mmap
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from kvtide._core.disk import Outcome
from kvtide._native import DiskStore
from kvtide._sizes import format_size, parse_bytes
from kvtide._tables import print_table

NUM_LAYERS = 32
DIRECTIONS = "write", "read"
# The store has this many threads for each direction.
DEPTH = 8

Speeds = dict[str, float]


def time_store(folder: Path, total_bytes: int, block_bytes: int) -> Speeds:
    """The host's blocks are shuffled, and each is a segment in every layer."""
    num_blocks, rng = total_bytes // block_bytes, random.Random(0)
    row = rng.randbytes(block_bytes // NUM_LAYERS)
    layers = [mmap.mmap(-1, num_blocks * len(row), mmap.MAP_PRIVATE) for _ in range(NUM_LAYERS)]
    for layer in layers:
        layer.write(row * num_blocks)
    blocks = rng.sample(range(num_blocks), num_blocks)
    keys = [rng.randbytes(36) for _ in blocks]
    store = DiskStore(
        folder / "tier", 2 * total_bytes, memory=layers, num_blocks=num_blocks, timeout_s=600
    )

    def speed() -> float:
        store.wait(600)
        (ended,) = store.poll()
        assert set(ended.outcomes) == {Outcome.DONE}, store.take_faults()
        return num_blocks * NUM_LAYERS * len(row) / ended.seconds

    store.write(b"model", keys, blocks, [1.0] * num_blocks)
    write_speed = speed()
    store.read(b"model", keys, blocks)
    return {"write": write_speed, "read": speed()}


def time_fio(folder: Path, total_bytes: int, block_bytes: int, engine: str) -> Speeds:
    speeds = {}
    for direction in DIRECTIONS:
        options = {"name": "job", "filename": "fio", "rw": direction, "direct": 1, "thread": 1}
        options |= {"bs": block_bytes, "ioengine": engine, "output-format": "json"}
        if engine == "libaio":
            options |= {"size": total_bytes, "iodepth": DEPTH}
        else:
            share = total_bytes // DEPTH
            options |= {"size": share, "offset_increment": share, "numjobs": DEPTH}
            options |= {"filesize": total_bytes, "group_reporting": 1}
        flags = [f"--{name}={value}" for name, value in options.items()]
        report = json.loads(subprocess.check_output(["fio", *flags], cwd=folder))
        speeds[direction] = report["jobs"][0][direction]["bw_bytes"]
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="on the disk to measure")
    parser.add_argument("--blocks", type=parse_bytes, nargs="+", default=[2**18, 2**21, 2**24])
    parser.add_argument("--total", type=parse_bytes, default=2**30)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = [["Block", "", "kvtide", "fio", "Share"]]
    for block_bytes in options.blocks:
        runs: dict[str, list[Speeds]] = {"kvtide": [], "psync": [], "libaio": []}
        for name in [*runs] * options.rounds:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                sizes = Path(folder), options.total, block_bytes
                runs[name].append(
                    time_store(*sizes) if name == "kvtide" else time_fio(*sizes, name)
                )
        for direction in DIRECTIONS:
            ours, *theirs = (
                statistics.median(speeds[direction] for speeds in run) for run in runs.values()
            )
            figures = [f"{speed / 1e9:.2f} GB/s" for speed in (ours, max(theirs))]
            rows.append(
                [format_size(block_bytes), direction, *figures, f"{ours / max(theirs):.0%}"]
            )
    print_table(rows, "right")


if __name__ == "__main__":
    main()
