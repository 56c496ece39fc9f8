"""A real server with two data-parallel ranks and two API servers, and conversations for it."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvtide.verify import _tiny
from support.local_server import vllm_serve

FLAGS = "--data-parallel-size 2 --api-server-count 2 --kv-cache-backend kvtide"
SYSTEM_TOKENS, TURN_TOKENS = 256, 300


class Conversation(NamedTuple):
    history_tokens: int
    """The tokens of its later turns' prompts that came from the turns before."""
    hit_tokens: int


@contextmanager
def two_ranks(folder: Path, variables: Mapping[str, str] = {}) -> Iterator[httpx.Client]:
    """The model is tiny and random. The log is `folder / "ranks.log"`."""
    model = _tiny.save_dense(folder / "model")
    flags = f"{FLAGS} --max-model-len 2048 --skip-tokenizer-init --enable-prompt-tokens-details"
    flags += " --distributed-executor-backend uni --enforce-eager --num-gpu-blocks-override 2048"
    # Six processes import vLLM at once, which is slow on a few cores.
    flags += " --data-parallel-coordinator-startup-timeout-seconds 900"
    with vllm_serve(
        [str(model), *flags.split()], folder / "ranks.log", variables=variables
    ) as client:
        # Each request then has a connection of its own, so a conversation meets both API servers.
        client.headers["Connection"] = "close"
        yield client


def words(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(_tiny.VOCABULARY), k=count)


def complete(
    client: httpx.Client, prompt: list[int], rank: int | None = None, **fields: Any
) -> tuple[list[int], int]:
    """The answer, and the prompt's tokens that hit."""
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
    response = client.post("/v1/completions", json=body | fields, headers=headers)
    reply = response.raise_for_status().json()
    details = reply["usage"].get("prompt_tokens_details") or {}
    return reply["choices"][0]["token_ids"], details.get("cached_tokens", 0)


def converse(client: httpx.Client, count: int, num_turns: int, at_once: int) -> list[Conversation]:
    """Conversations that share a system prompt."""
    system = words(random.Random(f"{count} {at_once}"), SYSTEM_TOKENS)

    def one(seed: int) -> Conversation:
        rng, history, sent, hit = random.Random(f"{seed} {count} {at_once}"), system, 0, 0
        for turn in range(num_turns):
            prompt = history + words(rng, TURN_TOKENS)
            answer, num_cached = complete(client, prompt)
            if turn:
                sent, hit = sent + len(history), hit + num_cached
            history = prompt + answer
        return Conversation(sent, hit)

    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(one, range(count)))


def counted(client: httpx.Client, name: str, label: str) -> Counter[str]:
    """A counter's values, by one of its labels."""
    counts = Counter[str]()
    for family in text_string_to_metric_families(client.get("/metrics").raise_for_status().text):
        for sample in family.samples:
            if sample.name == f"vllm:{name}_total":
                counts[sample.labels[label]] += int(sample.value)
    return counts
