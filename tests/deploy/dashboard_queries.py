"""Every query of the dashboard, on a Prometheus that scrapes a server."""

import json
import math
import random
import re
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support import tiny_models
from support.elastic_server import eventually, kvtide, metric
from support.local_server import free_port, running, vllm_serve

DASHBOARD = json.loads((Path(__file__).parents[2] / "docs" / "grafana.json").read_text())
OPTIONS = {"name": "tiny", "budget": "8MiB", "host": "16MiB", "sleep_after_s": 3}


@contextmanager
def prometheus(server, folder):
    target = {"targets": [server.base_url.netloc.decode()], "labels": {"pod": "chat-0"}}
    job = {"job_name": "vllm", "scrape_interval": "1s", "static_configs": [target]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    # Debian's build has other defaults for the two paths.
    flags = f"--web.listen-address={address} --config.file=prometheus.yml --storage.tsdb.path=data"
    with (
        running(["prometheus", *flags.split()], folder / "log"),
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client,
    ):
        yield client


def values_of(client, query, at):
    reply = client.get("/query", params={"query": query, "time": at}).raise_for_status().json()
    return [float(series["value"][1]) for series in reply["data"]["result"]]


def use_every_feature(server, seed):
    """The engine sleeps, and wakes for prompts that it then loads from the host."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(tiny_models.VOCABULARY), k=70) for _ in range(3)]
    for _ in range(2):
        body = {"prompt": prompts, "max_tokens": 2, "vllm_xargs": {"kvtide_ttl_s": 1}}
        server.post("/v1/completions", json=body).raise_for_status()
        eventually(lambda: metric(server, "kvtide_asleep"))


@pytest.mark.usefixtures("ledger")
def test_every_query_returns_data(tmp_path):
    model = str(tiny_models.save_dense(tmp_path / "model"))
    flags = f"{model} --skip-tokenizer-init --max-model-len 128 --kv-cache-backend kvtide".split()
    flags += ["--kv-cache-backend-config", json.dumps(OPTIONS)]
    with vllm_serve(flags, tmp_path / "server") as server, prometheus(server, tmp_path) as client:
        kvtide("limit", "tiny", "6MiB")
        # Prometheus starts to scrape after some seconds, and a rate needs a sample from before.
        for seed in range(3):
            use_every_feature(server, seed)
        time.sleep(2)

        _, *filters = DASHBOARD["templating"]["list"]
        for variable, expected in zip(filters, (model, "chat-0"), strict=True):
            query = variable["query"].replace("$model", model)
            series, label = re.fullmatch(r"label_values\((.*), (.*)\)", query).groups()
            names = client.get(f"/label/{label}/values", params={"match[]": series}).json()
            assert names["data"] == [expected]
        # Rates change with each scrape, so those that are compared must be of one moment.
        latest, now = {}, time.time() - 1
        for panel in DASHBOARD["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$model", model).replace("$__rate_interval", "5m")
                assert not values_of(client, query.replace("$pod", "chat-1"), now), query
                values = values_of(client, query.replace("$pod", "chat-0"), now)
                print(panel["title"], target["legendFormat"], values, sep=": ")
                assert values, query
                assert all(map(math.isfinite, values)), query
                latest[target["legendFormat"]] = values[0]
    assert latest["kvtide"] == pytest.approx(latest["kvtide, from the host"])
    assert latest["kvtide"] > latest["LRU (stock vLLM)"] == 0
    assert latest["budget, engine {{engine}} {{pod}}"] == 8 * 2**20
    assert latest["limit, engine {{engine}} {{pod}}"] == 6 * 2**20
