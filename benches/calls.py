"""Single calls from Python, under stock and under kvtide."""

import time
from collections.abc import Callable

import numpy as np
from vllm.v1.core.block_pool import BlockPool as StockPool

import kvtide
from kvtide.vllm._hashing import hash_in_rust
from support.bare_scheduler import VOCAB_SIZE, new_request, stock_hasher

PROMPT_TOKENS = 100_000
_POOL_BLOCKS = 1_000_000
_ROUNDS = 25


def allocate_and_free(num_blocks: int) -> tuple[float, float]:
    """Seconds for one allocation and its free, in a pool that is half in use."""
    stock_pool, pool = StockPool(_POOL_BLOCKS, True, 16), kvtide.BlockPool(_POOL_BLOCKS, 16)
    for number in range(_POOL_BLOCKS // 200):
        stock_pool.get_new_blocks(100)
        pool.allocate(str(number), 1600)
    repeats, num_tokens = range(10 + 5000 // num_blocks), 16 * num_blocks

    def stock() -> None:
        for _ in repeats:
            stock_pool.free_blocks(stock_pool.get_new_blocks(num_blocks))

    def ours() -> None:
        for _ in repeats:
            pool.allocate("request", num_tokens)
            pool.free("request")

    return _best_in_turns(stock, ours, len(repeats))


def hash_prompt(algorithm: str, block_size: int) -> tuple[float, float]:
    """Seconds to hash one long prompt."""
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=PROMPT_TOKENS, dtype=np.int32)
    request = new_request("request", tokens, 1, hasher=None)
    stock = stock_hasher(block_size, algorithm)
    ours = hash_in_rust(stock, algorithm, block_size, 0)
    return _best_in_turns(lambda: stock(request), lambda: ours(request), 1)


def _best_in_turns(
    stock: Callable[[], object], ours: Callable[[], object], repeats: int
) -> tuple[float, float]:
    rounds = [(_seconds(stock), _seconds(ours)) for _ in range(_ROUNDS)]
    return min(r[0] for r in rounds) / repeats, min(r[1] for r in rounds) / repeats


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
