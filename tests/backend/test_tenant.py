"""Elastic workers as they start, on devices that stand in for GPUs. The ledger is real.

Threads stand in for ranks. `tests/parallel` has real ones, on the host.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bare_elastic import NoPages
from kvtide._native import Account, list_engines
from kvtide.cli import main as kvtide
from kvtide.cli._engines import read_engines
from kvtide.vllm._elastic import tenant, waiting
from kvtide.vllm._elastic.engine import Ranks
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.tenant import Tenant
from kvtide.vllm._options import Options

pytestmark = pytest.mark.usefixtures("ledger")
GIB = 2**30
_rank = threading.local()


class Launch:
    """One engine's workers, with their world group and their executor."""

    def __init__(self, name, devices, **options):
        self.tenants = [Tenant(name, Options(**options), it, 80 * GIB) for it in devices]
        self.ranks = Ranks(self, [it.place for it in self.tenants])
        self.barrier, self.gathered = threading.Barrier(len(devices), timeout=20), []

    def start(self, delays):
        """Returns when the weights could load."""

        def start_rank(own, delay):
            _rank.launch = self
            time.sleep(delay)
            own.arrive()
            own.meet_other_ranks(self.barrier.wait)
            own.furnish(Geometry(GIB, 8, layers=((0, GIB),)), 1, NoPages())

        with ThreadPoolExecutor() as pool:
            list(pool.map(start_rank, self.tenants, delays))
        return self

    def collective_rpc(self, method, args):
        return [method(SimpleNamespace(kvtide_tenant=it), *args) for it in self.tenants]


@pytest.fixture
def launch(monkeypatch):
    def gather(own):
        _rank.launch.gathered.append(own)
        _rank.launch.barrier.wait()
        return _rank.launch.gathered

    def launch(*args, **options):
        launches.append(Launch(*args, **options))
        return launches[-1]

    launches = []
    monkeypatch.setattr(waiting, "_TURN_SECONDS", 15)
    monkeypatch.setattr(tenant, "_gather", gather)
    monkeypatch.setattr(tenant, "_barrier", lambda: _rank.launch.barrier.wait())
    yield launch
    for it in launches:
        it.ranks.ask(Tenant.leave)


def test_engines_that_reach_two_gpus_in_opposite_orders_start_in_turn(launch):
    def start(name, delays):
        ranks = launch(name, ["gpu 0", "gpu 1"]).start(delays).ranks
        assert measuring.acquire(blocking=False)
        time.sleep(0.2)
        measuring.release()
        ranks.charge_first_extent()
        ranks.ask(Tenant.release)

    measuring = threading.Lock()
    with ThreadPoolExecutor() as pool:
        list(pool.map(start, ["a", "b"], [(0, 0.2), (0.2, 0)]))
    assert [it["mapped_bytes"] for it in list_engines()[0]] == [GIB] * 4


def test_an_engine_that_waits_for_room_on_one_gpu_holds_no_other(launch):
    def give_when_free_to():
        waiting.until(lambda: not any(it.is_held() for it in older), "stillness to end")
        older[0].credit(4 * GIB)

    older = [Account(device, "default", "older", 4 * GIB) for device in ("gpu 0", "gpu 1")]
    older[0].report(4 * GIB, 0, 4 * GIB, False)
    assert older[0].charge(4 * GIB)
    newer = launch("newer", ["gpu 0", "gpu 1"]).start([0, 0])
    with ThreadPoolExecutor() as pool:
        pool.submit(give_when_free_to)
        newer.ranks.charge_first_extent()
    assert [it.share.account.mapped for it in newer.tenants] == [GIB, GIB]


def test_workers_on_one_device_are_one_engine_and_split_its_bounds(launch):
    engine = launch("chat", ["cpu", "cpu"], min="2g", max="8g").start([0, 0])
    assert [(it.min_bytes, it.pool_bytes) for it in engine.tenants] == [(GIB, 4 * GIB)] * 2
    engine.ranks.ask(Tenant.set_terms, 1, 1, 0, 80 * GIB)
    engine.ranks.charge_first_extent()
    assert kvtide(["limit", "chat", "6g"]) == 0
    (row,), _ = read_engines()
    assert (row.name, row.mapped_bytes, row.max_bytes) == ("chat", 2 * GIB, 8 * GIB)
    assert [it["limit_bytes"] for it in list_engines()[0]] == [3 * GIB] * 2


def test_a_worker_repairs_its_record_unasked(launch, ledger):
    launch("chat", ["gpu 0"])
    (record,) = ledger.iterdir()
    record.unlink()
    waiting.until(lambda: [it["name"] for it in list_engines()[0]] == ["chat"], "the record")


def test_a_worker_that_fails_to_start_leaves_its_device(launch):
    (own,) = launch("chat", ["gpu 0"]).tenants
    own.arrive()
    with pytest.raises(ZeroDivisionError), own.leaving_on_error():
        _ = 1 / 0
    assert list_engines() == ([], [])


@pytest.mark.parametrize(
    ("bound", "cause"),
    [({"budget": "8g"}, "budget, 8 GiB"), ({"max": "10%"}, "max, 8 GiB"), ({}, "80 GiB")],
)
def test_a_min_that_cannot_fit_is_refused_before_the_weights_load(bound, cause):
    with pytest.raises(ValueError, match=f"81 GiB, which is more than .*{cause}"):
        Tenant("engine", Options(min="81g", **bound), "gpu 0", 80 * GIB)
