"""A worker's copy threads, on vLLM's own batching. The driver and its streams are made up."""

import ctypes
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm.v1.simple_kv_offload import cuda_mem_ops

from kvtide.vllm._host import cuda
from kvtide.vllm._host.copier import MAX_DESCRIPTORS, Copier

NUM_REGIONS, NUM_BLOCKS = 36, 1875
LONG_ENOUGH = 60


class Driver:
    """Notes what it is asked to do, in order."""

    def __init__(self):
        self.calls, self.failing_call = [], None
        self.may_end = threading.Event()
        self.may_end.set()

    def copy_batch(self, destinations, sources, sizes, count, *_):
        self.calls.append(count)
        if len(self.calls) == self.failing_call:
            return 1
        arrays = ((ctypes.c_uint64 * count).from_address(x) for x in (destinations, sources, sizes))
        for descriptor in zip(*arrays, strict=True):
            ctypes.memmove(*descriptor)
        return 0

    def synchronize(self):
        self.may_end.wait()
        self.calls.append("wait")


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    event = SimpleNamespace(record=lambda _: None, synchronize=driver.synchronize)
    monkeypatch.setattr(cuda_mem_ops, "_batch_memcpy", (driver.copy_batch, 1))
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(cuda, "current_platform", Mock())
    yield driver
    driver.may_end.set()


@pytest.fixture
def rig(driver):
    names = map(str, range(NUM_REGIONS))
    device = {name: torch.randint(1, 100, (NUM_BLOCKS, 4), dtype=torch.int8) for name in names}
    host = {name: torch.zeros_like(region) for name, region in device.items()}
    stream = SimpleNamespace(cuda_stream=0, wait_event=driver.calls.append)
    copier = Copier(cuda.CudaLink(device, host, stream, is_store=True), "test")
    yield copier, device, host
    copier.close()


def test_a_long_copy_follows_its_step_and_reaches_the_driver_in_parts(driver, rig):
    """These are 30,000 tokens of an 8B model."""
    copier, device, host = rig
    copier.start(1, range(NUM_BLOCKS), range(NUM_BLOCKS)[::-1], "the step")
    assert copier.wait(LONG_ENOUGH)
    first, *batches, last = driver.calls
    assert (first, sum(batches), last) == ("the step", 67_500, "wait")
    assert max(batches) <= MAX_DESCRIPTORS
    assert all(torch.equal(device[name].flip(0), host[name]) for name in device)
    assert (copier.take_outcomes(), copier.take_outcomes()) == ({1: True}, {})


def test_the_device_is_set_once_since_that_allocates_on_a_full_one(rig):
    copier, *_ = rig
    for number in (1, 2):
        copier.start(number, [0], [0], "the step")
    assert copier.wait(LONG_ENOUGH)
    cuda.current_platform.set_device.assert_called_once()


def test_a_failure_is_reported_once_its_parts_have_ended_and_the_next_copy_is_made(driver, rig):
    copier, device, host = rig
    driver.failing_call = 3
    copier.start(1, range(1000), range(1000), "first")
    copier.start(2, [7], [1500], "second")
    assert copier.wait(LONG_ENOUGH)
    assert driver.calls[3:] == ["wait", "second", NUM_REGIONS, "wait"]
    assert copier.take_outcomes() == copier.recent_outcomes() == {1: False, 2: True}
    assert torch.equal(host["0"][1500], device["0"][7])


def test_no_call_waits_for_a_copy_that_never_ends(driver, rig):
    copier, _, _ = rig
    driver.may_end.clear()
    copier.start(1, [1], [1], None)
    copier.start(2, [2], [2], None)
    assert not copier.wait(0.01)
    copier.close()
    assert copier.take_outcomes() == {}
    driver.may_end.set()
    assert copier.wait(LONG_ENOUGH)
    assert copier.take_outcomes()[2] is False
