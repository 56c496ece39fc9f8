"""Three engines with bursts out of phase: one shared budget, beside three fixed thirds.

The schedulers, controllers and ledger are real. There is no model, and time is counted in steps.
"""

import os

os.environ["KVTIDE_CPU"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm.v1.outputs import ModelRunnerOutput

from kvtide._native import NudgeListener
from private_ledger import private_ledger
from support.bare_elastic import share_memory
from support.bare_scheduler import (
    VOCAB_SIZE,
    build_scheduler,
    engine_config,
    new_request,
    stock_hasher,
)

BLOCK_SIZE, BUDGET_BLOCKS, EXTENT_SIZE = 16, 18_000, 32
STEP_SECONDS = 0.02
# Each engine has a burst in every third period, and a twentieth of that traffic in the others.
PERIOD_STEPS, NUM_PERIODS = 3000, 6
BURST_RATE, QUIET_RATE = 0.3, 0.015
NUM_DOCUMENTS = 96


@dataclass
class Tally:
    waits: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    hit_tokens: int = 0
    preemptions: int = 0


class Engine:
    """Answers questions about documents of 1,000 to 3,000 tokens."""

    def __init__(self, index: int, is_elastic: bool, tally: Tally, clock: Callable[[], float]):
        config = engine_config(
            "kvtide", block_size=BLOCK_SIZE, max_model_len=4096, max_num_batched_tokens=2048
        )
        self._scheduler = build_scheduler(config, BUDGET_BLOCKS // (1 if is_elastic else 3))
        self._index, self._tally, self._rng = index, tally, random.Random(index)
        self._hasher = stock_hasher(BLOCK_SIZE)
        self._documents = [self._text(1000, 3000) for _ in range(NUM_DOCUMENTS)]
        self._arrivals: dict[str, int] = {}
        self._controller = None
        if is_elastic:
            self._controller, self._account = share_memory(
                self._scheduler, str(index), BUDGET_BLOCKS, EXTENT_SIZE, clock=clock
            )
            self._nudges = NudgeListener([self._account.id])

    def arrive(self, now: int) -> None:
        is_burst = now // PERIOD_STEPS % 3 == self._index
        if self._rng.random() < (BURST_RATE if is_burst else QUIET_RATE):
            prompt = self._rng.choice(self._documents) + self._text(20, 100)
            request = new_request(str(now), prompt, self._rng.randint(50, 300), self._hasher)
            self._scheduler.add_request(request)
            self._arrivals[request.request_id] = now

    def step(self, now: int) -> bool:
        """Returns whether there was work."""
        scheduler, tally = self._scheduler, self._tally
        if not scheduler.has_requests():
            if self._controller and (self._nudges.wait(0) or self._controller.is_poll_due()):
                self._controller.poll(has_work=False)
            return False
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        for new in step.scheduled_new_reqs:
            if (arrival := self._arrivals.pop(new.req_id, None)) is not None:
                tally.waits.append(now - arrival)
                tally.prompt_tokens += scheduler.requests[new.req_id].num_prompt_tokens
                tally.hit_tokens += new.num_computed_tokens
        tally.preemptions += len(step.preempted_req_ids or ())
        sampled = [[] if scheduler.requests[n].is_prefill_chunk else [int(n)] for n in names]
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
        return True

    def _text(self, shortest: int, longest: int) -> list[int]:
        return self._rng.choices(range(VOCAB_SIZE), k=self._rng.randint(shortest, longest))


def run(is_elastic: bool) -> Tally:
    tally, now = Tally(), 0
    engines = [Engine(it, is_elastic, tally, lambda: now * STEP_SECONDS) for it in range(3)]
    while sum(engine.step(now) for engine in engines) or now < PERIOD_STEPS * NUM_PERIODS:
        now += 1
        if now < PERIOD_STEPS * NUM_PERIODS:
            for engine in engines:
                engine.arrive(now)
    return tally


def main() -> None:
    print(f"{'':<14}{'requests':>10}{'hit rate':>10}{'mean wait':>11}{'p99 wait':>10}", end="")
    print(f"{'preemptions':>13}   (waits are in steps)")
    for label, is_elastic in (("fixed thirds", False), ("one budget", True)):
        with private_ledger():
            tally = run(is_elastic)
        mean, p99 = statistics.mean(tally.waits), statistics.quantiles(tally.waits, n=100)[-1]
        print(
            f"{label:<14}{len(tally.waits):>10,}{tally.hit_tokens / tally.prompt_tokens:>10.1%}"
            f"{mean:>11.1f}{p99:>10.0f}{tally.preemptions:>13,}"
        )


if __name__ == "__main__":
    main()
