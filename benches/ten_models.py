"""Ten 8B models with their default contexts and long idle spells, on one simulated 80 GiB GPU.

The engine loops, the schedulers and the ledger are real. There is no model: a step takes 20 ms of
virtual time, and copying the weights to or from the host takes 0.8 s.
"""

import os

os.environ["KVTIDE_CPU"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import random
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from vllm.v1.engine import FinishReason

from private_ledger import private_ledger
from support.bare_scheduler import VOCAB_SIZE
from support.simulated_engine import GIB, Gpu, Model, Simulation, simulation

NUM_MODELS, SECONDS = 10, 1800
# A model has a user for a minute or so, and then none for eight minutes on average.
MEAN_IDLE_SECONDS, TURNS, THINKING_SECONDS = 480, (4, 12), (3, 12)
# One conversation in eight is about a document, whose KV cache takes 12 GiB.
DOCUMENT_TOKENS, DOCUMENT_SHARE = 100_000, 1 / 8


class Arrival(NamedTuple):
    time: float
    model: int
    prompt: list[int]


def conversations(model: int) -> Iterator[Arrival]:
    rng, documents, now = random.Random(model), random.Random(f"documents {model}"), 0.0
    while (now := now + rng.expovariate(1 / MEAN_IDLE_SECONDS)) < SECONDS:
        prompt = rng.choices(range(VOCAB_SIZE), k=1000)
        if documents.random() < DOCUMENT_SHARE:
            prompt += documents.choices(range(VOCAB_SIZE), k=DOCUMENT_TOKENS)
        for _ in range(rng.randint(*TURNS)):
            prompt = prompt + rng.choices(range(VOCAB_SIZE), k=200)
            yield Arrival(now, model, prompt)
            now += rng.uniform(*THINKING_SECONDS)


def start_engines(world: Simulation, sleep_after_s: float | None) -> None:
    """Starts models until all have started, or one is refused."""
    gpu = Gpu("simulated", 80 * GIB)
    for index in range(NUM_MODELS):
        try:
            world.start(
                f"model {index}", [gpu], Model(), makes_room=True, sleep_after_s=sleep_after_s
            )
        except ValueError:
            return


def report(label: str, world: Simulation, arrivals: list[Arrival]) -> None:
    start, sent, num_wakes = world.now, [], 0
    for arrival in (it for it in arrivals if it.model < len(world.engines)):
        world.run(start + arrival.time - world.now)
        engine = world.engines[arrival.model]
        num_wakes += engine.is_asleep and not engine.scheduler.requests
        sent.append((engine, engine.send(arrival.prompt, 50), world.now, len(arrival.prompt)))
    while not all(name in engine.last_outputs for engine, name, _, _ in sent):
        world.step()
    served = [it for it in sent if it[0].last_outputs[it[1]].finish_reason == FinishReason.LENGTH]
    waits = [engine.first_outputs[name][0] - time for engine, name, time, _ in served]
    hit_rate = sum(engine.hits[name] for engine, name, _, _ in served) / sum(it[3] for it in served)
    median, p99 = statistics.median(waits), statistics.quantiles(waits, n=100)[-1]
    print(
        f"{label:<20}{len(world.engines):>7}{f'{len(served)}/{len(arrivals)}':>10}{num_wakes:>10}"
        f"{hit_rate:>10.1%}{median:>13.2f}{p99:>10.2f}"
    )


def main() -> None:
    arrivals = sorted(it for model in range(NUM_MODELS) for it in conversations(model))
    print(f"{'simulated':<20}{'models':>7}{'served':>10}{'wake-ups':>10}{'hit rate':>10}", end="")
    print(f"{'median TTFT':>13}{'p99 TTFT':>10}   (times are in seconds)")
    for sleep_after_s in (None, 30, 600):
        with private_ledger(), simulation() as world:
            start_engines(world, sleep_after_s)
            label = "no sleep" if sleep_after_s is None else f"sleep after {sleep_after_s} s"
            report(label, world, arrivals)


if __name__ == "__main__":
    main()
