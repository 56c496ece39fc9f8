"""What kvtide says that LRU would have hit, beside stock vLLM's scheduler with each pool."""

import random

import pytest

from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import TracePrompt
from kvtide.replay._requests import Prefixes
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


def repeats(engine):
    """Prompts that come again and again, with the same answers. Some end with a whole block."""
    rng = random.Random(0)
    prompts = [rng.choices(range(50), k=rng.choice([16, 18])) for _ in range(30)]
    asked = [prompts[int(len(prompts) * rng.random() ** 2)] for _ in range(200)]
    return sum(engine.serve(list(it), max_tokens=12) for it in asked), sum(map(len, asked))


def estimates_and_stocks_hits(groups, traffic=chat, num_blocks=POOL, **settings):
    engine = CheckedEngine("kvtide", num_blocks, groups=groups, **SIZES, **settings)
    if engine.manager.host is not None:
        HostTransfers(engine)
    _, total = traffic(engine)
    estimates = engine.manager.core.lru_hit_tokens
    pools = {
        it: CheckedEngine("default", it * num_blocks, groups=groups, **SIZES) for it in estimates
    }
    return estimates, {scale: traffic(it)[0] for scale, it in pools.items()}, total


@pytest.mark.parametrize("settings", [{}, with_host(100)], ids=["device", "with a host tier"])
def test_in_a_small_pool_they_are_exact(settings):
    estimates, hits, _ = estimates_and_stocks_hits([attention_group(BLOCK)], **settings)
    assert estimates == hits
    assert 0 < hits[1] < hits[2] < hits[4] < hits[8]


def test_blocks_that_stock_computes_twice_take_room_twice():
    estimates, hits, _ = estimates_and_stocks_hits([attention_group(BLOCK)], repeats)
    assert estimates == hits
    assert hits[1] < hits[2] < hits[4]


def replayed(prompts, num_blocks, policy, tail=1):
    """An engine that has served these prompts, each a list of names of blocks, and its hits."""
    engine = Engine(Geometry.dense(BLOCK), num_blocks, policy)
    engine._core.enable_lru_estimates()
    chains = (Prefixes().of(repr(name).encode() for name in it) for it in prompts)
    traced = [TracePrompt(BLOCK * len(it) + tail, it) for it in chains]
    return engine._core, sum(engine.serve(traced, lambda _: None))


def test_in_a_large_pool_a_prompt_may_branch_off_at_any_block():
    """Documents get questions, and many come back only after the real pool has lost them."""
    rng = random.Random(0)
    documents = [[name] * rng.randint(1, 60) for name in range(3000)]
    prompts = [
        document[: rng.randint(len(document) // 2, len(document))] + [-number] * rng.randint(1, 9)
        for number, document in enumerate(rng.choices(documents, k=8000), 1)
    ]
    estimates = replayed(prompts, 20_000, "adaptive")[0].lru_hit_tokens
    hits = {scale: replayed(prompts, scale * 20_000, "lru")[1] for scale in estimates}
    assert estimates == pytest.approx(hits, rel=0.002)
    assert hits[1] < hits[2] < hits[4]


def test_in_a_large_pool_a_repeat_leaves_a_copy_of_its_last_block_only():
    prompts = [[name] * 16 for name in random.Random(0).choices(range(4000), k=12_000)]
    estimate = replayed(prompts, 40_000, "adaptive", tail=0)[0].lru_hit_tokens[1]
    assert estimate == pytest.approx(replayed(prompts, 40_000, "lru", tail=0)[1], rel=0.002)


def test_what_the_simulation_has_no_memory_for_does_not_pass_for_a_gain():
    prompts = [[name] for name in range(270_000)]
    core, hit = replayed(prompts + prompts[:1000], 300_000, "lru")
    assert set(core.lru_hit_tokens.values()) == {hit} == {1000 * BLOCK}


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
