"""`make test-long`: chats on a real server, recorded and replayed, at two sizes of its pool.

Sixteen clients send their answers back with each turn. The order of their requests depends on real
times, so `make test` leaves this out. A log of a real model's chats is replayed here too.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtide.cli import main
from support import tiny_models
from support.chat import HANDBOOK, MODEL
from support.elastic_server import metric
from support.local_server import vllm_serve

NUM_CLIENTS, NUM_CHATS, NUM_TURNS = 16, 2, 5
POOLS = (120, 240)


def converse(server, number):
    """Chats with a shared system prompt. Each turn goes to one of the client's open chats."""
    rng = random.Random(number)

    def text(least, most):
        return rng.choices(range(tiny_models.VOCABULARY), k=rng.randint(least, most))

    system = random.Random(-1).choices(range(tiny_models.VOCABULARY), k=40)
    chats = [list(system) for _ in range(NUM_CHATS)]
    for chat in rng.sample(chats * NUM_TURNS, NUM_CHATS * NUM_TURNS):
        chat += text(4, 24)
        options = {"max_tokens": rng.randint(8, 24), "ignore_eos": True, "return_token_ids": True}
        body = {"prompt": chat, "temperature": 0, **options}
        reply = server.post("/v1/completions", json=body).raise_for_status().json()
        chat += reply["choices"][0]["token_ids"]
        time.sleep(rng.uniform(0, 0.2))


def serve_and_record(model, recording, num_blocks, eviction):
    """The hit rate in the server's own metrics."""
    options = json.dumps({"record": str(recording), "eviction": eviction})
    flags = f"""{model} --kv-cache-backend kvtide --skip-tokenizer-init --max-model-len 320
        --block-size 16 --num-gpu-blocks-override {num_blocks} --max-num-seqs {NUM_CLIENTS}"""
    arguments = [*flags.split(), "--kv-cache-backend-config", options]
    with (
        vllm_serve(arguments, recording.with_suffix(".log")) as server,
        ThreadPoolExecutor(NUM_CLIENTS) as clients,
    ):
        list(clients.map(converse, [server] * NUM_CLIENTS, range(NUM_CLIENTS)))
        hits, queries = (metric(server, f"prefix_cache_{it}_total") for it in ("hits", "queries"))
    return hits / queries


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_recording_replays_to_the_servers_own_hit_rate(eviction, tmp_path, capsys):
    model = tiny_models.save_dense(tmp_path / "model")
    served = {it: serve_and_record(model, tmp_path / f"{it}.jsonl", it, eviction) for it in POOLS}
    assert served[POOLS[1]] > served[POOLS[0]] + 0.05
    replayed = {}
    for recorded in POOLS:
        capsys.readouterr()
        assert main(["replay", str(tmp_path / f"{recorded}.jsonl"), "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["requests"] == NUM_CLIENTS * NUM_CHATS * NUM_TURNS
        assert result["recorded"]["hit_rate"] == pytest.approx(served[recorded])
        replayed[recorded] = {it["blocks"]: it[eviction]["hit_rate"] for it in result["pools"]}
    for size in POOLS:
        rates = [f"{replayed[it][size]:.1%} from the recording at {it}" for it in POOLS]
        print(f"{eviction}, {size} blocks: served {served[size]:.1%}, replayed", *rates, sep=", ")
    for size in POOLS:
        assert replayed[size][size] == pytest.approx(served[size], abs=0.02)


def test_a_log_of_chats_replays_to_the_tokens_that_stock_vllm_counted(tmp_path, capsys):
    rows, flags = [], "--block-size 16 --max-model-len 512 --enable-prompt-tokens-details"
    with vllm_serve([MODEL, *flags.split()], tmp_path / "log") as server:
        for salt in ("one", "another"):
            messages = [{"role": "system", "content": HANDBOOK}]
            for question in ("What does it cost?", "May I bring a dog?", "Is there a cafe?"):
                content = [{"type": "text", "text": it} for it in ("Hello.", question)]
                messages = [*messages, {"role": "user", "content": content}]
                body = {
                    "messages": messages,
                    "cache_salt": salt,
                    "temperature": 0,
                    "max_tokens": 24,
                }
                reply = server.post("/v1/chat/completions", json=body).raise_for_status().json()
                rows.append({"request": body, "response": reply})
                answer = reply["choices"][0]["message"]["content"]
                messages = [*messages, {"role": "assistant", "content": answer}]
    usages = [row["response"]["usage"] for row in rows]
    for logged in (rows, [row["request"] for row in rows]):
        (tmp_path / "chats").write_text(json.dumps(logged))
        capsys.readouterr()
        assert main(["replay", str(tmp_path / "chats"), "--model", MODEL, "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result["prompt_tokens"] == sum(it["prompt_tokens"] for it in usages)
        cached = sum(it["prompt_tokens_details"]["cached_tokens"] for it in usages)
        assert result["pools"][-1]["lru"]["hit_tokens"] == cached > 0
