"""What must hold of a real server, however its workers are spread."""

import json
import os
import random
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

from kvtide._native import Account
from support import tiny_models
from support.elastic_server import Server, eventually, metric, using
from support.ledger_processes import usage
from support.local_server import running, vllm_serve
from support.reference_model import ReferenceModel

BUDGET = 4 * 2**20
_LONGEST_REQUEST_BYTES = 768 * 2**10


class Site:
    """A model, and folders for the ledgers and logs of the hosts that serve it."""

    def __init__(self, folder, is_elastic=True, num_engines=1):
        # The tests' neighbour never gives anything back, so `min` holds a longest request. The
        # engines on one host split it.
        sharing = {"budget": BUDGET, "min": num_engines * _LONGEST_REQUEST_BYTES}
        self.folder, self._sharing = folder, sharing if is_elastic else {}
        self._model = str(tiny_models.save_dense(folder / "model"))

    def ledger(self, host):
        return self.folder / f"ledger {host}"

    def variables(self, host):
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            "KVTIDE_LEDGER_DIR": str(self.ledger(host)),
            "PYTHONPATH": os.pathsep.join(paths),
            "VLLM_SERVER_DEV_MODE": "1",  # For /sleep and /collective_rpc.
        }

    def arguments(self, flags):
        options = {"name": "wide"} | self._sharing
        flags += " --max-model-len 48 --skip-tokenizer-init --enable-prompt-tokens-details"
        flags += " --worker-extension-cls support.worker_probe.Probe --kv-cache-backend kvtide"
        return [self._model, *flags.split(), "--kv-cache-backend-config", json.dumps(options)]

    @contextmanager
    def serve(self, flags, num_hosts=1, variables=None):
        text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=4000)
        variables = self.variables(0) | (variables or {})
        with vllm_serve(self.arguments(flags), self.folder / "log", variables=variables) as client:
            ledgers = [self.ledger(host) for host in range(num_hosts)]
            yield Server("wide", client, ReferenceModel(self._model, text, 1e-4), 40, 4, ledgers)

    def follow(self, flags, host):
        command = [f"{sys.prefix}/bin/vllm", "serve", *self.arguments(f"{flags} --headless")]
        return running(command, self.folder / f"log {host}", self.variables(host))


def probe(server, key):
    reply = server.client.post("/collective_rpc", json={"method": "probe"}).raise_for_status()
    return [it[key] for it in reply.json()["results"]]


@contextmanager
def neighbour_taking(ledger, num_bytes):
    with using(ledger), closing(Account("cpu", "default", "neighbour", BUDGET)) as neighbour:

        def take():
            neighbour.poll(usage(needed=num_bytes))
            return neighbour.charge(num_bytes)

        eventually(take)
        yield


class Serves:
    """For one engine with two workers. A subclass has the fixture `server`."""

    def test_it_matches_transformers_cold_and_after_a_hit(self, server):
        prompt = server.new_prompt()
        assert [server.complete(prompt) for _ in range(2)] == [0, 32]

    def test_every_rank_applies_the_remaps(self, server):
        server.complete(*[server.new_prompt()[:14]] * 3, num_tokens=12)
        first, second = probe(server, "remaps")
        assert first == second > 0


class Shares(Serves):
    def test_every_rank_gives_to_a_neighbour_of_the_last(self, server):
        server.fill(BUDGET * 0.7)
        eventually(lambda: not server.total("is_busy"))
        eventually(lambda: server.resident_bytes_of_each == server.of_each("mapped_bytes"))
        before, mins = server.resident_bytes_of_each, server.of_each("min_bytes")
        on_its_host = server.total("min_bytes") // len(server.ledgers)
        with neighbour_taking(server.ledgers[-1], BUDGET - on_its_host):
            eventually(lambda: server.resident_bytes_of_each == mins)
            assert all(map(int.__lt__, mins, before))
            # No step has run since.
            eventually(lambda: metric(server.client, "kvtide_mapped_bytes") in mins)
            assert metric(server.client, "kvtide_map_seconds_sum") > 0
            server.complete(server.new_prompt(), server.new_prompt())
            assert server.resident_bytes_of_each == mins
        assert server.complete(server.fill(BUDGET * 0.5)) > 0

    def test_idle_workers_do_not_spin(self, server):
        def has_rested():
            time.sleep(1)
            return min(probe(server, "rested")) > 0.5

        eventually(has_rested, seconds=20)

    def test_it_sleeps_and_wakes_with_no_stale_hit(self, server):
        server.complete(prompt := server.new_prompt())
        server.client.post("/sleep").raise_for_status()
        assert server.resident_bytes < server.total("min_bytes")
        server.client.post("/wake_up").raise_for_status()
        assert [server.complete(prompt) for _ in range(2)] == [0, 32]


class Replicates:
    """For two engines with a worker each."""

    def test_each_rank_has_a_cache_and_an_account_of_its_own(self, server):
        prompt = server.new_prompt()
        ranks = [{"X-data-parallel-rank": rank} for rank in "0101"]
        assert [server.complete(prompt, headers=it) for it in ranks] == [0, 0, 32, 32]
        eventually(lambda: list(map(bool, server.of_each("cached_bytes"))) == [True, True])
        eventually(
            lambda: metric(server.client, "kvtide_cached_bytes") == server.total("cached_bytes")
        )

    def test_the_ranks_share_the_budget_and_give_to_a_neighbour(self, server):
        server.fill(BUDGET * 0.7)
        eventually(lambda: not server.total("is_busy"))
        assert server.resident_bytes <= BUDGET
        with neighbour_taking(server.ledgers[0], BUDGET - server.total("min_bytes")):
            server.complete(server.new_prompt(), server.new_prompt())
            assert server.resident_bytes == server.total("min_bytes")
