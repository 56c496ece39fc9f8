"""An elastic engine's start, on devices that stand in for GPUs. The ledger is real."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvtide._native import Account
from kvtide.vllm._elastic import engine, waiting, worker
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.share import Share
from kvtide.vllm._options import Options
from kvtide.vllm._seams import ELASTIC_SEAMS, first_fault

pytestmark = pytest.mark.usefixtures("ledger")
GIB = 2**30


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(engine, "_devices", lambda config: {"gpu 0": 80 * GIB, "gpu 1": 80 * GIB})
    monkeypatch.setattr(waiting, "_TURN_SECONDS", 5)


def test_vllm_has_every_seam():
    assert first_fault(ELASTIC_SEAMS) is None


@pytest.mark.parametrize("free_at_start", [79 * GIB, 58 * GIB], ids=["first", "second"])
def test_overhead_is_the_same_beside_a_neighbour(free_at_start):
    cache = SimpleNamespace(
        physical_bytes=0, reserved_headroom_bytes=GIB, torch_reserve_growth_bytes=2 * GIB
    )
    weights, margin = 18 * GIB, GIB
    overhead = worker.overhead_of(cache, free_at_start, free_at_start - weights)
    assert overhead == weights + 2 * GIB + margin


@pytest.mark.parametrize("is_full", [False, True])
def test_two_engines_on_two_gpus_start_in_turn(is_full):
    def start(tenant):
        geometry = Geometry(GIB, 8, layers=((0, GIB),))
        shares = [Share(account, [geometry], 1) for account in tenant._accounts.values()]
        tenant._charge_first_extent(shares)
        tenant._release()
        return [share.account.mapped for share in shares]

    def start_second():
        return start(engine.Tenant(None, Options(name="second", pool="other")))

    older = Account("gpu 0", "default", "older", 4 * GIB)
    older.set_terms(4 * GIB, 80 * GIB, 0, 80 * GIB)
    assert older.charge(4 * GIB * is_full)
    first = engine.Tenant(None, Options(name="first", budget="8g"))
    older.set_terms(0, 80 * GIB, 0, 80 * GIB)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(start_second)
        threading.Timer(0.3, older.credit, [older.mapped]).start()
        assert start(first) == second.result() == [GIB, GIB]


@pytest.mark.parametrize(
    ("bound", "cause"),
    [({"budget": "8g"}, "budget, 8 GiB"), ({"max": "10%"}, "max, 8 GiB"), ({}, "80 GiB")],
)
def test_a_min_that_cannot_fit_is_refused_before_the_weights_load(bound, cause):
    with pytest.raises(ValueError, match=f"81 GiB, which is more than .*{cause}"):
        engine.Tenant(None, Options(name="engine", min="81g", **bound))
