"""What a large elastic pool costs: to map it, to step in it, and in hits as it shrinks."""

import os

os.environ["KVTIDE_CPU"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import gc
import random
import time
from itertools import count
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from kvtide._native import list_engines, set_limit
from private_ledger import private_ledger
from support.bare_elastic import share_memory
from support.bare_scheduler import (
    VOCAB_SIZE,
    build_scheduler,
    engine_config,
    new_request,
    stock_hasher,
)

BLOCK_SIZE, EXTENT_SIZE = 16, 32
CHAT_BLOCKS, NUM_CHATS = 30_000, 600


class Engine:
    """A scheduler with no model, whose maps take no time."""

    def __init__(self, num_blocks: int, is_elastic: bool = True) -> None:
        config = engine_config("kvtide", block_size=BLOCK_SIZE, max_num_batched_tokens=8192)
        config.model_config.max_model_len = 16_384
        self.scheduler = build_scheduler(config, num_blocks)
        manager: Any = self.scheduler.kv_cache_manager
        self.core, self._names = manager.core, map(str, count())
        if is_elastic:
            self.controller, self.account = share_memory(self.scheduler, "large", None, EXTENT_SIZE)

    def add(self, prompt: list[int], num_tokens: int) -> None:
        request = new_request(next(self._names), prompt, num_tokens, stock_hasher(BLOCK_SIZE))
        self.scheduler.add_request(request)

    def step(self) -> int:
        """Returns the tokens that new requests hit."""
        step, requests = self.scheduler.schedule(), self.scheduler.requests
        names = list(step.num_scheduled_tokens)
        sampled = [[] if requests[name].is_prefill_chunk else [0] for name in names]
        self.scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
        return sum(it.num_computed_tokens for it in step.scheduled_new_reqs)

    def serve(self, prompt: list[int]) -> int:
        self.add(prompt, 1)
        hit = 0
        while self.scheduler.has_requests():
            hit += self.step()
        return hit


def freeze_heap() -> None:
    """As vLLM's engine does after start-up. A full collection would walk all of vLLM's objects."""
    gc.collect()
    gc.freeze()


def seconds_to_map(num_blocks: int) -> float:
    engine = Engine(num_blocks)
    freeze_heap()
    start = time.thread_time()
    engine.controller._call(engine.core.grow(num_blocks // EXTENT_SIZE))
    assert engine.core.num_empty == num_blocks - 1
    return time.thread_time() - start


def steady_steps(num_blocks: int, seconds: float) -> list[float]:
    """The sorted times of steps in a full pool, in which 8 requests come, decode and end."""
    engine, rng, times = Engine(num_blocks), random.Random(0), []
    text = rng.choices(range(VOCAB_SIZE), k=16_000)
    while not engine.core.num_evicted:
        engine.serve([rng.randrange(VOCAB_SIZE), rng.randrange(VOCAB_SIZE), *text])
    freeze_heap()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if len(engine.scheduler.requests) < 8:
            engine.add(rng.choices(range(VOCAB_SIZE), k=500), rng.randint(100, 300))
        start = time.thread_time()
        engine.step()
        times.append(time.thread_time() - start)
    return sorted(times)


def hits_of_next_turns(num_blocks: int, limit: int | None = None) -> int:
    """Chats fill the pool. It is then limited, and a tenth of them take another turn."""
    engine, rng = Engine(num_blocks, is_elastic=limit is not None), random.Random(0)
    chats: list[list[int]] = [[] for _ in range(NUM_CHATS)]

    def take_turn(chat: list[int]) -> int:
        chat += rng.choices(range(VOCAB_SIZE), k=rng.randint(50, 350))
        return engine.serve(chat)

    for chat in rng.choices(chats, k=5 * NUM_CHATS):
        take_turn(chat)
    if limit is not None:
        set_limit(engine.account.id, limit)
        while list_engines()[0][0]["mapped_bytes"] > limit:
            engine.controller.poll(has_work=False)
            engine.step()
    return sum(map(take_turn, rng.sample(chats, NUM_CHATS // 10)))


def main() -> None:
    for num_blocks in (1 << 20, 1 << 22):
        with private_ledger():
            print(f"Mapping {num_blocks:,} blocks takes {seconds_to_map(num_blocks):.2f} s")
    with private_ledger():
        times = [1000 * it for it in steady_steps(1 << 20, seconds=10)]
    print(
        f"Of {len(times):,} steps in a full pool of {1 << 20:,} blocks, the median takes "
        f"{times[len(times) // 2]:.2f} ms, and the slowest {times[-1]:.2f} ms"
    )
    for size in (CHAT_BLOCKS * 3 // 4, CHAT_BLOCKS // 2):
        with private_ledger():
            share = hits_of_next_turns(CHAT_BLOCKS, size) / hits_of_next_turns(size)
        print(f"Shrunk to {size:,} blocks, a pool hits {share:.0%} of one that never had more")


if __name__ == "__main__":
    main()
