"""A GPU's identity, a reservation as a torch tensor, and a check that it works on this machine."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

import torch
from torch.utils.dlpack import from_dlpack

from kvtide._native import Reservation, page_size

_CUDA_DRIVER = "libcuda.so.1"
_DLPACK_CUDA = 2

# This prototype is private, since `ctypes.pythonapi` shares signatures with other libraries.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
    )


def identify(cuda_device: int) -> tuple[UUID, int]:
    """The UUID and the total memory of torch's `cuda:N`. This creates no CUDA context.

    The driver is asked, and not NVML, which may be absent, numbers devices in its own order, and
    answers for a MIG slice's parent.
    """
    driver = ctypes.CDLL(_CUDA_DRIVER)

    def call(name: str, *arguments: object) -> None:
        if code := driver[name](*arguments):
            raise OSError(f"{name} failed with CUDA error {code}")

    device, total, uuid = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), cuda_device)
    call("cuDeviceGetUuid_v2", uuid, device)
    call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
    return UUID(bytes=uuid.raw), total.value


def as_tensor(reservation: Reservation, cuda_device: int | None) -> torch.Tensor:
    """A flat int8 tensor over the whole reservation, mapped or not.

    It and its views keep the reservation alive. To touch an unmapped byte, even by printing
    the tensor, is a fault. `cuda_device` must be the one that the reservation was made on.
    """
    span = (ctypes.c_int8 * reservation.num_bytes).from_address(reservation.address)
    vars(span)["reservation"] = reservation
    tensor = torch.frombuffer(span, dtype=torch.int8)
    return tensor if cuda_device is None else _relabel(tensor, _DLPACK_CUDA, cuda_device)


def _relabel(tensor: torch.Tensor, device_type: int, device_id: int) -> torch.Tensor:
    """A tensor over the same addresses, labelled with another device. It keeps `tensor` alive.

    Given a bare pointer, torch asks the driver for its device, and an unmapped address has
    none. DLPack states the device, so torch does not ask.
    """
    capsule = tensor.__dlpack__()
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device_type, head.device_id = device_type, device_id
    return from_dlpack(capsule)


def self_test(cuda_device: int | None) -> None:
    """Maps, writes, unmaps and remaps two pages. A RuntimeError names the step that failed."""

    @contextmanager
    def step(name: str) -> Iterator[None]:
        try:
            yield
            # A kernel's fault is reported late, and would be blamed on the next step.
            if cuda_device is not None:
                torch.cuda.synchronize(cuda_device)
        except Exception as error:
            place = "the host" if cuda_device is None else f"cuda:{cuda_device}"
            raise RuntimeError(
                f"elastic memory failed its self-test on {place}, at the step '{name}': {error}"
            ) from error

    with step("reserve"):
        page = page_size(cuda_device)
        reservation = Reservation(3 * page, cuda_device)
    with step("make a tensor"):
        # The first page stays unmapped, and the range straddles the other two.
        pages = as_tensor(reservation, cuda_device)[page:]
        ranges = [(page + page // 2, page)]
    with step("map"):
        _map(reservation, ranges)
    with step("check zeros"):
        _expect(pages, 0)
    with step("write"):
        pages.fill_(0x5A)
    with step("read"):
        _expect(pages, 0x5A)
    with step("unmap"):
        reservation.unmap(ranges)
    with step("remap"):
        _map(reservation, ranges)
    with step("check zeros after the remap"):
        _expect(pages, 0)
    with step("clear"):
        reservation.clear()


def _map(reservation: Reservation, ranges: list[tuple[int, int]]) -> None:
    if not reservation.map(ranges):
        raise MemoryError("the device is out of memory")


def _expect(pages: torch.Tensor, byte: int) -> None:
    # The bytes are compared on the host, so that torch's allocator keeps no GPU memory.
    if num_wrong := int((pages.cpu() != byte).sum()):
        raise ValueError(f"{num_wrong} of {len(pages)} bytes are not {byte:#04x}")
