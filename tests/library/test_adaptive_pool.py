"""`BlockPool(eviction="adaptive")`: its hits, its hints and its causes of misses."""

import time

import pytest

from kvtide import BlockPool, InvalidArgumentError, UnknownRequestError, hash_blocks
from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import TracePrompt
from kvtide.replay._requests import Span
from kvtide.replay._synthetic import synthetic_trace


def hashes_of(number, num_blocks=4):
    return hash_blocks([number] * 4 * num_blocks, 4)


def serve(pool, hashes, length=None, enqueues=False, **hint):
    length = length or len(hashes) * pool.block_size + 1
    if enqueues:
        pool.enqueue("r", length, hashes)
    num_hit = len(pool.lookup(hashes[: (length - 1) // pool.block_size]))
    pool.allocate("r", length, hashes[:num_hit])
    pool.publish("r", hashes)
    pool.free("r", **hint)
    return num_hit * pool.block_size


def flood(pool, first=100):
    for number in range(first, first + 30):
        serve(pool, hashes_of(number))
    pool.check_integrity()


@pytest.fixture
def pool():
    return BlockPool(40, 4, eviction="adaptive")


@pytest.mark.parametrize("enqueues", [False, True])
def test_it_hits_what_the_backend_does_and_more_than_lru(enqueues):
    prompts = [
        TracePrompt(length | 1, prefixes[: length // 512], span=Span(number, number, number))
        for number, (length, _, prefixes) in enumerate(synthetic_trace(1500).requests)
    ]
    lru, adaptive = (
        [serve(pool, it.hashes, it.length, enqueues) for it in prompts]
        for pool in (BlockPool(1000, 512), BlockPool(1000, 512, eviction="adaptive"))
    )
    assert adaptive == Engine(Geometry.dense(512), 1000, "adaptive").serve(prompts, lambda _: None)
    assert sum(adaptive) > 1.05 * sum(lru)


def test_a_miss_has_a_cause_and_a_preempted_request_counts_once(pool):
    serve(pool, hashes_of(1))
    pool.reset()
    pool.enqueue("a", 22, hashes := hashes_of(1, 5))
    pool.allocate("a", 8)
    expected = {"never_seen": 16 + 4, "evicted": 16, "unaligned_tail": 1 + 2}
    assert pool.missed_tokens == expected
    pool.enqueue("a", 22, hashes)
    pool.free("a")
    pool.allocate("a", 22)
    assert pool.missed_tokens == expected
    assert BlockPool(40, 4).missed_tokens is None


def test_a_ttl_pins_a_prefix_until_it_ends(pool):
    serve(pool, hashes_of(1), ttl_s=3600, prefix_tokens=8)
    serve(pool, hashes_of(2), ttl_s=0.001)
    serve(pool, hashes_of(3))
    time.sleep(0.002)
    flood(pool)
    assert [len(pool.lookup(hashes_of(it))) for it in (1, 2, 3)] == [2, 0, 0]
    serve(pool, hashes_of(1), release=True, prefix_tokens=0)
    flood(pool, 200)
    assert pool.lookup(hashes_of(1)) == ()


@pytest.mark.parametrize("hint", [{"release": True}, {"priority": 2**40}])
def test_a_released_or_unimportant_prefix_goes_before_an_older_one(hint):
    pool = BlockPool(120, 4, eviction="adaptive")
    for number in [1, 2, *range(10, 30)]:
        serve(pool, hashes_of(number), **(hint if number == 2 else {}))
    pool.allocate("large", 4 * (pool.num_free_blocks - pool.num_evictable_blocks + 4))
    assert [len(pool.lookup(hashes_of(it))) for it in (1, 2)] == [4, 0]


def test_a_waiting_requests_hit_is_protected_until_it_leaves(pool):
    serve(pool, hashes_of(1))
    pool.enqueue("waits", 17, hashes_of(1))
    flood(pool)
    assert len(pool.lookup(hashes_of(1))) == 4
    pool.free("waits")
    flood(pool, 200)
    assert pool.lookup(hashes_of(1)) == ()
    with pytest.raises(UnknownRequestError):
        pool.free("waits")


def test_a_refused_call_changes_nothing(pool):
    serve(pool, hashes_of(1))
    pool.enqueue("a", 17, hashes_of(2))
    with pytest.raises(InvalidArgumentError, match="enqueued with other hashes"):
        pool.allocate("a", 17, hashes_of(1))
    with pytest.raises(InvalidArgumentError, match="15 tokens do not fill 4 blocks"):
        pool.enqueue("b", 15, hashes_of(1))
    assert "a" not in pool
    pool.allocate("a", 17)
    for ttl_s in (-1, float("nan"), float("inf")):
        with pytest.raises(InvalidArgumentError, match="ttl_s must be a number"):
            pool.free("a", ttl_s=ttl_s)
    assert "a" in pool
    with pytest.raises(InvalidArgumentError, match="adaptive"):
        BlockPool(40, 4, eviction="fifo")
