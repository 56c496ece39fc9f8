"""What kvtide says that LRU would have hit, beside stock vLLM's scheduler with each pool."""

import random

import pytest

from support.bare_scheduler import attention_group
from support.oracle.engine import CheckedEngine
from support.oracle.host import HostTransfers, with_host
from support.oracle.memory import continuation
from support.oracle.models import hybrid, window_group

BLOCK, POOL = 4, 48
SIZES = {"max_model_len": 128, "max_num_batched_tokens": 128, "block_size": BLOCK}


def chat(engine):
    """Chats that go on, fork or start again. Returns the tokens that hit, and all prompt tokens."""
    rng, chats, hit, total = random.Random(0), [[] for _ in range(24)], 0, 0
    for _ in range(200):
        history = chats[int(len(chats) * rng.random() ** 2)]
        if not 0 < len(history) < 80:
            history[:] = [rng.randrange(3)] * 9
        if rng.random() < 0.2:
            del history[rng.randint(1, len(history)) :]
        history += rng.choices(range(50), k=rng.randint(1, 12))
        num_tokens, total = rng.randint(1, 12), total + len(history)
        hit += engine.serve(list(history), max_tokens=num_tokens)
        history += continuation(history, num_tokens)
    return hit, total


def estimates_and_stocks_hits(groups, **settings):
    engine = CheckedEngine("kvtide", POOL, groups=groups, **SIZES, **settings)
    if engine.manager.host is not None:
        HostTransfers(engine)
    _, total = chat(engine)
    estimates = engine.manager.core.lru_hit_tokens
    pools = {it: CheckedEngine("default", it * POOL, groups=groups, **SIZES) for it in estimates}
    return estimates, {scale: chat(it)[0] for scale, it in pools.items()}, total


@pytest.mark.parametrize("settings", [{}, with_host(100)], ids=["device", "with a host tier"])
def test_in_a_small_pool_they_are_exact(settings):
    estimates, hits, _ = estimates_and_stocks_hits([attention_group(BLOCK)], **settings)
    assert estimates == hits
    assert 0 < hits[1] < hits[2] < hits[4] < hits[8]


@pytest.mark.parametrize(
    ("groups", "error"),
    # Stock also hits between checkpoints, where the windows of short turns overlap.
    [(hybrid(BLOCK), 0.01), ([attention_group(BLOCK), window_group(BLOCK, 10)], 0.05)],
    ids=["hybrid", "window"],
)
def test_with_checkpoints_they_are_close(groups, error):
    estimates, hits, total = estimates_and_stocks_hits(groups)
    assert estimates == pytest.approx(hits, abs=error * total)


def test_a_reset_empties_the_simulated_pools_too():
    engine = CheckedEngine("kvtide", POOL, **SIZES)
    engine.serve([1] * 9)
    engine.serve([1] * 9)
    assert engine.scheduler.reset_prefix_cache()
    engine.serve([1] * 9)
    assert engine.manager.core.lru_hit_tokens == {1: 8, 2: 8, 4: 8, 8: 8}
