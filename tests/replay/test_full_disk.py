"""What a full disk adds to memory, on chat in which any first turn may come back."""

import random
from functools import cache
from itertools import count

from kvtide import _disk_model
from kvtide._disk_model import ModelledDisk
from kvtide._native import DiskTier
from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import TracePrompt
from kvtide.replay._requests import Span, digest

BLOCK_SIZE, NUM_CHATS, NUM_UNCOUNTED = 512, 1000, 400


@cache
def chat():
    """One chat starts each second, with 8 blocks. A later turn adds one."""
    rng, turns = random.Random(0), []
    for number in range(NUM_CHATS):
        time, hashes = number, [digest(b"%d %d" % (number, block)) for block in range(8)]
        while time < NUM_CHATS:
            span, length = Span(time, time, time), len(hashes) * BLOCK_SIZE + 1
            turns.append(TracePrompt(length, hashes, span=span, arrival_seconds=time))
            if rng.random() > (0.3 if len(hashes) == 8 else 0.5):
                break
            time += 40 * rng.lognormvariate(0, 1)
            hashes = [*hashes, digest(b"%d %d" % (number, len(hashes)))]
    return sorted(turns, key=lambda turn: turn.span.start)


def hits(disk, num_host_blocks=400):
    """Neither these nor the disk's writes are counted while the policy is learning."""
    engine = Engine(Geometry.dense(BLOCK_SIZE), 100, "adaptive", num_host_blocks, disk)
    numbers = count()

    def advance(_):
        if next(numbers) == NUM_UNCOUNTED and disk is not None:
            disk.num_written = 0

    return sum(engine.serve(chat(), advance)[NUM_UNCOUNTED:])


def full(num_blocks):
    """Other engines have filled it in the last half hour."""
    disk = ModelledDisk(num_blocks)
    disk.values = {b"%d" % block: -1800 * block / num_blocks for block in range(num_blocks)}
    disk.lowest_value = -1800
    return disk


def test_half_of_the_writes_keep_most_hits_since_memory_keeps_the_rest():
    endless, disk = ModelledDisk(10**6), full(8000)
    assert hits(disk) > 0.85 * hits(endless)
    assert disk.num_written <= 0.5 * endless.num_written


def test_a_disk_that_forgets_sooner_than_memory_costs_no_hits():
    assert hits(ModelledDisk(100)) > 0.97 * hits(None)


def test_memory_does_not_count_on_prompts_that_the_host_has_no_room_to_read():
    assert hits(full(8000), num_host_blocks=2) > 1.6 * hits(None, num_host_blocks=2)


def test_memory_does_not_count_on_a_disk_that_is_too_slow_to_read(monkeypatch):
    def with_huge_blocks(core, capacity, _block_bytes):
        return DiskTier(core, capacity, 1 << 30)

    monkeypatch.setattr(_disk_model, "DiskTier", with_huge_blocks)
    assert hits(disk := full(8000)) > 0.97 * hits(None)
    assert disk.num_written > disk.num_read == 0
