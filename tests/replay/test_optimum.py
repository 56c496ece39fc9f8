import functools
import random
from itertools import combinations

import pytest

from kvtide.replay._optimum import Optimum
from kvtide.replay._prompts import TracePrompt

BLOCK = 2


def random_prompts(rng):
    words = ["".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(9)]
    # The blocks past a prompt's length are its answer's.
    return [
        TracePrompt(
            rng.randint(1, BLOCK * len(word) + BLOCK - 1), [word[: i + 1] for i in range(len(word))]
        )
        for word in words
    ]


def best_by_search(prompts, num_blocks):
    """Tries every choice of blocks to keep after every request."""

    @functools.cache
    def best(number, cached):
        if number == len(prompts):
            return 0
        length, hashes, *_ = prompts[number]
        reusable = hashes[: (length - 1) // BLOCK]
        hit = next((i for i, it in enumerate(reusable) if it not in cached), len(reusable))
        known = sorted({*cached, *hashes})
        choices = combinations(known, min(num_blocks, len(known)))
        return hit * BLOCK + max(best(number + 1, kept) for kept in choices)

    return best(0, ())


@pytest.mark.parametrize("seed", range(40))
def test_the_optimum_is_what_a_full_search_finds(seed):
    prompts = random_prompts(random.Random(seed))
    optimum = Optimum(prompts, BLOCK, BLOCK)
    for num_blocks in range(5):
        assert optimum.hit_tokens(num_blocks) == best_by_search(prompts, num_blocks)
    assert optimum.max_hit_tokens == best_by_search(prompts, 99)
