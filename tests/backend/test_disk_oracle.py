"""The disk tier under random traffic and faults. The oracle checks every read."""

import random
from collections import Counter

import pytest

from support.oracle.disk import DiskTraffic, with_disk
from support.oracle.elastic import CrowdedTraffic
from support.oracle.host import random_policies
from support.oracle.router import EVENTS, RoutedTraffic
from support.oracle.traffic import MODELS, StreamedTraffic, random_engine
from support.oracle.weights import TrainedTraffic

CACHED = [model for model in MODELS if "uncached" not in model]


class Crowded(DiskTraffic, CrowdedTraffic):
    pass


class Streamed(DiskTraffic, StreamedTraffic):
    pass


class Routed(DiskTraffic, RoutedTraffic):
    pass


class Trained(TrainedTraffic, DiskTraffic):
    """The identity is of the weights that the trainer has given the worker."""

    def __init__(self, engine):
        super().__init__(engine)
        self.copies.disk.identity_of = self._identity_of

    def _identity_of(self, adapter):
        numbers = self.engine.manager.adapters._numbers
        names = [key.name for key, number in numbers.items() if number == adapter]
        versions = [self.trainer._adapters[self._loras[name].lora_int_id] for name in names]
        return repr((self.copies.folder.weights, self.trainer._model, versions)).encode()

    def _step(self):
        step = self.engine.step()
        self.engine.manager.check_integrity()
        return step


def run(kind, model, seeds, **fixed):
    seen = Counter()
    for seed in seeds:
        print("seed", seed)
        rng = random.Random(seed)
        options = random_policies(rng)
        tiers = with_disk(rng.choice([6, 24, 40, 80]), **options)
        seen += kind(random_engine(model, seed, kv_transfer_config=None, **tiers, **fixed)).run(500)
    print(dict(seen))
    return seen


@pytest.fixture
def seeds(pytestconfig):
    """One engine alone may never hit its disk."""
    return range(max(pytestconfig.getoption("--oracle-seeds") // 8, 2))


@pytest.mark.parametrize("model", CACHED)
def test_random_traffic_reads_only_what_a_cold_run_would(model, seeds):
    seen = run(Routed, model, seeds, pool_factors=(3, 1), **EVENTS)
    assert min(seen["blocks written"], seen["blocks read"], seen["disk hits"]) > 0


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize(
    ("kind", "fixed"), [(Crowded, {"pool_factors": (2, 1)}), (Streamed, {}), (Trained, {})]
)
def test_random_traffic_beside_other_features(kind, fixed, seeds):
    seen = run(kind, "dense", seeds, **fixed) + run(kind, "hybrid", seeds, **fixed)
    assert min(seen["blocks written"], seen["disk hits"]) > 0
