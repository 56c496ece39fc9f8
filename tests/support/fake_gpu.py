"""A GPU that is not there: what CUDA's driver, NVML and torch would say of it.

`FakeGpu.install` has them all answer from one set of figures. `start_as_on_a_gpu` then sends a CPU
worker down the path that only a GPU's takes.
"""

import ctypes
import mmap
import subprocess
from collections import Counter
from types import SimpleNamespace
from uuid import UUID

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml

from kvtide import _arena
from kvtide._native import page_size
from kvtide.vllm._elastic import device, worker

GIB = 2**30
TOTAL = 80 * GIB
NUM_DEVICES = 4

# Device n has 80 GiB less n, and a UUID of sixteen bytes 0xA0 + n. No call here makes a context.
_DRIVER = f"""
#include <stddef.h>
#include <string.h>

static int is_initialized;

int cuInit(unsigned flags) {{ is_initialized = 1; return flags != 0; }}

int cuDeviceGet(int *device, int ordinal) {{
    *device = 0xA0 + ordinal;
    return !is_initialized ? 3 : ordinal < {NUM_DEVICES} ? 0 : 101;
}}

int cuDeviceGetUuid_v2(char *uuid, int device) {{ memset(uuid, device, 16); return 0; }}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {{
    *bytes = {TOTAL} - (size_t)(device - 0xA0) * {GIB};
    return 0;
}}
"""


def build_driver(folder):
    library = folder / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    return library


class HostPages:
    """Stands for vLLM's `VmmDriver`. To touch a page that is not mapped is a fault."""

    def __init__(self):
        self._libc = ctypes.CDLL(None)
        self._reserved = {}

    def granularity(self, *_):
        return mmap.PAGESIZE

    def reserve(self, size):
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._reserved[address] = pages
        self.unmap(address, size)
        return address

    def set_access(self, address, size, _device):
        self._call("mprotect", address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address, size):
        self._call("madvise", address, size, mmap.MADV_DONTNEED)
        self._call("mprotect", address, size, 0)

    def uint8_tensor(self, address, size, _device):
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)

    def _call(self, name, address, size, flags):
        assert not getattr(self._libc, name)(ctypes.c_void_p(address), ctypes.c_size_t(size), flags)

    def _nothing_to_do(self, *_):
        return 0

    ensure_context = create = map = release = free_reserved = _nothing_to_do


def uuid_of(ordinal):
    return UUID(bytes=bytes([0xA0 + ordinal] * 16))


class FakeGpu:
    """`cuda:0`. `taken` has the bytes in use, by their purpose."""

    def __init__(self):
        self.taken = Counter()
        self.kv_buffer = None
        self.activation_peak = 2 * GIB
        self.torch_cap = TOTAL
        # What NVML calls it. With no name there is no NVML.
        self.nvml_name = f"GPU-{uuid_of(0)}"

    @property
    def free(self):
        mapped = self.kv_buffer.physical_bytes if self.kv_buffer else 0
        return TOTAL - self.taken.total() - mapped

    def install(self, patch, driver):
        def set_cap(fraction, _device):
            self.torch_cap = round(fraction * TOTAL)

        patch.setattr(_arena, "_CUDA_DRIVER", str(driver))
        patch.setattr(device, "page_size", lambda ordinal: page_size(None))
        patch.setattr(torch.cuda, "set_per_process_memory_fraction", set_cap)
        patch.setattr(type(current_platform), "is_integrated_gpu", lambda *_: False)
        for name, answer in {
            "current_device_index": lambda: 0,
            "get_memory_info": lambda *_: (self.free, TOTAL),
            "memory_reserved": lambda *_: self.taken["weights"] + self.taken["torch's cache"],
            "memory_stats": self._memory_stats,
            "reset_peak_memory_stats": lambda *_: None,
            "empty_cache": lambda: self.taken.pop("torch's cache", None),
        }.items():
            patch.setattr(torch.accelerator, name, answer)
        self._install_nvml(patch)
        return self

    def _memory_stats(self, *_):
        weights = self.taken["weights"]
        return {
            "allocated_bytes.all.current": weights,
            "allocated_bytes.all.peak": weights + self.activation_peak,
        }

    def _install_nvml(self, patch):
        nvml = import_pynvml()

        def initialize():
            if self.nvml_name is None:
                raise nvml.NVMLError(nvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        def find(name):
            if name != self.nvml_name:
                raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)
            return self

        patch.setattr(nvml, "nvmlInit", initialize)
        patch.setattr(nvml, "nvmlShutdown", lambda: None)
        patch.setattr(nvml, "nvmlDeviceGetHandleByUUID", find)
        patch.setattr(nvml, "nvmlDeviceGetMemoryInfo", lambda it: SimpleNamespace(free=it.free))


def start_as_on_a_gpu(patch, gpu, context, nccl, weights):
    """The next engine in this process takes these bytes of `gpu`, each when a real one would.

    It runs the GPU worker's own profiling, warm-up, measured sizing and `extend_kv_cache`.
    """
    from kvtide.vllm._cpu.worker import TorchCpuWorker  # isort: skip

    from vllm.utils.mem_utils import MemorySnapshot
    from vllm.v1.worker import gpu_worker, workspace

    def taking(purpose, num_bytes, stock):
        def call(*args, **kwargs):
            gpu.taken[purpose] = num_bytes
            return stock(*args, **kwargs)

        return call

    def init_device(self, stock=TorchCpuWorker.init_device):
        taking("context", context, stock)(self)
        patch.setattr(workspace, "_manager", workspace.WorkspaceManager(self.device))
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.init_free_memory, self.requested_memory = gpu.free, TOTAL

    def load_model(self, *args, stock=TorchCpuWorker.load_model, **kwargs):
        taking("weights", weights, stock)(self, *args, **kwargs)
        self.model_runner.model_memory_usage = weights

    def warm_up(self):
        gpu.kv_buffer = self.model_runner.extensible_kv_cache.buffer
        return gpu_worker.Worker.compile_or_warm_up_model(self)

    def turn_on_the_extensible_cache(config):
        config.cache_config.enable_extensible_kv_cache = True

    make_groups = taking("nccl", nccl, gpu_worker.ensure_model_parallel_initialized)
    profile = gpu_worker.Worker.determine_available_memory
    patch.setattr(worker, "device_of", lambda _: device.Gpu(0))
    patch.setattr(VllmConfig, "_resolve_extensible_kv_cache", turn_on_the_extensible_cache)
    patch.setattr(TorchCpuWorker, "init_device", init_device)
    patch.setattr(gpu_worker, "ensure_model_parallel_initialized", make_groups)
    patch.setattr(TorchCpuWorker, "load_model", load_model)
    patch.setattr(TorchCpuWorker, "determine_available_memory", profile)
    patch.setattr(TorchCpuWorker, "compile_or_warm_up_model", warm_up)
    patch.setattr(gpu_worker, "vmm_unavailable_reason", lambda *_: None)
    patch.setattr(gpu_worker, "granule_size", lambda _: page_size(None))
    patch.setattr(gpu_worker, "kernel_warmup", lambda _: None)  # It tunes CUDA kernels.
    _take_the_gdn_builders_cuda_branches(patch)
    _back_vllms_own_buffer_with_host_pages(patch)


def _back_vllms_own_buffer_with_host_pages(patch):
    """An engine with fixed memory keeps vLLM's buffer, where an elastic one has kvtide's."""
    from vllm.utils import extensible_tensor
    from vllm.v1.worker import extensible_kv_cache

    def on_the_gpu(*args, device, **kwargs):
        return extensible_tensor.ExtensibleTensor(*args, device="cuda:0", **kwargs)

    pages = HostPages()
    patch.setattr(extensible_tensor, "get_vmm_driver", lambda: pages)
    # vLLM 0.35 does not ask its driver for the tensor.
    patch.setattr(extensible_tensor, "uint8_tensor_from_ptr", pages.uint8_tensor)
    patch.setattr(extensible_kv_cache, "ExtensibleTensor", on_the_gpu)


def _take_the_gdn_builders_cuda_branches(patch):
    """On CUDA, groups share one builder's metadata, which is staged in buffers for graphs."""
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder
    from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext as States

    def initialize(self, *args, stock=Builder.__init__, **kwargs):

        (config,) = (it for it in (*args, *kwargs.values()) if isinstance(it, VllmConfig))
        with patch.context() as briefly:
            # With no graphs this is 0, and the buffers would be empty.
            briefly.setattr(config.compilation_config, "max_cudagraph_capture_size", None)
            stock(self, *args, **kwargs)
        self.use_full_cuda_graph = self.supports_update_block_table = True
        self.mamba_aligned_state_indices = None

    def compute_indices(self, *args, stock=States.compute_aligned_state_indices):
        with patch.context() as briefly:
            # vLLM asserts that the lengths are on an accelerator. Triton does not read this.
            briefly.setattr(torch.Tensor, "is_xpu", True, raising=False)
            return stock(self, *args)

    patch.setattr(Builder, "__init__", initialize)
    patch.setattr(States, "compute_aligned_state_indices", compute_indices)
