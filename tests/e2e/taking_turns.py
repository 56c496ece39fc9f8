"""Three real `vllm serve` processes whose `min`s fit only one at a time. `make test-long`."""

import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from kvtide._native import list_engines
from support import tiny_models
from support.elastic_server import Server, eventually, kvtide, metric
from support.local_server import vllm_serve
from support.reference_model import ReferenceModel

BUDGET = 3 * 2**20
OPTIONS = {"budget": BUDGET, "min": "2 MiB", "sleep_after_s": 600, "max_wait_s": 40}
# Each has its model, the length of its prompts, and more flags and options.
SERVERS = {
    "dense": (tiny_models.save_dense, 40, "--enable-sleep-mode", {}),
    "hybrid": (tiny_models.save_gated_delta_net, 140, "", {"host": "8 MiB"}),
    "window": (tiny_models.save_sliding_window, 70, "--distributed-executor-backend mp", {}),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turns")
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=4000)
    models = {name: str(save(folder / name)) for name, (save, *_) in SERVERS.items()}

    def start(name):
        _, length, more, options = SERVERS[name]
        flags = f"{models[name]} --max-model-len {length + 8} --skip-tokenizer-init {more}".split()
        flags += ["--enable-prompt-tokens-details", "--kv-cache-backend", "kvtide"]
        flags += ["--kv-cache-backend-config", json.dumps({"name": name, **OPTIONS, **options})]
        return stack.enter_context(vllm_serve(flags, folder / f"{name}.log"))

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack, ThreadPoolExecutor() as pool:
        patch.setenv("KVTIDE_LEDGER_DIR", str(folder / "ledger"))
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")  # For /sleep.
        clients = dict(zip(SERVERS, pool.map(start, SERVERS), strict=True))
        yield [
            Server(name, clients[name], ReferenceModel(models[name], text, 1e-4), length, 1)
            for name, (_, length, *_) in SERVERS.items()
        ]


def awake():
    engines = json.loads(kvtide("status", "--json"))["engines"]
    return [it["name"] for it in engines if it["state"] != "asleep"]


def test_they_answer_in_turn_with_the_references_tokens(servers):
    assert len(awake()) == 1
    for server in servers * 2:
        prompt = server.new_prompt()
        assert server.complete(prompt) == 0
        assert awake() == [server.name]
        assert [it.resident_bytes > 0 for it in servers] == [it is server for it in servers]
        assert server.complete(prompt) > 0
    for server in servers:
        assert server.client.get("/health").is_success
        assert server.client.get("/is_sleeping").json() == {"is_sleeping": False}
        assert metric(server.client, "kvtide_asleep") == (server is not servers[-1])
        assert metric(server.client, "kvtide_wake_seconds_count") >= 1
    print(kvtide("status"))


def test_one_with_a_host_tier_hits_its_old_prefix_after_waking(servers):
    dense, hybrid, _ = servers
    prompts = {server: server.new_prompt() for server in (hybrid, dense)}
    assert [server.complete(it) for server, it in prompts.items()] == [0, 0]
    assert awake() == ["dense"]
    assert [server.complete(it) for server, it in prompts.items()] == [128, 0]


def test_they_answer_interleaved_requests_within_the_budget(servers):
    def ask(server):
        for _ in range(4):
            server.complete(server.new_prompt())
            time.sleep(random.choice([0, 1.5]))

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(ask, server) for server in servers * 2]
        while not all(it.done() for it in clients):
            # One may shrink and another grow between two reads, so each is read twice.
            reads = [[it.resident_bytes for it in servers] for _ in range(2)]
            assert sum(map(min, *reads)) <= BUDGET
            time.sleep(0.005)
    for client in clients:
        client.result()


def test_an_idle_engine_costs_little(servers):
    """This prints the figure, and bounds it only loosely, since the machine may be noisy."""

    def seconds(server):
        """The CPU time of gloo's threads, which poll in any engine, and that of all the others."""
        process, totals = psutil.Process(*server.of_each("pid")), Counter()
        # Under the `mp` executor, the engine is the worker's parent.
        for it in [process, process.parent()] if server.name == "window" else [process]:
            for task in Path(f"/proc/{it.pid}/task").iterdir():
                owner = "gloo" if "gloo" in (task / "comm").read_text() else "rest"
                totals[owner] += int((task / "schedstat").read_text().split()[0]) / 1e9
        return totals

    for awake_one in (servers[0], servers[-1]):
        awake_one.complete(awake_one.new_prompt())
        time.sleep(3)
        before = list(map(seconds, servers))
        time.sleep(10)
        for server, start in zip(servers, before, strict=True):
            used, (state,) = seconds(server) - start, server.of_each("state")
            share, of_gloo = used["rest"] / 10, used["gloo"] / 10
            print(f"{server.name}, {state}: {share:.2%} of a core, and gloo {of_gloo:.2%}")
            assert share < 0.05


def test_one_put_to_sleep_by_hand_stays_asleep_until_it_is_woken(servers):
    dense, hybrid, _ = servers
    dense.complete(prompt := dense.new_prompt())
    dense.client.post("/sleep").raise_for_status()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(dense.complete, prompt)
        hybrid.complete(hybrid.new_prompt())
        time.sleep(2)
        assert (answer.done(), dense.resident_bytes) == (False, 0)
        dense.client.post("/wake_up").raise_for_status()
        assert answer.result() == 0


def test_a_request_gets_a_clear_error_beside_a_stopped_engine_and_room_from_a_killed_one(servers):
    dense, hybrid, _ = servers
    hybrid.complete(hybrid.new_prompt())
    engine = psutil.Process(*hybrid.of_each("pid"))
    engine.send_signal(signal.SIGSTOP)
    try:
        reply = dense.client.post("/v1/completions", json={"prompt": [1, 2], "max_tokens": 1})
    finally:
        engine.kill()
    assert reply.status_code == 503
    assert "got no room to wake within 40 s" in reply.text
    eventually(lambda: len(list_engines()[0]) == 2)
    dense.complete(dense.new_prompt())
