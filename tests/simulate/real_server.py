"""`make test-long`: a real server's recording at one load predicts its throughput at others.

The loads take turns, so that each meets the same changes in the machine's speed. The simulation
gets only the lines that were recorded under the first load.
"""

import asyncio
import json
import random
from contextlib import suppress
from itertools import count

import httpx
import pytest

from kvtide.cli import main
from kvtide.simulate._results import Results
from support import tiny_models
from support.elastic_server import eventually, metric
from support.local_server import vllm_serve

# The pool holds the contexts of six clients.
POOL_TOKENS, FIRST_PROMPT, NUM_TURNS, PAUSE = 2400, 300, 8, 1
RECORDED_CLIENTS, FEW_CLIENTS, MANY_CLIENTS = 4, 2, 12
NUM_ROUNDS, SECONDS = 2, 40


async def converse(http, rng, results):
    prompt = rng.choices(range(tiny_models.VOCABULARY), k=FIRST_PROMPT)
    for _ in range(NUM_TURNS):
        options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body = {"prompt": prompt, "max_tokens": rng.randint(2, 6), **options}
        reply = (await http.post("/v1/completions", json=body)).raise_for_status().json()
        results.num_answered += 1
        results.prompt_tokens += len(prompt)
        results.hit_tokens += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        prompt += reply["choices"][0]["token_ids"]
        prompt += rng.choices(range(tiny_models.VOCABULARY), k=12)
        await asyncio.sleep(PAUSE * rng.uniform(0.5, 1.5))


async def play(url, rng, results, num_clients, seconds):
    """Clients start as the simulator's do. With no time limit, each has two conversations."""

    async def client(number):
        await asyncio.sleep(number * SECONDS / 10 / num_clients)
        for _ in count() if seconds else range(2):
            await converse(http, rng, results)

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for number in range(num_clients):
                    tasks.create_task(client(number))


def measure(folder):
    """The recording under one load, and the results under the others."""
    whole, rng = folder / "whole.jsonl", random.Random(0)
    flags = f"""{tiny_models.save_dense(folder / "model")} --kv-cache-backend kvtide
        --skip-tokenizer-init --enable-prompt-tokens-details --max-model-len 512 --block-size 16
        --max-num-batched-tokens 64 --max-num-seqs 16
        --num-gpu-blocks-override {POOL_TOKENS // 16}"""
    arguments = [*flags.split(), "--kv-cache-backend-config", json.dumps({"record": str(whole)})]
    measured = {clients: Results(NUM_ROUNDS * SECONDS) for clients in (FEW_CLIENTS, MANY_CLIENTS)}
    gauges = ("num_requests_running", "num_requests_waiting")
    with vllm_serve(arguments, folder / "log") as server:

        def serve(results, num_clients, seconds=None):
            asyncio.run(play(server.base_url, rng, results, num_clients, seconds))
            eventually(lambda: not any(metric(server, gauge) for gauge in gauges))

        serve(Results(), 1, seconds=5)  # The first steps are slow.
        recording = whole.read_text().splitlines(keepends=True)[0]
        for _ in range(NUM_ROUNDS):
            serve(measured[FEW_CLIENTS], FEW_CLIENTS, SECONDS)
            start = len(whole.read_text())
            serve(Results(), RECORDED_CLIENTS)
            recording += whole.read_text()[start:]
            serve(measured[MANY_CLIENTS], MANY_CLIENTS, SECONDS)
    return recording, measured


def test_a_recording_predicts_the_throughput_within_and_past_the_pool(tmp_path, capsys):
    recording, measured = measure(tmp_path)
    (tmp_path / "recording.jsonl").write_text(recording)
    flags = f"--clients {FEW_CLIENTS},{MANY_CLIENTS} --duration {SECONDS} --json"
    capsys.readouterr()
    assert main(["simulate", str(tmp_path / "recording.jsonl"), *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    predicted = {row["clients"]: row for row in report["results"] if row["setup"] == "kvtide"}
    print(report["assumptions"][0])
    for clients, results in measured.items():
        row = predicted[clients]
        print(
            f"{clients} clients: measured {results.per_minute:.1f} a minute and "
            f"{results.hit_rate:.0%} hit, predicted {row['requests_per_minute']:.1f} and "
            f"{row['hit_rate']:.0%}"
        )
    assert measured[MANY_CLIENTS].hit_rate < measured[FEW_CLIENTS].hit_rate - 0.05
    for clients, results in measured.items():
        per_minute = predicted[clients]["requests_per_minute"]
        assert per_minute == pytest.approx(results.per_minute, rel=0.15)
