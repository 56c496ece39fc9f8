"""The memory that the API servers of one `vllm serve` share.

It is a file with no name, which they inherit as they are spawned. So no other process can open it,
it does not count against the size of /dev/shm, and nothing is left once they have all ended.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from typing import Any

_MFD_CLOEXEC = 1

_inherited: int | None = None


class _EntryPoint:
    """Unpickles as `run_server`, in a process that then has the file."""

    def __init__(self, run_server: Callable[..., None], descriptor: int) -> None:
        self._run_server, self._descriptor = run_server, descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._run_server, DupFd(self._descriptor))


def _inherit(run_server: Callable[..., None], duplicate: Any) -> Callable[..., None]:
    global _inherited
    _inherited = duplicate.detach()
    os.set_inheritable(_inherited, False)
    return run_server


@contextmanager
def with_shared_file(run_server: Callable[..., None]) -> Iterator[object]:
    """An entry point for the API servers that are spawned inside the `with` block."""
    # Pythons that were built against an old C library have no `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"kvtide-placement", _MFD_CLOEXEC)
    if descriptor < 0:
        # Each server will say that it runs without placement.
        yield run_server
        return
    try:
        yield _EntryPoint(run_server, descriptor)
    finally:
        os.close(descriptor)


def has_inherited_file() -> bool:
    return _inherited is not None


def map_inherited_file(size: int) -> mmap.mmap:
    """Every server asks for the same size, so it does not matter which comes first."""
    assert _inherited is not None
    os.ftruncate(_inherited, size)
    return mmap.mmap(_inherited, size)
