"""Triton's real compiler and launcher with no GPU, over the driver in stub_driver.c."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.nvidia import driver

# Triton links its launcher against the file, so it must last as long as the process.
_FOLDER = tempfile.TemporaryDirectory()


def load() -> ctypes.c_int:
    """Builds and loads the stub, and returns its count of launches.

    Call it before anything loads a real driver: the first `libcuda.so.1` serves the whole process.
    """
    library, source = Path(_FOLDER.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{driver.include_dirs[0]}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", library, source], check=True)
    return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "num_launches")


def activate(capability: int = 90) -> None:
    """Makes Triton compile for a compute capability, and launch on the stub."""
    os.environ["TRITON_LIBCUDA_PATH"] = _FOLDER.name
    sys.setdlopenflags(os.RTLD_LAZY)  # The stub lacks the functions that no launch calls.
    gpu = driver.CudaDriver()
    gpu.get_current_device = lambda: 0
    gpu.get_current_stream = lambda device: 0
    gpu.get_device_capability = lambda device: divmod(capability, 10)
    triton.runtime.driver.set_active(gpu)
