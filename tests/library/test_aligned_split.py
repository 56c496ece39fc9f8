import random

import pytest

from kvtide import InvalidArgumentError, aligned_split


def chunk_ends(num_tokens, budget, start=0, **more):
    ends = [start]
    while ends[-1] < num_tokens:
        ends.append(ends[-1] + aligned_split(ends[-1], num_tokens, budget=budget, **more))
    return ends[1:]


def test_chunks_end_on_boundaries_and_the_last_one_is_kept():
    assert chunk_ends(5000, 4000, block_size=1600) == [3200, 4800, 5000]
    assert chunk_ends(3602, 8192, block_size=1600) == [3200, 3602]


def test_a_chunk_that_starts_inside_a_block_stops_at_its_end():
    assert chunk_ends(3602, 8192, start=2531, block_size=1600) == [3200, 3602]
    assert chunk_ends(9000, 8192, start=2531, block_size=1600) == [3200, 8000, 9000]


def test_a_budget_below_a_block_advances_inside_it():
    assert chunk_ends(3300, 1000, block_size=1600) == [1000, 1600, 2600, 3200, 3300]


def test_a_resumed_request_is_split_through_its_output_and_not_while_it_decodes():
    resumed = {"block_size": 16, "num_prompt_tokens": 10}
    assert chunk_ends(60, 20, **resumed) == [16, 32, 48, 60]
    assert aligned_split(59, 60, budget=20, **resumed) == 1


def test_no_chunk_hides_a_boundary_that_the_next_would_have_to_claim():
    rng = random.Random(0)
    for _ in range(5000):
        size, length, budget = rng.randint(1, 20), rng.randint(1, 100), rng.randint(1, 50)
        start, prompt = rng.randrange(length), rng.randint(0, length)
        end = start + aligned_split(
            start, length, budget=budget, block_size=size, num_prompt_tokens=prompt
        )
        assert start < end <= min(start + budget, length)
        if (end - 1) // size > start // size:
            assert start % size == 0
            assert end % size == 0


def test_there_is_no_chunk_without_budget_or_tokens():
    assert aligned_split(3, 9, budget=0, block_size=4) == 0
    assert aligned_split(9, 9, budget=5, block_size=4) == 0


def test_the_largest_counts_do_not_overflow():
    most = 2**63 - 1
    assert aligned_split(0, most, budget=most, block_size=2) == most - 1
    assert aligned_split(most - 2, most, budget=most, block_size=2**32 - 1) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_computed": 11}, "10 tokens cannot have 11 computed"),
        ({"num_prompt_tokens": 11}, "11 in its prompt"),
        ({"block_size": 0}, "block_size must be from 1"),
        ({"budget": -1}, "expected a count from 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    good = {"num_computed": 0, "num_tokens": 10, "budget": 8, "block_size": 4}
    with pytest.raises(InvalidArgumentError, match=message):
        aligned_split(**good | arguments)
