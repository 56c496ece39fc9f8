"""Made-up clients for the simulator."""

import random
from itertools import count

from kvtide.replay._requests import TOKENS_PER_ID, digest
from kvtide.simulate._clients import Client, Turn, random_pause


def generated_agent(seed: int, median_pause: float = 8) -> Client:
    """A coding agent. Its context starts near 30,000 tokens, and grows for 20 to 60 turns."""
    rng = random.Random(seed)
    for task in count():
        length = round(30_000 * rng.lognormvariate(0, 0.3))
        for _ in range(rng.randint(20, 60)):
            blocks = range(length // TOKENS_PER_ID)
            hashes = [digest(b"%d %d %d" % (seed, task, block)) for block in blocks]
            num_output = 1 + round(rng.expovariate(1 / 300))
            yield Turn(length, hashes, num_output, random_pause(rng, median_pause))
            length = min(length + num_output + round(1500 * rng.lognormvariate(0, 1)), 200_000)


def unrelated_prompts(name: str, num_tokens: int, num_output_tokens: int = 200) -> Client:
    """Prompts that share nothing, with no pause between them, as a batch job sends."""
    for number in count():
        blocks = range(num_tokens // TOKENS_PER_ID)
        hashes = [digest(f"{name} {number} {block}".encode()) for block in blocks]
        yield Turn(num_tokens, hashes, num_output_tokens)
