"""A GPU worker's KV buffer, over the host's pages, on a device that runs its work late."""

import pytest
import torch

from kvtide._elastic.geometry import BufferGeometry, choose_extent_size
from kvtide._native import Reservation, page_size
from kvtide.vllm._elastic import buffer

MIB = 2**20
PAGE = page_size(None)
DEVICE = torch.device("cuda", 1)
EXTENT = [(PAGE, PAGE), (3 * PAGE, PAGE)]


class LateDevice:
    """Kernels stay queued until the device is waited for. Torch's cache may fill the memory."""

    def __init__(self):
        self.num_queued = self.num_unmaps = 0
        self.taken_by = set()

    def synchronize(self, device):
        if device == DEVICE:
            self.num_queued = 0

    def empty_cache(self):
        self.taken_by.discard("torch's cache")

    def before_unmap(self):
        assert not self.num_queued, "a queued kernel would fault"
        self.num_unmaps += 1


class Pages:
    """A reservation that keeps that device's rules."""

    def __init__(self, device, num_bytes):
        self._device, self._pages = device, Reservation(num_bytes, None)

    def __getattr__(self, name):
        return getattr(self._pages, name)

    def map(self, ranges):
        return not self._device.taken_by and self._pages.map(ranges)

    def unmap(self, ranges):
        self._device.before_unmap()
        self._pages.unmap(ranges)

    def clear(self):
        self._device.before_unmap()
        self._pages.clear()


@pytest.fixture
def device(monkeypatch):
    device = LateDevice()
    monkeypatch.setattr(buffer, "cuda_index", lambda _: None)
    monkeypatch.setattr(buffer, "Reservation", lambda num_bytes, _: Pages(device, num_bytes))
    monkeypatch.setattr(torch.accelerator, "synchronize", device.synchronize)
    monkeypatch.setattr(torch.accelerator, "empty_cache", device.empty_cache)
    return device


@pytest.fixture
def warming_up(device):
    made = buffer.Buffer(4 * PAGE, DEVICE, [2 * PAGE, 2 * PAGE])
    made.resize_segments_([PAGE, PAGE])
    return made


@pytest.fixture
def serving(warming_up):
    warming_up.end_warm_up()
    assert warming_up.map_extents({1: EXTENT})
    return warming_up


@pytest.mark.parametrize(
    ("phase", "call", "arguments"),
    [
        ("warming_up", "release_physical", ()),
        ("warming_up", "end_warm_up", ()),
        ("serving", "unmap_extents", ([1],)),
        ("serving", "release_physical", ()),
        ("serving", "free", ()),
    ],
)
def test_every_unmap_waits_for_the_device(request, device, phase, call, arguments):
    pages = request.getfixturevalue(phase)
    device.num_queued, device.num_unmaps = 1, 0
    getattr(pages, call)(*arguments)
    assert (device.num_unmaps, pages.physical_bytes) == (1, 0)


def test_a_map_does_not_wait_for_the_device(device, serving):
    device.num_queued = 1
    assert serving.map_extents({0: [(0, PAGE)]})
    assert device.num_queued == 1


def test_a_warm_up_commit_takes_what_torch_has_cached(device, warming_up):
    device.taken_by = {"torch's cache"}
    warming_up.resize_segments_([2 * PAGE, 2 * PAGE])
    assert warming_up.physical_bytes == 4 * PAGE


def test_waking_takes_what_torch_has_cached(device, serving):
    serving.release_physical()
    device.taken_by = {"torch's cache"}
    serving.resize_segments_([2 * PAGE, 2 * PAGE])
    assert serving.physical_bytes == 2 * PAGE


def test_a_commit_that_still_does_not_fit_raises_and_changes_nothing(device, warming_up):
    device.taken_by = {"torch's cache", "another program"}
    with pytest.raises(torch.OutOfMemoryError, match="no memory left for the KV cache"):
        warming_up.resize_segments_([2 * PAGE, 2 * PAGE])
    assert (warming_up.physical_bytes, len(warming_up.segment_view(0))) == (2 * PAGE, PAGE)


def test_growth_does_not_take_the_activations_headroom(device, serving):
    device.taken_by = {"torch's cache"}
    assert not serving.map_extents({0: [(0, PAGE)]})
    assert device.taken_by == {"torch's cache"}


@pytest.mark.parametrize(
    ("block_bytes", "extent_size"),
    [(MIB // 2, 128), (2 * MIB, 32), (3 * MIB, 22), (100 * MIB, 2)],
)
def test_a_block_outermost_extent_has_many_pages_and_two_blocks(block_bytes, extent_size):
    geometry = BufferGeometry(2 * MIB, 1000, segments=((0, block_bytes),), min_blocks=2)
    assert choose_extent_size([geometry]) == extent_size
    assert geometry.most_bytes(extent_size) == extent_size * block_bytes
