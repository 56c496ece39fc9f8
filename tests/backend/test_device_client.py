"""Elastic workers as they start, on devices that stand in for GPUs. The ledger is real.

Threads stand in for ranks. `tests/parallel` has real ones, on the host.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvtide._elastic import waiting
from kvtide._elastic.client import DeviceClient, SharingOptions
from kvtide._elastic.geometry import BufferGeometry
from kvtide._native import Account, list_engines
from kvtide.cli import main as kvtide
from kvtide.cli._engines import read_engines
from kvtide.vllm._elastic.workers import Workers
from support.bare_elastic import NoPages

pytestmark = pytest.mark.usefixtures("ledger")
GIB = 2**30


class Launch:
    """One engine's workers, with their world group and their executor."""

    def __init__(self, name, devices, **options):
        self.clients = [
            DeviceClient(name, SharingOptions(**options), it, 80 * GIB) for it in devices
        ]
        self.workers = Workers(self, [it.location for it in self.clients])
        self._barrier, self._gathered = threading.Barrier(len(devices), timeout=20), []

    def start(self, delays):
        """Returns when the weights could load."""

        def start_rank(own, delay):
            time.sleep(delay)
            own.join()
            own.rejoin_with_ranks(self.barrier, self)
            own.attach_buffer(BufferGeometry(GIB, 8, segments=((0, GIB),)), 1, NoPages())

        with ThreadPoolExecutor() as pool:
            list(pool.map(start_rank, self.clients, delays))
        return self

    def collective_rpc(self, method, args):
        workers = (
            SimpleNamespace(kvtide_elastic=SimpleNamespace(client=it)) for it in self.clients
        )
        return [method(worker, *args) for worker in workers]

    def all_gather(self, own):
        self._gathered.append(own)
        self.barrier()
        everyones = self._gathered[-len(self.clients) :]
        self.barrier()
        return everyones

    def barrier(self):
        self._barrier.wait()


@pytest.fixture
def launch(monkeypatch):
    def launch(*args, **options):
        launches.append(Launch(*args, **options))
        return launches[-1]

    launches = []
    monkeypatch.setattr(waiting, "_TIMEOUT_SECONDS", 15)
    yield launch
    for it in launches:
        it.workers.ask(DeviceClient.leave)


def test_engines_that_reach_two_gpus_in_opposite_orders_start_in_turn(launch):
    def start(name, delays):
        workers = launch(name, ["gpu 0", "gpu 1"]).start(delays).workers
        assert measuring.acquire(blocking=False)
        time.sleep(0.2)
        measuring.release()
        workers.ask(DeviceClient.set_quota, 1, 1, 0, 80 * GIB)
        workers.charge_first_extent()
        workers.ask(DeviceClient.unlock)

    measuring = threading.Lock()
    with ThreadPoolExecutor() as pool:
        list(pool.map(start, ["a", "b"], [(0, 0.2), (0.2, 0)]))
    assert [it["mapped_bytes"] for it in list_engines()[0]] == [GIB] * 4


def test_an_engine_that_waits_for_room_on_one_gpu_locks_no_other(launch):
    def give_when_free_to():
        waiting.until(lambda: not any(it.is_frozen() for it in older), "the unlock")
        older[0].credit(4 * GIB)

    older = [Account(device, "default", "older", 4 * GIB) for device in ("gpu 0", "gpu 1")]
    older[0].poll((4 * GIB, 0, 4 * GIB, 0, False, False, False))
    assert older[0].charge(4 * GIB)
    newer = launch("newer", ["gpu 0", "gpu 1"]).start([0, 0])
    with ThreadPoolExecutor() as pool:
        pool.submit(give_when_free_to)
        newer.workers.charge_first_extent()
    assert [it.mapper.account.mapped for it in newer.clients] == [GIB, GIB]


def test_workers_on_one_device_are_one_engine_and_split_its_bounds(launch):
    engine = launch("chat", ["cpu", "cpu"], min="2g", max="8g").start([0, 0])
    assert [(it.min_bytes, it.max_bytes) for it in engine.clients] == [(GIB, 4 * GIB)] * 2
    engine.workers.ask(DeviceClient.set_quota, 1, 1, 0, 80 * GIB)
    engine.workers.charge_first_extent()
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
    (own,) = launch("chat", ["gpu 0"]).clients
    own.join()
    with pytest.raises(ZeroDivisionError), own.leaving_on_error():
        _ = 1 / 0
    assert list_engines() == ([], [])


@pytest.mark.parametrize(
    ("bound", "cause"),
    [({"budget": "8g"}, "budget, 8 GiB"), ({"max": "10%"}, "max, 8 GiB"), ({}, "80 GiB")],
)
def test_a_min_that_cannot_fit_is_refused_before_the_weights_load(bound, cause):
    with pytest.raises(ValueError, match=f"81 GiB, which is more than .*{cause}"):
        DeviceClient("engine", SharingOptions(min="81g", **bound), "gpu 0", 80 * GIB)
