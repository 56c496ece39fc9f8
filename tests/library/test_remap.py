import random

import numpy as np
import pytest
import torch

from kvtide import BlockPool, BlocksInUseError, InvalidArgumentError, OutOfBlocksError, hash_blocks

HASHES = hash_blocks(range(12), 4)


@pytest.fixture
def pool():
    """`first` has published blocks 1 to 3, and `second` has computed the same into 4 to 6."""
    pool = BlockPool(9, 4)
    pool.allocate("first", 12)
    pool.allocate("second", 13)
    assert pool.publish("first", HASHES) is None
    yield pool
    pool.check_integrity()


@pytest.mark.parametrize(
    "make_row",
    [
        list,
        lambda ids: np.array([ids, ids], np.int32)[1],
        lambda ids: torch.tensor([ids, ids], dtype=torch.int32)[1],
    ],
    ids=["list", "array", "tensor"],
)
def test_duplicates_are_released_only_by_the_commit(pool, make_row):
    row = make_row([4, 5, 6, 7, 0])
    remap = pool.publish("second", HASHES)
    assert remap.apply(row) == 3
    assert [int(block) for block in row] == [1, 2, 3, 7, 0]
    assert pool.block_table("second") == (1, 2, 3, 7)
    assert (pool.num_free_blocks, pool.num_merged_blocks) == (1, 0)
    remap.commit()
    assert (pool.num_free_blocks, pool.num_evictable_blocks, pool.num_merged_blocks) == (4, 0, 3)
    remap.commit()
    assert pool.num_free_blocks == 4


def test_a_remap_cannot_be_committed_first_or_applied_twice(pool):
    remap, row = pool.publish("second", HASHES), [4, 5, 6, 7]
    with pytest.raises(InvalidArgumentError, match="apply this remap before you commit"):
        remap.commit()
    assert pool.num_free_blocks == 1
    remap.apply(row)
    with pytest.raises(InvalidArgumentError, match="already applied"):
        remap.apply(row)


def test_a_remap_that_is_ignored_changes_nothing(pool):
    assert "not applied" in repr(pool.publish("second", HASHES))
    assert pool.block_table("second") == (4, 5, 6, 7)
    pool.free("first")
    pool.evict([1, 2, 3])
    assert pool.lookup(HASHES) == (4, 5, 6)


def test_a_later_remap_covers_what_an_earlier_one_left(pool):
    pool.publish("second", HASHES[:1])
    assert pool.publish("second", HASHES).apply([4, 5, 6, 7]) == 3


def test_a_remap_leaves_alone_what_was_published_after_it(pool):
    remap, row = pool.publish("second", HASHES[:1]), [4, 5, 6, 7]
    pool.publish("second", HASHES)
    assert (remap.apply(row), row) == (1, [1, 5, 6, 7])


def test_a_canonical_block_that_has_gone_is_not_used(pool):
    remap, row = pool.publish("second", HASHES), [4, 5, 6, 7]
    pool.free("first")
    pool.evict([2])
    assert (remap.apply(row), row) == (2, [1, 5, 3, 7])
    pool.allocate("third", 8)
    assert not {1, 3} & set(pool.block_table("third"))


def test_a_withdrawn_duplicate_is_not_merged_when_it_is_published_again(pool):
    remap = pool.publish("second", HASHES)
    pool.withdraw("second", 4)
    pool.publish("second", HASHES)
    assert remap.apply([4, 5, 6, 7]) == 1


def test_a_canonical_block_cannot_be_withdrawn_under_a_request(pool):
    pool.publish("second", HASHES).apply([4, 5, 6, 7])
    with pytest.raises(BlocksInUseError):
        pool.withdraw("first", 0)


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_remap_outlives_its_request_harmlessly(pool, is_applied):
    remap = pool.publish("second", HASHES)
    if is_applied:
        remap.apply([4, 5, 6, 7])
    pool.free("second")
    assert pool.num_free_blocks == 5
    row = list(pool.allocate("second", 12))
    pool.publish("second", HASHES).apply(row)
    if not is_applied:
        assert remap.apply(row) == 0
    remap.commit()
    assert pool.num_free_blocks == 2


def read_only(ids):
    row = np.array(ids)
    row.flags.writeable = False
    return row


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ([1, 2, 3], InvalidArgumentError, "not the request's page table: entries 0 to 2"),
        ([4, 5], InvalidArgumentError, "not the request's page table"),
        (np.zeros((8, 4)), TypeError, "one dimension"),
        ((4, 5, 6, 7), TypeError, "a list, or an array"),
        (None, TypeError, "the request's row"),
        (read_only([4, 5, 6, 7]), ValueError, "read-only"),
    ],
)
def test_a_wrong_row_is_refused_and_the_remap_still_works(pool, row, error, message):
    remap = pool.publish("second", HASHES)
    with pytest.raises(error, match=message):
        remap.apply(row)
    assert pool.block_table("second") == (4, 5, 6, 7)
    assert remap.apply([4, 5, 6, 7]) == 3


@pytest.mark.parametrize(("dtype", "error"), [(np.uint8, OverflowError), (np.float16, TypeError)])
def test_a_row_whose_type_cannot_hold_the_ids_is_left_as_it_was(dtype, error):
    pool = BlockPool(4000, 4)
    row = np.array(pool.allocate("second", 12), dtype)
    pool.allocate("first", 4)
    pool.allocate("filler", 4 * 3000)
    pool.allocate("first", 12)
    pool.publish("first", HASHES)
    with pytest.raises(error):
        pool.publish("second", HASHES).apply(row)
    assert tuple(row) == pool.block_table("second") == (1, 2, 3)


@pytest.mark.parametrize("page_size", [1, 4])
def test_an_engines_own_page_table_never_names_a_wrong_page(page_size):
    rng, pool = random.Random(0), BlockPool(40, page_size)
    table, pages = np.zeros((5, 12), np.int64), {}
    running, to_apply, to_commit = {}, [], []
    for _ in range(5000):
        slot, action = rng.randrange(5), rng.choice(["start", "apply", "commit", "free", "evict"])
        if action == "start" and slot not in running:
            tokens = rng.choices([0, 0, 0, 0, 0, 0, 0, 1], k=rng.randint(1, 12))
            hashes = hash_blocks(np.repeat(tokens, page_size), page_size)
            try:
                blocks = pool.allocate(str(slot), len(hashes) * page_size)
            except OutOfBlocksError:
                continue
            running[slot], table[slot, : len(blocks)] = hashes, blocks
            pages.update(zip(blocks, hashes, strict=True))
            if remap := pool.publish(str(slot), hashes):
                to_apply.append((slot, remap))
        elif action == "apply" and to_apply:
            slot, remap = to_apply.pop(rng.randrange(len(to_apply)))
            remap.apply(table[slot])
            to_commit.append(remap)
        elif action == "commit" and to_commit:
            to_commit.pop(rng.randrange(len(to_commit))).commit()
        elif action == "free" and slot in running and rng.random() < 0.5:
            del running[slot]
            pool.free(str(slot))
        elif action == "evict":
            pool.evict([rng.randrange(40)])
        for slot, hashes in running.items():
            assert [pages[page] for page in table[slot, : len(hashes)]] == hashes
        pool.check_integrity()
    for slot in running:
        pool.free(str(slot))
    assert (pool.num_free_blocks, pool.num_merged_blocks > 200) == (39, True)
