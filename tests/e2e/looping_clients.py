"""`make test-long`: looping clients on a real server that has room for half of them.

Whether requests are held depends on real times, so `make test` leaves this out.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from support import tiny_models
from support.elastic_server import metric
from support.local_server import vllm_serve
from support.reference_model import ReferenceModel

NUM_CLIENTS, NUM_TURNS, CONTEXT = 6, 14, 320
POOL_BLOCKS = NUM_CLIENTS // 2 * (CONTEXT // 16 + 3) + 4


def test_hits_recover_and_the_tokens_are_those_of_transformers(tmp_path):
    model = str(tiny_models.save_dense(tmp_path / "model"))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=4000)
    reference, answers = ReferenceModel(model, text, tolerance=1e-4), []

    def converse(number):
        prompt, hits = reference.prompt(number * 400, CONTEXT), []
        for _ in range(NUM_TURNS):
            options = {"temperature": 0, "max_tokens": 1, "logprobs": 0, "return_token_ids": True}
            body = {"prompt": prompt, "return_tokens_as_token_ids": True, **options}
            reply = server.post("/v1/completions", json=body).raise_for_status().json()
            (choice,) = reply["choices"]
            answers.append((prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]))
            hits.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= CONTEXT)
            prompt = prompt + choice["token_ids"] + [1]
            time.sleep(0.1)
        return hits

    flags = f"""{model} --kv-cache-backend kvtide --skip-tokenizer-init --max-model-len 400
        --num-gpu-blocks-override {POOL_BLOCKS} --enable-prompt-tokens-details
        --max-num-seqs 8 --max-num-batched-tokens 32"""
    with (
        vllm_serve(flags.split(), tmp_path / "log") as server,
        ThreadPoolExecutor(NUM_CLIENTS) as pool,
    ):
        hits = list(pool.map(converse, range(NUM_CLIENTS)))
        assert metric(server, "kvtide_held_seconds_total") > 0
        assert metric(server, "kvtide_prefill_saved_tokens_total") > 0
    print(*("".join(".#"[it] for it in client) for client in hits), sep="\n")
    assert sum(map(sum, hits)) > NUM_CLIENTS * NUM_TURNS / 2
    assert "kvtide is holding requests back" in (tmp_path / "log").read_text()
    for answer in answers:
        reference.assert_agrees(*answer)
