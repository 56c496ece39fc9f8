"""The CUDA backing on the real driver. One test fills the GPU, so nothing else should use it."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from kvtide import InvalidArgumentError
from kvtide._arena import as_tensor, self_test
from kvtide._native import Footprint, Reservation, page_size

DEVICE = 0
MIB = 1 << 20


@pytest.fixture
def page():
    return page_size(DEVICE)


def free_bytes():
    torch.cuda.synchronize(DEVICE)
    return torch.cuda.mem_get_info(DEVICE)[0]


def unmap(reservation, ranges):
    torch.cuda.synchronize(DEVICE)
    reservation.unmap(ranges)


def test_the_self_test_passes_on_every_device():
    for device in range(torch.cuda.device_count()):
        self_test(device)
    assert torch.cuda.current_device() == DEVICE


def test_a_tensor_and_its_views_need_no_mapped_page(page):
    reservation = Reservation(1 << 38, DEVICE)
    tensor = as_tensor(reservation, DEVICE)
    assert (tensor.device, tensor.dtype) == (torch.device("cuda", DEVICE), torch.int8)
    assert (tensor.data_ptr(), len(tensor)) == (reservation.address, 1 << 38)
    assert tensor[page:].view(torch.bfloat16).data_ptr() == reservation.address + page


def test_the_driver_sees_memory_come_and_go():
    before = free_bytes()

    def assert_grown_by(num_bytes):
        # The driver's page tables take memory too.
        assert before - free_bytes() == pytest.approx(num_bytes, abs=32 * MIB)

    reservation = Reservation(4 << 30, DEVICE)
    assert reservation.map([(0, 512 * MIB), (2 << 30, 256 * MIB)])
    assert_grown_by(768 * MIB)
    unmap(reservation, [(0, 512 * MIB)])
    assert_grown_by(256 * MIB)
    reservation.clear()
    assert_grown_by(0)
    assert reservation.map([(0, 512 * MIB)])
    view = as_tensor(reservation, DEVICE)[:MIB]
    del reservation
    gc.collect()
    assert_grown_by(512 * MIB)
    del view
    assert_grown_by(0)


def test_memory_passed_on_carries_no_old_contents(page):
    ranges = [(0, 64 * page)]
    reservations = [Reservation(64 * page, DEVICE) for _ in range(2)]
    for reservation in reservations * 3:
        tensor = as_tensor(reservation, DEVICE)
        assert reservation.map(ranges)
        assert not tensor.any()
        tensor.fill_(-1)
        unmap(reservation, ranges)


@pytest.mark.parametrize("pages_per_block", [0.3, 1, 1.53, 2])
def test_random_blocks_keep_their_contents(page, pages_per_block):
    size, choices = int(page * pages_per_block), random.Random(0)
    reservation, footprint = Reservation(16 * size, DEVICE), Footprint(page)
    blocks = as_tensor(reservation, DEVICE)[: 16 * size].view(16, size)
    live = {}
    for _ in range(200):
        block = choices.randrange(16)
        ranges = [(block * size, size)]
        if live.pop(block, None):
            footprint.remove(ranges)
            unmap(reservation, ranges)
        else:
            footprint.add(ranges)
            assert reservation.map(ranges)
            blocks[block] = live[block] = choices.randrange(1, 128)
        assert reservation.mapped_bytes == footprint.mapped_bytes
        assert all((blocks[block] == byte).all() for block, byte in live.items())


def test_a_full_device_is_a_miss_that_changes_nothing(page):
    total = torch.cuda.mem_get_info(DEVICE)[1]
    reservation = Reservation(2 * total, DEVICE)
    first = as_tensor(reservation, DEVICE)[:page]
    assert reservation.map([(0, page)])
    first.fill_(7)
    before = free_bytes()
    assert not reservation.map([(0, 2 * total)])
    with pytest.raises(InvalidArgumentError):
        reservation.unmap([(0, 2 * total)])
    assert reservation.mapped_bytes == page
    assert free_bytes() == pytest.approx(before, abs=total // 200)
    assert (first == 7).all()
    assert reservation.map([(page, page)])


def test_a_thread_with_no_context_can_map(page):
    reservation = Reservation(page, DEVICE)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reservation.map, [(0, page)]).result()
    assert not as_tensor(reservation, DEVICE).any()


def test_dropping_waits_for_queued_kernels(page):
    reservation = Reservation(64 * page, DEVICE)
    assert reservation.map([(0, 64 * page)])
    tensor = as_tensor(reservation, DEVICE)
    for _ in range(500):
        tensor.add_(1)
    del reservation, tensor
    torch.cuda.synchronize(DEVICE)


@triton.jit
def increment_blocks(cache, block_table, block_size, width: tl.constexpr):
    block = tl.load(block_table + tl.program_id(0))
    slots = cache + block * block_size + tl.arange(0, width)
    tl.store(slots, tl.load(slots) + 1)


def test_a_cuda_graph_replays_across_unmap_and_map(page):
    reservation = Reservation(8 * page, DEVICE)
    cache = as_tensor(reservation, DEVICE).view(torch.int32).view(8, -1)
    block_table = torch.tensor([1, 2], device=cache.device)

    def step():
        increment_blocks[(2,)](cache, block_table, cache.stride(0), width=128)

    def counts(*blocks):
        return [cache[block, :128].unique().item() for block in blocks]

    # Triton asks the driver about each pointer that it is given, so the first page stays mapped.
    assert reservation.map([(block * page, page) for block in (0, 1, 2)])
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    assert counts(1, 2) == [2, 2]

    unmap(reservation, [(2 * page, page)])
    assert reservation.map([(5 * page, page)])
    block_table[1] = 5
    graph.replay()
    assert counts(1, 5) == [3, 1]

    # As in sleep and wake.
    reservation.clear()
    assert reservation.map([(0, 3 * page)])
    block_table[1] = 2
    graph.replay()
    assert counts(1, 2) == [1, 1]
