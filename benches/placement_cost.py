"""The CPU time that placement adds to an API server, from a request's arrival to its end."""

import os

os.environ["KVTIDE_CPU"] = "1"

import random
import statistics
import time

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import _with_packed_prompt

from kvtide._placement import Placement
from kvtide.vllm._placement.prompts import Context

_TURNS, _TURN_TOKENS = 60, 16


def milliseconds(num_tokens: int, num_ranks: int) -> tuple[float, ...]:
    """The medians over one conversation's turns: to place, at the end, and vLLM's own packing."""
    placement, rng, times = Placement(num_ranks), random.Random(0), []
    tokens = rng.choices(range(150_000), k=num_tokens)
    for turn in range(_TURNS):
        answer = rng.choices(range(150_000), k=_TURN_TOKENS)
        request = EngineCoreRequest("", tokens, None, SamplingParams(), None, 0, None, "salt", None)
        start = time.thread_time()
        request = _with_packed_prompt(request)
        packed = time.thread_time()
        context = Context(request, {})
        placement.place(turn, context.as_prompt(), now=turn)
        placed = time.thread_time()
        context.answer += answer
        placement.on_first_token(turn, len(tokens) if turn else 0)
        placement.on_end(turn, turn, len(answer), context.as_prompt())
        times.append((placed - packed, time.thread_time() - placed, packed - start))
        tokens = tokens + answer
    return tuple(1000 * statistics.median(column) for column in zip(*times, strict=True))


def main() -> None:
    print(" Tokens  Ranks  To place, ms  At the end  vLLM's packing of the tokens")
    for num_tokens, num_ranks in ((1_000, 4), (100_000, 4), (100_000, 32)):
        place, end, packing = milliseconds(num_tokens, num_ranks)
        print(f"{num_tokens:7,}{num_ranks:7}{place:14.2f}{end:12.2f}{packing:8.2f}")


if __name__ == "__main__":
    main()
