"""`make simulate-check`: a real server's recording at one load predicts its throughput at others.

The loads take turns for several rounds, so that each meets the same changes in the machine's speed.
The simulation gets only the lines that were recorded under the first load.
"""

import asyncio
import json
import random
import time
from contextlib import suppress
from itertools import count

import httpx
import pytest

from kvtide.cli import main
from support import tiny_models
from support.elastic_server import eventually, metric
from support.local_server import vllm_serve

# The pool holds the contexts of six clients.
POOL_TOKENS, FIRST_PROMPT, NUM_TURNS, PAUSE = 2400, 300, 8, 1
RECORDED_CLIENTS, OTHER_CLIENTS = 4, (2, 12)
NUM_ROUNDS, SECONDS = 3, 40


async def converse(http, rng, answered):
    prompt = rng.choices(range(tiny_models.VOCABULARY), k=FIRST_PROMPT)
    for _ in range(NUM_TURNS):
        options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body = {"prompt": prompt, "max_tokens": rng.randint(2, 6), **options}
        (choice,) = (
            (await http.post("/v1/completions", json=body)).raise_for_status().json()["choices"]
        )
        answered.append(time.monotonic())
        prompt += choice["token_ids"] + rng.choices(range(tiny_models.VOCABULARY), k=12)
        await asyncio.sleep(PAUSE * rng.uniform(0.5, 1.5))


async def play(url, rng, num_clients, conversations, seconds):
    """The number of answers. Each client has a conversation for each item of `conversations`."""
    answered = []

    async def client(number):
        await asyncio.sleep(number * SECONDS / 10 / num_clients)
        for _ in conversations:
            await converse(http, rng, answered)

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for number in range(num_clients):
                    tasks.create_task(client(number))
    return len(answered)


def test_a_recording_predicts_the_throughput_within_and_past_the_pool(tmp_path, capsys):
    whole, rng = tmp_path / "whole.jsonl", random.Random(0)
    flags = f"""{tiny_models.save_dense(tmp_path / "model")} --kv-cache-backend kvtide
        --skip-tokenizer-init --max-model-len 512 --block-size 16 --max-num-batched-tokens 64
        --max-num-seqs 16 --num-gpu-blocks-override {POOL_TOKENS // 16}""".split()
    flags += ["--kv-cache-backend-config", json.dumps({"record": str(whole)})]
    gauges, served = (
        ("num_requests_running", "num_requests_waiting"),
        dict.fromkeys(OTHER_CLIENTS, 0),
    )
    with vllm_serve(flags, tmp_path / "log") as server:

        def serve(num_clients, conversations, seconds=None):
            num_answered = asyncio.run(
                play(server.base_url, rng, num_clients, conversations, seconds)
            )
            eventually(lambda: not any(metric(server, gauge) for gauge in gauges))
            return num_answered

        serve(1, count(), seconds=5)  # The first steps are slow.
        recording = whole.read_text().splitlines(keepends=True)[0]
        for _ in range(NUM_ROUNDS):
            start = len(whole.read_text())
            serve(RECORDED_CLIENTS, range(2))
            recording += whole.read_text()[start:]
            for num_clients in OTHER_CLIENTS:
                served[num_clients] += serve(num_clients, count(), SECONDS)

    measured = {clients: 60 * total / (NUM_ROUNDS * SECONDS) for clients, total in served.items()}
    (tmp_path / "measured.json").write_text(json.dumps(measured))
    (tmp_path / "recording.jsonl").write_text(recording)
    arguments = ["--clients", ",".join(map(str, OTHER_CLIENTS)), "--duration", str(SECONDS)]
    capsys.readouterr()
    assert main(["simulate", str(tmp_path / "recording.jsonl"), *arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    results = {row["clients"]: row for row in report["results"] if row["setup"] == "kvtide"}
    predicted = {clients: row["requests_per_minute"] for clients, row in results.items()}
    print(report["assumptions"][0])
    for clients, row in results.items():
        print(
            f"{clients} clients: measured {measured[clients]:.1f} a minute, and predicted "
            f"{predicted[clients]:.1f} with a hit rate of {row['hit_rate']:.0%}"
        )
    assert predicted == pytest.approx(measured, rel=0.15)
