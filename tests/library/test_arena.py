import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kvtide import InvalidArgumentError, _arena
from kvtide._arena import as_tensor, self_test
from kvtide._native import Footprint, Reservation, page_size

PAGE = 64 << 10
MIB = 1 << 20
TEST_DRIVER = Path(__file__).parents[2] / "rust" / "memory" / "tests" / "backing" / "driver"


def resident_bytes():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"RssShmem:\s+(\d+) kB", status)[1]) << 10


def allocated_bytes():
    """Unlike the resident bytes, this counts pages that are unmapped but not given back."""
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    ours = [path for path in files if str(path.readlink()).startswith("/memfd:kvtide")]
    return sum(path.stat().st_blocks * 512 for path in ours)


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_reservation_is_whole_pages_and_costs_nothing():
    reservation = Reservation((64 << 30) + 1, None)
    assert reservation.page_size == page_size(None) == PAGE
    assert reservation.num_bytes == (64 << 30) + PAGE
    tensor = as_tensor(reservation, None)
    assert (tensor.dtype, tensor.shape) == (torch.int8, (reservation.num_bytes,))
    assert tensor.data_ptr() == reservation.address
    assert reservation.mapped_bytes == 0


def test_the_operating_system_sees_memory_come_and_go():
    gc.collect()
    resident, allocated = resident_bytes(), allocated_bytes()

    def assert_grown_by(num_bytes):
        assert allocated_bytes() - allocated == num_bytes
        assert resident_bytes() - resident == pytest.approx(num_bytes, abs=4 * MIB)

    reservation = Reservation(1 << 30, None)
    assert reservation.map([(0, 32 * MIB), (512 * MIB, 16 * MIB)])
    assert_grown_by(48 * MIB)
    reservation.unmap([(0, 32 * MIB)])
    assert_grown_by(16 * MIB)
    reservation.clear()
    assert_grown_by(0)
    assert reservation.map([(0, 32 * MIB)])
    del reservation
    assert_grown_by(0)


def test_blocks_that_straddle_pages_keep_their_contents():
    size = PAGE * 153 // 100
    reservation, footprint = Reservation(3 * size, None), Footprint(PAGE)
    blocks = as_tensor(reservation, None)[: 3 * size].view(3, size)
    for block, cost in enumerate([2, 2, 1]):
        assert footprint.cost([(block * size, size)]) == cost * PAGE
        footprint.add([(block * size, size)])
        assert reservation.map([(block * size, size)])
        blocks[block] = block + 1
    footprint.remove([(size, size)])
    reservation.unmap([(size, size)])
    assert reservation.mapped_bytes == footprint.mapped_bytes == 4 * PAGE
    assert [blocks[block].unique().tolist() for block in (0, 2)] == [[1], [3]]


@pytest.mark.parametrize("is_relabelled", [False, True])
def test_a_view_keeps_the_reservation_alive(is_relabelled):
    gc.collect()
    before = allocated_bytes()
    reservation = Reservation(2 * PAGE, None)
    reservation.map([(PAGE, PAGE)])
    tensor = as_tensor(reservation, None)
    if is_relabelled:
        # The way to a CUDA tensor, with DLPack's number for the CPU.
        tensor = _arena._relabel(tensor, 1, 0)
    view, whole = tensor[PAGE:].view(torch.float16), weakref.ref(tensor)
    del reservation, tensor
    gc.collect()
    assert allocated_bytes() == before + PAGE
    assert view.fill_(2).mean() == 2
    del view
    assert whole() is None
    assert allocated_bytes() == before


def test_touching_an_unmapped_page_is_a_fault():
    result = python("""
        import ctypes, resource
        from kvtide._native import Reservation
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        reservation = Reservation(1, None)
        reservation.map([(0, 1)])
        reservation.unmap([(0, 1)])
        ctypes.string_at(reservation.address, 1)
    """)
    assert result.returncode == -signal.SIGSEGV


def test_a_forked_child_does_not_take_the_memory_with_it():
    result = python("""
        import ctypes, os
        from kvtide._native import Reservation
        reservation = Reservation(1, None)
        reservation.map([(0, 4)])
        ctypes.memmove(reservation.address, b"keep", 4)
        if os.fork() == 0:
            del reservation
            os._exit(0)
        os.wait()
        assert ctypes.string_at(reservation.address, 4) == b"keep"
    """)
    assert result.returncode == 0, result.stderr


def test_threads_take_turns():
    reservation = Reservation(8 * PAGE, None)

    def come_and_go(offset):
        for _ in range(200):
            assert reservation.map([(offset, 2 * PAGE)])
            reservation.unmap([(offset, 2 * PAGE)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(come_and_go, range(0, 4 * PAGE, PAGE)))
    assert reservation.mapped_bytes == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda _: Reservation(0, None),
        lambda _: Reservation(1 << 62, None),
        lambda _: Reservation(1, -1),
        lambda _: page_size(1 << 40),
        lambda _: Footprint(0),
        lambda _: Footprint(PAGE).cost([(0, 1 << 62)]),
        lambda _: Footprint(PAGE).remove([(0, 1)]),
        lambda reservation: reservation.map([(PAGE, 1), (PAGE, PAGE + 1)]),
        lambda reservation: reservation.map([(-1, 1)]),
        lambda reservation: reservation.unmap([(0, 8), (8, 8)]),
    ],
)
def test_bad_arguments_change_nothing(call):
    reservation = Reservation(2 * PAGE, None)
    reservation.map([(0, 8)])
    with pytest.raises(InvalidArgumentError):
        call(reservation)
    assert reservation.mapped_bytes == PAGE


def test_the_drivers_failures_are_a_miss_or_an_os_error(tmp_path):
    compile_driver = ["cc", "-shared", "-fPIC", "-I.", "driver.c", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_driver, cwd=TEST_DRIVER, check=True)
    code = """
        import ctypes
        from kvtide._native import Reservation, page_size
        driver, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t
        page = page_size(1)
        reservation = Reservation(4 * page, 1)
        driver.test_set_capacity(size(2 * page))
        print(reservation.map([(0, 3 * page)]), reservation.map([(0, page)]))
        driver.test_fail(size(2), size(1), 999)
        try:
            reservation.map([(page, page)])
        except OSError as error:
            print(error)
        assert reservation.mapped_bytes == driver.test_bytes_in_use() == page
    """
    result = python(code, LD_LIBRARY_PATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stdout == "False True\ncuMemMap failed with CUDA_ERROR_UNKNOWN (999)\n"


def test_the_self_test_passes_on_the_host():
    self_test(None)


def test_the_self_test_names_a_missing_device():
    with pytest.raises(RuntimeError, match="on cuda:4096, at the step 'reserve'"):
        self_test(4096)


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("map", lambda _: False, "'map': the device is out of memory"),
        ("unmap", lambda _: None, "'check zeros after the remap': 131072 of 131072 bytes"),
    ],
)
def test_the_self_test_names_the_step_that_failed(monkeypatch, method, broken, message):
    class Broken:
        def __init__(self, *arguments):
            self.real = Reservation(*arguments)

        def __getattr__(self, name):
            return broken if name == method else getattr(self.real, name)

    monkeypatch.setattr(_arena, "Reservation", Broken)
    with pytest.raises(RuntimeError, match=message):
        self_test(None)
