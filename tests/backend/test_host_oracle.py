"""The host tier under random traffic. The oracle checks every read, and a router every event."""

import random
from collections import Counter

import pytest

from support.oracle.elastic import CrowdedTraffic
from support.oracle.host import HostTraffic, random_policies, with_host
from support.oracle.router import EVENTS, RoutedTraffic
from support.oracle.traffic import MODELS, StreamedTraffic, random_engine

CACHED = [it for it in MODELS if "uncached" not in it]


def engine_with_host(model, seed, **fixed):
    rng = random.Random(seed)
    options = random_policies(rng)
    # Some engines have two pipeline stages, which halves this.
    host = with_host(rng.choice([6, 40, 120, 400]), **options)
    return random_engine(model, seed, kv_transfer_config=None, **host, **fixed)


class Routed(HostTraffic, RoutedTraffic):
    def _step(self):
        super()._step()
        stats = self.engine.manager.host.core.stats
        assert stats.num_only_on_host <= len(self.router.on_host) <= sum(stats[:2])


class Crowded(HostTraffic, CrowdedTraffic):
    pass


class Streamed(HostTraffic, StreamedTraffic):
    pass


def run(kind, model, seeds, **fixed):
    seen = Counter()
    for seed in seeds:
        print("seed", seed)
        seen += kind(engine_with_host(model, seed, **fixed)).run(500)
    print(dict(seen))
    return seen


@pytest.fixture
def seeds(pytestconfig):
    return range(pytestconfig.getoption("--oracle-seeds") // 4)


@pytest.mark.parametrize("model", CACHED)
def test_random_traffic_reads_only_what_a_cold_run_would(model, seeds):
    seen = run(Routed, model, seeds, **EVENTS)
    assert min(seen["blocks stored"], seen["blocks loaded"], seen["host hits"]) > 5
    assert seen["failed stores"] > 0
    assert seen["merges"] > 0 or model in ("states alone", "prompt and window")


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("model", ["dense", "window", "hybrid", "hybrid, hits inside blocks"])
def test_random_traffic_in_an_elastic_pool(model, seeds):
    seen = run(Crowded, model, seeds, pool_factors=(2, 1))
    assert min(seen["unmaps"], seen["merges"], seen["host hits"], seen["sleeps"]) > 0


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_random_traffic_of_streamed_sessions(model, seeds):
    seen = run(Streamed, model, seeds)
    assert min(seen["later turns"], seen["host hits"]) > 5
