"""An elastic pool that shrinks by value, and moves what is left. The oracle checks every touch."""

import random
from collections import Counter

import pytest

from support.oracle.elastic import CrowdedTraffic, Device, Neighbour, UnmappedError
from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation
from support.oracle.traffic import random_engine

pytestmark = pytest.mark.usefixtures("ledger")
POOL, EXTENT = 480, 8
SIZES = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 16, "block_size": 4}


def elastic(**settings):
    engine = CheckedEngine("kvtide", POOL, **SIZES | settings)
    return engine, Device(engine, EXTENT, POOL)


def shrink(device, num_blocks):
    neighbour = Neighbour(POOL)
    neighbour.account.set_quota(POOL - num_blocks, POOL, 0, POOL)
    neighbour.want(POOL - num_blocks)
    device.idle()
    assert neighbour.want(POOL - num_blocks)


class Chats:
    """Conversations that grow turn by turn, so that each one's blocks lie all over the pool."""

    def __init__(self, engine):
        self._engine, self._rng = engine, random.Random(0)
        self._prompts = [[100 + it] * 8 for it in range(40)]

    def run(self, num_turns):
        """Returns the tokens that were hit."""
        hits = 0
        for prompt in self._rng.choices(self._prompts, k=num_turns):
            prompt += self._rng.choices(range(50), k=8)
            hits += self._engine.serve(prompt)
        return hits


@pytest.mark.parametrize("size", [POOL * 3 // 4, POOL // 2])
def test_a_shrunk_pool_hits_as_one_that_always_had_that_size(size):
    engine, device = elastic()
    shrunk, always = Chats(engine), Chats(CheckedEngine("kvtide", size, **SIZES))
    assert shrunk.run(240) > always.run(240)
    assert len(device.mapped) * EXTENT == POOL
    shrink(device, size)
    assert shrunk.run(20) >= 0.9 * always.run(20) > 0


def test_a_hinted_prefix_goes_last():
    engine, device = elastic()
    engine.serve([1] * 41)
    Chats(engine).run(100)
    engine.serve(hinted := [2] * 41, xargs={"kvtide_ttl_s": 3600})
    Chats(engine).run(240)
    shrink(device, POOL // 4)
    assert [engine.serve(hinted), engine.serve([1] * 41)] == [40, 0]


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("dedup", [False, True])
def test_running_requests_move_and_the_rest_is_back_within_ten_steps(dedup, async_scheduling):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"dedup": dedup}}
    engine, device = elastic(async_scheduling=async_scheduling, additional_config=chosen)
    Chats(engine).run(300)
    prompts = {str(it): [it] * 9 for it in range(13)}
    requests = [engine.add(name, prompt, 40) for name, prompt in prompts.items()]
    while min(it.num_output_tokens for it in requests) < 8:
        engine.step()
    size = POOL // 2
    used = set().union(*map(engine.held_by, prompts))
    assert len({it // EXTENT for it in used}) > len(used) // EXTENT + 8, "they are not scattered"

    device.keep_at_most(size // 3 * 2)
    for _ in range(10):
        engine.step()
    assert len(device.mapped) * EXTENT <= size // 3 * 2
    assert used - set().union(*map(engine.held_by, prompts))
    engine.drain()
    assert not any(it.num_preemptions for it in requests)
    assert all(engine.answers[name] == continuation(it, 40) for name, it in prompts.items())


class CountingMoves(CrowdedTraffic):
    def _step(self):
        before = {name: self.engine.held_by(name) for name in self.scheduler.requests}
        step = super()._step()
        sources = {source for source, _ in step.kv_cache_block_copies or ()}
        self.seen["moves"] += len(sources)
        self.seen["moves in use"] += any(sources & blocks for blocks in before.values())


@pytest.mark.parametrize("dedup", [False, True])
@pytest.mark.parametrize("model", ["dense", "window", "hybrid"])
def test_random_traffic_with_two_steps_in_flight(model, dedup, pytestconfig):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"dedup": dedup}}
    fixed = {"async_scheduling": True, "kv_transfer_config": None, "additional_config": chosen}
    seen = Counter()
    for seed in range(pytestconfig.getoption("--oracle-seeds") // 8):
        print("seed", seed)
        seen += CountingMoves(random_engine(model, seed, pool_factors=(2, 3), **fixed)).run(500)
    assert seen["moves"] > seen["moves in use"] > 0


def test_the_oracle_catches_a_source_that_is_unmapped_before_its_copy():
    engine, device = elastic()
    Chats(engine).run(240)
    device.keep_at_most(POOL // 2)
    step = engine.scheduler.schedule()
    # The step is acknowledged before the worker has made its copies.
    engine.manager.core.ack(step.kvtide.step_id)
    device.controller.poll(has_work=False)
    with pytest.raises(UnmappedError):
        engine.worker.apply_ops(step)
