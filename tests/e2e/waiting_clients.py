"""`make test-long`: who waits on a real server, under stock and under kvtide.

The same clients also run on a virtual server, with step costs measured on the real one. The figures
depend on the machine's speed, so they are printed and not asserted.
"""

import asyncio
import json
import random
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count

import httpx
import pytest

from kvtide.replay._trace import digest
from kvtide.simulate._costs import Attention, StepCosts
from kvtide.simulate._engine import Engine
from kvtide.simulate._results import Results
from support.chat import MODEL
from support.elastic_server import eventually, metric
from support.local_server import vllm_serve
from support.virtual_server import Patience, Turn, VirtualServer

# The sizes suit one core, which computes a few hundred tokens a second.
BLOCK_SIZE, POOL_TOKENS, LONG, SHORT, CONTEXT = 16, 2880, 2000, 128, 640
SIZES = {"block_size": BLOCK_SIZE, "max_num_batched_tokens": 256, "max_num_seqs": 16}
PATIENCE = Patience(timeout=20)
# SmolLM2 in float32: 30 layers, each with 3 heads of 64 for keys and for values.
WEIGHT_BYTES, TOKEN_BYTES = 4 * 135e6, 30 * 2 * 3 * 64 * 4


def turn_of(text, num_tokens, num_output_tokens=2, pause=0.2):
    hashes = [digest(f"{text} {block}".encode()) for block in range(num_tokens // BLOCK_SIZE)]
    return Turn(num_tokens, hashes, num_output_tokens, pause)


def long_beside_short():
    def short_prompts(client):
        return (turn_of(f"short {client} {number}", SHORT) for number in count())

    shorts = [("short", 0.1 * client, short_prompts(client)) for client in range(6)]
    return [*shorts, ("long", 3, iter([turn_of("long", LONG)]))]


def agents_past_the_pool():
    def agent(client):
        return (turn_of(f"agent {client}", length, pause=1) for length in count(CONTEXT, 4))

    return [("agent", 0.5 * client, agent(client)) for client in range(6)]


# Each scene gives its clients, as a class, a start and turns. It lasts for this many seconds.
SCENES = {long_beside_short: 35, agents_past_the_pool: 60}


def body_of(turn):
    """Equal hashes give equal tokens."""
    blocks = (
        random.Random(seed).choices(range(1000, 20_000), k=BLOCK_SIZE) for seed in turn.hashes
    )
    prompt = [token for block in blocks for token in block] + [1] * (turn.num_tokens % BLOCK_SIZE)
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": turn.num_output_tokens, **options}


def measure_costs(server):
    """Fits a step's costs to a decode and two prefills, each alone on the server."""

    def seconds(text, num_tokens, num_output_tokens=1):
        body, start = body_of(turn_of(text, num_tokens, num_output_tokens)), time.monotonic()
        server.post("/v1/completions", json=body).raise_for_status()
        return time.monotonic() - start

    seconds("warm-up", 256, 4)
    per_decode = seconds("decode", 1, 16) / 16
    short, long = 256, 1280
    per_short_token = sum(seconds(f"prefill {number}", short) for number in range(3)) / (3 * short)
    per_long_token = seconds("prefill", long) / long
    # A token of a prompt attends to half of it on average. Noise can hide that cost.
    per_pair = max(2 * (per_long_token - per_short_token) / (long - short), 1e-12)
    per_token = per_short_token - per_pair * short / 2
    print(f"A decode takes {per_decode:.3f} s, and {long} tokens {per_long_token * long:.1f} s")
    attention = Attention(per_pair, per_read=per_decode * TOKEN_BYTES / WEIGHT_BYTES)
    return StepCosts(per_token, per_decode, [attention])


async def take_turn(http, turn, results):
    body = body_of(turn) | {"stream": True, "stream_options": {"include_usage": True}}
    start, first_token_time, events = time.monotonic(), None, []
    try:
        for _ in range(1 + PATIENCE.retries):
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(PATIENCE.timeout) as deadline,
                    http.stream("POST", "/v1/completions", json=body) as response,
                ):
                    async for line in response.raise_for_status().aiter_lines():
                        if line.startswith("data: {"):
                            deadline.reschedule(None)
                            first_token_time = first_token_time or time.monotonic()
                            events.append(json.loads(line.removeprefix("data: ")))
                break
            results.num_timeouts += 1
            await asyncio.sleep(PATIENCE.backoff)
        else:
            results.num_failed += 1
            return
    finally:
        results.first_token_seconds.append((first_token_time or time.monotonic()) - start)
    usage = events[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
        turn.num_tokens,
        turn.num_output_tokens,
    )
    results.num_answered += 1
    results.prompt_tokens += turn.num_tokens
    results.hit_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


async def measure(url, clients, seconds):
    by_class = defaultdict(lambda: Results(seconds))

    async def converse(results, after, turns):
        await asyncio.sleep(after)
        for turn in turns:
            await take_turn(http, turn, results)
            await asyncio.sleep(turn.pause)

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for client_class, after, turns in clients:
                    tasks.create_task(converse(by_class[client_class], after, turns))
    return by_class


def simulate(backend, costs, clients, seconds):
    engine = Engine.dense(costs, POOL_TOKENS, TOKEN_BYTES, BLOCK_SIZE)
    server = VirtualServer(backend, engine, **SIZES)
    for client_class, after, turns in clients:
        server.connect(turns, after, client_class, PATIENCE)
    server.run(seconds=seconds)
    return server.results_by_class


def print_row(label, results):
    waits = ", ".join(f"{results.ttft(percentile):.1f}" for percentile in (50, 90, 100))
    print(
        f"{label:<18}{results.per_minute:5.1f} a minute, {results.hit_rate:4.0%} hit. "
        f"Median, p90 and worst wait: {waits} s. "
        f"{results.num_timeouts} timed out, {results.num_failed} failed."
    )


@pytest.mark.parametrize("backend", ["default", "kvtide"], ids=["stock", "kvtide"])
def test_clients_get_whole_answers_and_aborts_leave_nothing_behind(backend, tmp_path):
    flags = f"""{MODEL} --skip-tokenizer-init --enable-prompt-tokens-details --max-model-len 2048
        --num-gpu-blocks-override {POOL_TOKENS // BLOCK_SIZE}""".split()
    flags += [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
    flags += ["--kv-cache-backend", backend] if backend == "kvtide" else []
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    with vllm_serve(flags, tmp_path / "log") as server:
        assert ("kvtide_held_seconds" in server.get("/metrics").text) == (backend == "kvtide")
        costs = measure_costs(server)
        for scene, seconds in SCENES.items():
            measured = asyncio.run(measure(server.base_url, scene(), seconds))
            simulated = simulate(backend, costs, scene(), seconds)
            for client_class, results in measured.items():
                print_row(f"{client_class}, measured", results)
                print_row(f"{client_class}, simulated", simulated[client_class])
            eventually(lambda: not any(metric(server, gauge) for gauge in gauges))
            server.post("/v1/completions", json=body_of(turn_of("after", 32))).raise_for_status()
