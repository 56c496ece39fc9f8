"""What has been learned, through a real disk store and vLLM's scheduler."""

import time

import pytest

from kvtide._native import DiskStore
from kvtide.vllm._learned import Learned
from support.oracle.engine import CheckedEngine

SIZE = 16 << 20


@pytest.fixture
def store(tmp_path):
    yield (store := DiskStore(str(tmp_path / "disk"), SIZE))
    store.close(60)


def start(store):
    def read(name):
        assert store.wait(60)
        return store.read_record(name, 60)

    engine = CheckedEngine("kvtide", 40, max_model_len=160)
    return engine, Learned(engine.scheduler, SIZE, read, store.write_record)


def knowledge(engine):
    return engine.manager.core.export_learned(SIZE)


def serve(engine):
    for first in (0, 1000, 0, 2000):
        engine.serve(range(first, first + 100))


def test_a_killed_engine_leaves_what_it_knew_a_minute_before(store, monkeypatch):
    engine, learned = start(store)
    nothing = knowledge(engine)
    serve(engine)
    later = time.monotonic() + 61
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        learned.save_if_due()
        saved = knowledge(engine)
        serve(engine)
        learned.save_if_due()
    assert knowledge(start(store)[0]) == saved not in (nothing, knowledge(engine))


def test_an_engine_that_has_served_nothing_leaves_the_record_alone(store):
    (old, old_learned), (_, new_learned) = start(store), start(store)
    serve(old)
    old_learned.save()
    new_learned.save()
    assert knowledge(start(store)[0]) == knowledge(old)


def test_a_foreign_record_costs_one_warning(vllm_log):
    engine = CheckedEngine("kvtide", 40, max_model_len=160)
    nothing = knowledge(engine)
    Learned(engine.scheduler, SIZE, lambda name: b"foreign", print)
    assert vllm_log.text.count("learns the traffic anew") == 1
    assert knowledge(engine) == nothing
