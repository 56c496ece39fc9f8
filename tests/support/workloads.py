"""Requests to benchmark on."""

import random
from pathlib import Path

from kvtide.replay._synthetic import synthetic_trace
from kvtide.replay._trace import TOKENS_PER_ID, Request, digest, load_trace

MAX_MODEL_LEN = 1 << 18


def first_requests(trace: Path | None, count: int) -> list[Request]:
    """Of a trace that `kvtide replay` reads, or else of its synthetic workload."""
    if trace is None:
        return synthetic_trace(count).requests
    requests = load_trace(trace, token_block_size=TOKENS_PER_ID).requests[:count]
    if (longest := max(request.num_tokens for request in requests)) >= MAX_MODEL_LEN:
        raise ValueError(
            f"{str(trace)!r} has a prompt of {longest} tokens; the limit is {MAX_MODEL_LEN - 1}"
        )
    return requests


def short_prompts(count: int, num_output_tokens: int) -> list[Request]:
    """Unrelated prompts of up to 64 tokens, where a fixed cost for each call would show."""
    rng = random.Random(0)
    return [
        Request(rng.randint(4, 64), num_output_tokens, [digest(b"%d" % i)]) for i in range(count)
    ]
