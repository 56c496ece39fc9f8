import pytest

import kvtide
from kvtide import BlockPool, hash_blocks

HASHES = hash_blocks(range(12), 4)
OTHER_HASHES = hash_blocks(range(100, 112), 4)


@pytest.fixture
def pool():
    """Of eight usable blocks, three are cached and idle, and `running` holds two."""
    pool = BlockPool(9, 4)
    pool.allocate("ended", 12)
    pool.publish("ended", HASHES)
    pool.free("ended")
    pool.allocate("running", 7)
    pool.publish("running", OTHER_HASHES[:1])
    return pool


def state(pool):
    pool.check_integrity()
    lookups = pool.lookup(HASHES), pool.lookup(OTHER_HASHES)
    return repr(pool), lookups, pool.block_table("running"), "new" in pool


def test_a_request_reuses_a_prefix_and_grows(pool):
    hit = pool.lookup(HASHES[:2] + OTHER_HASHES[2:])
    assert hit == (1, 2)
    assert pool.allocate("new", 9, reuse_hashes=HASHES[:2]) == (6,)
    assert pool.allocate("new", 12) == ()
    assert pool.allocate("new", 13) == (7,)
    assert pool.block_table("new") == (1, 2, 6, 7)
    assert (pool.num_free_blocks, pool.num_evictable_blocks) == (2, 1)


def test_every_block_but_the_null_block_can_be_taken(pool):
    assert sorted(pool.allocate("running", 32)) == [1, 2, 3, 6, 7, 8]
    assert pool.lookup(HASHES) == ()


def test_a_withdrawn_block_is_not_found_until_it_is_published_again(pool):
    pool.withdraw("running", 3)
    assert pool.lookup(OTHER_HASHES) == ()
    pool.publish("running", OTHER_HASHES[:1])
    assert pool.lookup(OTHER_HASHES) == (4,)


def test_a_block_that_another_request_counts_on_cannot_be_withdrawn(pool):
    pool.allocate("new", 5, reuse_hashes=OTHER_HASHES[:1])
    with pytest.raises(kvtide.BlocksInUseError, match="cannot withdraw block 4"):
        pool.withdraw("running", 0)


def test_evict_and_reset(pool):
    pool.evict({2, 0, 8})
    assert pool.lookup(HASHES) == (1,)
    pool.free("running")
    pool.reset()
    assert (pool.lookup(HASHES), pool.num_free_blocks, pool.num_evictable_blocks) == ((), 8, 0)


def test_the_ids_to_evict_may_come_from_a_generator_that_calls_the_pool(pool):
    pool.evict(block for name in ["running"] for block in pool.block_table(name))
    assert pool.lookup(OTHER_HASHES) == ()


def test_short_hashes_and_tuples_work(pool):
    hashes = (b"a" * 16, b"b" * 16)
    blocks = pool.allocate("new", 8)
    pool.publish("new", hashes)
    assert pool.lookup(hashes) == blocks


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("free", ["ended"], kvtide.UnknownRequestError, "already freed"),
        ("free", ["\x1b[2J"], kvtide.UnknownRequestError, r'"\\u\{1b\}\[2J"'),
        ("block_table", ["new"], kvtide.UnknownRequestError, "never allocated"),
        ("publish", ["new", HASHES], kvtide.UnknownRequestError, "never allocated"),
        ("withdraw", ["new", 0], kvtide.UnknownRequestError, "never allocated"),
        ("evict", [[1, 9]], kvtide.InvalidBlockError, "9 is out of range.* 0 to 8"),
        ("evict", [[1, -1]], kvtide.InvalidBlockError, "-1 is out of range"),
        ("evict", [[1, 2**70]], kvtide.InvalidBlockError, "out of range"),
        ("evict", [[1, "2"]], TypeError, "str"),
        ("allocate", ["new", 25], kvtide.OutOfBlocksError, "7 needed, 6 available"),
        ("allocate", ["new", 25, HASHES], kvtide.OutOfBlocksError, "7 needed, 6 available"),
        ("allocate", ["running", 33], kvtide.OutOfBlocksError, "7 needed, 6 available"),
        ("allocate", ["new", 2**63 - 1], kvtide.OutOfBlocksError, "6 available"),
        ("allocate", ["new", 2**64], kvtide.InvalidArgumentError, "expected a count"),
        ("allocate", ["new", -1], kvtide.InvalidArgumentError, "got -1"),
        ("allocate", ["new", 1.5], TypeError, "float"),
        ("allocate", [7, 1], TypeError, "int"),
        ("allocate", ["new", 12, OTHER_HASHES], kvtide.PrefixNotCachedError, "only 4 are cached"),
        ("allocate", ["new", 11, HASHES], kvtide.InvalidArgumentError, "12 tokens for a .* of 11"),
        ("allocate", ["running", 12, HASHES], kvtide.InvalidArgumentError, "already allocated"),
        ("publish", ["running", OTHER_HASHES], kvtide.InvalidArgumentError, "has slots for 8"),
        ("publish", ["running", HASHES[:2]], kvtide.InvalidArgumentError, "do not continue"),
        ("publish", ["running", [OTHER_HASHES[0], b""]], kvtide.InvalidArgumentError, "item 1"),
        ("lookup", [HASHES[0]], TypeError, "not one hash"),
        ("lookup", [[HASHES[0].hex()]], kvtide.InvalidArgumentError, "not a block hash"),
        ("reset", [], kvtide.BlocksInUseError, "hold 2 blocks"),
    ],
)
def test_a_refused_call_names_the_cause_and_changes_nothing(
    pool, method, arguments, error, message
):
    before = state(pool)
    with pytest.raises(error, match=message):
        getattr(pool, method)(*arguments)
    assert state(pool) == before


@pytest.mark.parametrize(
    ("num_blocks", "block_size", "cause"),
    [
        (0, 16, "num_blocks"),
        (2**26 + 1, 16, "num_blocks"),
        (8, 0, "block_size"),
        (8, 2**32, "block_size"),
    ],
)
def test_sizes_past_the_limits_are_refused(num_blocks, block_size, cause):
    with pytest.raises(kvtide.InvalidArgumentError, match=f"{cause} must be from 1 to"):
        BlockPool(num_blocks, block_size)
