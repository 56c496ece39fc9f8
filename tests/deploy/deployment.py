"""`make deploy-check`: the files in `deploy/` and the Dockerfile, as far as one host can run them.

No image is built and no cluster is used. The pod's command runs on the CPU, with a tiny model, two
ranks and small tiers.
"""

import json
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from support import tiny_models
from support.elastic_server import eventually, kvtide
from support.local_server import free_port, running, wait_until_healthy
from support.ranks import complete, words

ROOT = Path(__file__).parents[2]
WORKLOAD, _ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
POD = WORKLOAD["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
LONG_ANSWER = 500


@pytest.mark.parametrize(
    "command",
    [
        "hadolint Dockerfile",
        "kubernetes-validate --strict deploy/kubernetes.yaml",
        "promtool check rules deploy/alerts.yml",
        "promtool test rules tests/deploy/alerts_test.yml",
    ],
)
def test_the_linters_pass(command):
    result = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def pod(model, folder, log):
    """The container's command. Of a flag that is given twice, vLLM takes the second."""
    *flags, options = CONTAINER["args"][1:]
    options = json.loads(options) | {"host": "16MiB", "disk": "256MiB"}
    options["disk_path"] = str(folder / Path(options["disk_path"]).name)
    port = free_port()
    here = f"""--host=127.0.0.1 --port={port} --data-parallel-size=2 --max-model-len=1024
        --skip-tokenizer-init --enable-prompt-tokens-details --num-gpu-blocks-override=128
        --data-parallel-coordinator-startup-timeout-seconds=900"""
    program, *verb = CONTAINER["command"]
    command = [Path(sys.prefix, "bin", program), *verb, model, *flags, json.dumps(options)]
    with (
        running([*command, *here.split()], folder / log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        wait_until_healthy(process, client, folder / log)
        yield process, client


def status(client):
    return json.loads(kvtide("status", "--json", str(client.base_url)))


def num_tokens_streamed_across(stop, client):
    """Calls `stop` once an answer has begun."""
    body = {"prompt": [1], "max_tokens": LONG_ANSWER, "ignore_eos": True, "return_token_ids": True}
    tokens = []
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                if not tokens:
                    stop()
                for choice in json.loads(line.removeprefix("data: ")).get("choices", ()):
                    tokens += choice["token_ids"]
    return len(tokens)


def test_the_pod_answers_its_probes_stops_gracefully_and_restarts_warm(tmp_path):
    model = tiny_models.save_dense(tmp_path / "model")
    prompts = [words(random.Random(seed), 801) for seed in range(6)]
    with pod(model, tmp_path, "first.log") as (process, client):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            client.get(CONTAINER[probe]["httpGet"]["path"]).raise_for_status()
        assert {"placement", "host_tier", "disk_tier"} <= set(status(client)["features_on"])
        first = [complete(client, prompt, temperature=0) for prompt in prompts]
        began, hook = time.monotonic(), CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert num_tokens_streamed_across(process.terminate, client) == LONG_ANSWER
        assert process.wait(POD["terminationGracePeriodSeconds"] - hook) == 0
        print(f"The server stopped in {time.monotonic() - began:.0f} s")
    with pod(model, tmp_path, "second.log") as (_, client):
        second = [complete(client, prompt, temperature=0) for prompt in prompts]
        assert [(answer, 0) for answer, _ in second] == first
        assert [num_cached for _, num_cached in second] == [800] * len(prompts)
        eventually(lambda: status(client)["tiers"][2]["hit_tokens"] == 800 * len(prompts))
        assert sum(tier["hit_tokens"] for tier in status(client)["tiers"]) == 800 * len(prompts)
        print(kvtide("status", str(client.base_url)))
