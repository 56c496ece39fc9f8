"""Two real `vllm serve` processes on one budget: a tiny dense model, and a tiny hybrid one."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvtide._native import list_engines
from support import tiny_models
from support.elastic_server import Server, eventually, kvtide
from support.local_server import vllm_serve
from support.reference_model import ReferenceModel

BUDGET = 3 * 2**20


@pytest.fixture(scope="module")
def servers(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("sharing")
    dense = str(tiny_models.save_dense(tmp_path_factory.mktemp("dense")))
    hybrid = str(tiny_models.save_gated_delta_net(tmp_path_factory.mktemp("hybrid")))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=4000)

    def start(name, flags):
        options = json.dumps({"name": name, "budget": "3 MiB"})
        flags = f"{flags} --skip-tokenizer-init --enable-prompt-tokens-details".split()
        flags += ["--kv-cache-backend", "kvtide"]
        environment = pytestconfig.getoption("--environment")
        server = vllm_serve(
            [*flags, "--kv-cache-backend-config", options], folder / name, environment
        )
        return stack.enter_context(server)

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack, ThreadPoolExecutor() as pool:
        patch.setenv("KVTIDE_LEDGER_DIR", str(folder / "ledger"))
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")  # For /sleep.
        first = pool.submit(start, "dense", f"{dense} --max-model-len 48")
        second = pool.submit(start, "hybrid", f"{hybrid} --max-model-len 160")
        yield (
            Server("dense", first.result(), ReferenceModel(dense, text, 1e-4), 40, 4),
            Server(
                "hybrid", second.result(), ReferenceModel(hybrid, text, 1e-4), 140, batch_size=12
            ),
        )


@pytest.fixture(autouse=True)
def budget_is_never_exceeded(servers):
    def watch():
        while not has_ended.wait(0.002):
            # One may shrink and the other grow between two reads, so read the first again.
            first, second, again = (servers[index].resident_bytes for index in (0, 1, 0))
            totals.append(min(first, again) + second)

    has_ended, totals = threading.Event(), []
    (watcher := threading.Thread(target=watch)).start()
    yield
    has_ended.set()
    watcher.join()
    assert 0 < max(totals) <= BUDGET


def test_each_takes_over_half_of_the_budget_in_turn(servers):
    for busy, idle in (servers, servers[::-1], servers):
        latest = busy.fill(BUDGET * 0.55)
        assert busy.resident_bytes > BUDGET / 2 > idle.resident_bytes
        assert busy.complete(latest) > 0
        eventually(lambda: not any(row["is_busy"] for row in list_engines()[0]))
        status = json.loads(kvtide("status", "--json"))["engines"]
        mapped = {engine["name"]: engine["mapped_bytes"] for engine in status}
        assert mapped == {server.name: server.resident_bytes for server in servers}


def test_both_answer_rightly_at_once(servers):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda server: server.fill(BUDGET * 0.3), servers))


def test_a_limit_shrinks_an_idle_engine(servers):
    _, hybrid = servers
    latest = hybrid.fill(BUDGET * 0.3)
    kvtide("limit", "hybrid", "512KiB")
    eventually(lambda: hybrid.resident_bytes <= 512 * 1024)
    kvtide("limit", "hybrid", "none")
    hybrid.complete(latest)


def test_a_sleeping_engine_gives_its_memory_back_and_wakes_with_no_stale_hit(servers):
    _, hybrid = servers
    latest = hybrid.fill(BUDGET * 0.1)
    hybrid.client.post("/sleep").raise_for_status()
    assert hybrid.resident_bytes < hybrid.total("min_bytes")
    hybrid.client.post("/wake_up").raise_for_status()
    assert [hybrid.complete(latest) for _ in range(2)] == [0, 128]
