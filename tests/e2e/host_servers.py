"""`make test-long`: real servers with a host tier, or with vLLM's offloading when elastic."""

import json
import os
import random
import re
from pathlib import Path

import pytest

from support import tiny_models
from support.chat import MODEL
from support.elastic_server import eventually, metric
from support.local_server import ServerError, vllm_serve
from support.reference_model import ReferenceModel

MIB = 2**20
# SmolLM2 in float32: 30 layers, with keys and values of 3 heads of 64.
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4


def serve(model, flags, options, folder):
    arguments = [model, "--skip-tokenizer-init", "--enable-prompt-tokens-details", *flags.split()]
    arguments += ["--kv-cache-backend", "kvtide", "--kv-cache-backend-config", json.dumps(options)]
    return vllm_serve(arguments, folder / "log", variables={"VLLM_SERVER_DEV_MODE": "1"})


def cached_tokens(server, reference, prompt):
    """Checks a prompt's answer, and returns its hit."""
    options = {"temperature": 0, "max_tokens": 2, "logprobs": 0, "ignore_eos": True}
    body = {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = server.post("/v1/completions", json=body | options).raise_for_status().json()
    (choice,) = reply["choices"]
    reference.assert_agrees(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def test_the_tiers_add(tmp_path):
    """Neither tier holds the prompts alone, and a second pass in the same order is LRU's worst."""
    text = random.Random(0).choices(range(1000, 20_000), k=4000)
    reference = ReferenceModel(MODEL, text)
    prompts = [reference.prompt(start, 241) for start in range(0, 12 * 241, 241)]
    assert round(sum(map(len, prompts)) * TOKEN_BYTES / MIB) == 127
    flags = f"--max-model-len 320 --kv-cache-memory-bytes {64 * MIB}"
    with serve(MODEL, flags, {"host": "96MiB"}, tmp_path) as server:
        assert not any(cached_tokens(server, reference, it) for it in prompts)
        hit = sum(cached_tokens(server, reference, it) for it in prompts)
        from_host = metric(server, "kvtide_host_hit_tokens_total")
        assert metric(server, "external_prefix_cache_hits_total") == from_host
        assert metric(server, "prefix_cache_hits_total") == hit - from_host
    print(f"The second pass hit {hit} of {sum(map(len, prompts))} tokens, {from_host} on the host")
    assert hit >= 0.9 * sum(map(len, prompts))


@pytest.fixture
def tiny(tmp_path):
    model = str(tiny_models.save_dense(tmp_path / "model"))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=4000)
    reference = ReferenceModel(model, text, tolerance=1e-4)
    return model, reference, [reference.prompt(start, 97) for start in range(0, 600, 100)]


@pytest.mark.parametrize("parallelism", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_each_worker_copies_its_own_part(parallelism, tiny, tmp_path):
    model, reference, prompts = tiny
    flags = f"--max-model-len 128 --num-gpu-blocks-override 16 {parallelism} 2"
    with serve(model, flags, {"host": "16MiB"}, tmp_path) as server:
        assert not any(cached_tokens(server, reference, it) for it in prompts)
        assert [cached_tokens(server, reference, it) for it in prompts] == [96] * len(prompts)


def test_an_idle_server_learns_that_a_stalled_copy_has_ended(tiny, tmp_path, monkeypatch):
    model, reference, prompts = tiny
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("RELEASE", str(release := tmp_path / "release"))
    flags = "--max-model-len 128 --worker-extension-cls support.worker_probe.HeldStores"
    with serve(model, flags, {"host": "16MiB"}, tmp_path) as server:
        cached_tokens(server, reference, prompts[0])
        eventually(lambda: metric(server, "kvtide_host_stalled") == 1)
        release.touch()
        eventually(lambda: metric(server, "kvtide_host_stalled") == 0)


@pytest.mark.usefixtures("ledger")
def test_a_sleep_keeps_the_host_only_if_it_is_told_to(tiny, tmp_path):
    model, reference, prompts = tiny
    with serve(model, "--max-model-len 128", {"host": "16MiB", "max": "4MiB"}, tmp_path) as server:
        assert cached_tokens(server, reference, prompts[0]) == 0
        for query, hit in (("?reset_connector=false", 96), ("", 0)):
            server.post(f"/sleep{query}").raise_for_status()
            server.post("/wake_up").raise_for_status()
            assert cached_tokens(server, reference, prompts[0]) == hit


@pytest.mark.usefixtures("ledger")
def test_vllms_own_offloading_runs_with_elastic_memory(tiny, tmp_path):
    model, reference, prompts = tiny
    connector = {"kv_connector": "SimpleCPUOffloadConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"cpu_bytes_to_use": 16 * MIB}
    flags = f"--max-model-len 128 --kv-transfer-config {json.dumps(connector).replace(' ', '')}"
    with serve(model, flags, {"max": "2MiB"}, tmp_path) as server:
        assert not any(cached_tokens(server, reference, it) for it in prompts)
        assert cached_tokens(server, reference, prompts[0]) == 96
        assert metric(server, "external_prefix_cache_hits_total") > 0


def test_a_tier_that_the_host_cannot_give_is_refused(tiny, tmp_path):
    refusal = 'kvtide\'s "host" needs 900 TiB here, but this host has only .* available of'
    with pytest.raises(ServerError), serve(tiny[0], "", {"host": "900TiB"}, tmp_path):
        pass
    assert re.search(refusal, (tmp_path / "log").read_text())
