"""The device that a worker runs on: its name in the ledger, and what the worker takes of it.

The ledger leaves `capacity - sum(overheads)` for KV memory. So a worker's overhead must cover all
else that it takes or may take, and torch's allocator must stay within it:

    overhead = CUDA context + NCCL buffers + weights and graphs + activation headroom

vLLM first reads the free memory when the context and the buffers exist, so kvtide measures those.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped]
import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.import_utils import import_pynvml

from kvtide import _arena
from kvtide._elastic.client import HOST
from kvtide._native import page_size
from kvtide.vllm._config_checks import refuse_elastic

# The charge for a CUDA context or a communicator that cannot be measured. It is meant to err high.
_UNMEASURED_BYTES = 1 << 30


class Measurement(NamedTuple):
    """A worker's figures for the ledger, in bytes."""

    overhead: int
    """All that the worker takes or may take, besides its KV cache."""
    capacity: int
    """What the device had free before the worker touched it."""


class Host:
    """The host's memory, under `KVTIDE_CPU=1`. It has no context or communicator to measure."""

    name = HOST

    def __init__(self) -> None:
        self.total_bytes = int(psutil.virtual_memory().total)

    def before_context(self) -> None:
        pass

    def after_context(self) -> None:
        pass

    def after_rendezvous(self) -> None:
        pass

    def discount(self, worker: Any, num_bytes: int) -> None:
        pass

    def measure_and_cap(self, worker: Any) -> Measurement:
        return Measurement(psutil.Process().memory_info().rss, self.total_bytes)

    def lendable_bytes(self, worker: Any) -> int:
        """The weights are in the host's memory already, so sleep frees only the KV cache."""
        return 0

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)


class Gpu:
    """A GPU or a MIG slice. A worker calls the methods in order, each with the device locked."""

    def __init__(self, ordinal: int) -> None:
        """This creates no CUDA context, since the neighbours have not yet made room for one."""
        try:
            page_size(ordinal)
            self._uuid, self.total_bytes = _arena.identify(ordinal)
        except OSError as error:
            refuse_elastic(f"cuda:{ordinal} cannot be used ({error})")
        # A slice has this prefix too: only NVML tells it from a GPU, and a neighbour may lack NVML.
        self.name = f"GPU-{self._uuid}"
        self._nvml_free_before: int | None = None
        self._taken = self._free_with_context = self._torch_cap = 0

    def before_context(self) -> None:
        """CUDA reports free memory only to a context, so the context's own size comes from NVML."""
        self._nvml_free_before = self._nvml_free()

    def after_context(self) -> None:
        # This reading comes first, because it creates the context if nothing has yet.
        self._free_with_context = current_platform.free_device_memory()
        before, after = self._nvml_free_before, self._nvml_free()
        if before is not None and after is not None and after < before:
            self._taken = before - after
        else:
            self._taken = _UNMEASURED_BYTES

    def after_rendezvous(self) -> None:
        """The device was unlocked while the ranks met, so what changed then is the neighbours'."""
        self._free_with_context = current_platform.free_device_memory()
        # Only under this setting does the world group make its NCCL communicator at once.
        if envs.VLLM_DISTRIBUTED_USE_SPLIT_GROUP:
            self._taken += _UNMEASURED_BYTES

    def discount(self, worker: Any, num_bytes: int) -> None:
        """Corrects the readings from before the weights loaded, by what neighbours took meanwhile.

        vLLM takes every fall in free memory since then to be the worker's own.
        """
        self._free_with_context -= num_bytes
        worker.init_free_memory -= num_bytes
        worker.init_snapshot.free_memory -= num_bytes

    def measure_and_cap(self, worker: Any) -> Measurement:
        """Measure the worker after its warm-up, and cap torch's allocator at what is charged.

        vLLM's own cap gives torch all that the pool leaves free. Where `max` or `budget` bounds
        the pool, that includes the neighbours' memory.
        """
        from vllm.multimodal.gpu_ipc_memory import reserve_mm_ipc_gpu_memory
        from vllm.v1.worker import extensible_kv_cache

        config, runner = worker.vllm_config, worker.model_runner
        cache = runner.extensible_kv_cache
        torch.accelerator.empty_cache()
        free_now = current_platform.free_device_memory(runner.device)
        after_headroom = extensible_kv_cache.measure_kv_cache_bytes(
            init_free_memory=worker.init_free_memory,
            requested_memory=worker.init_free_memory,
            free_memory=free_now,
            committed_bytes=cache.physical_bytes,
            transient_peak_bytes=cache.reserved_headroom_bytes,
            torch_reserve_growth_bytes=cache.torch_reserve_growth_bytes,
        )
        headroom = free_now + cache.physical_bytes - after_headroom
        for_torch = max(headroom - extensible_kv_cache.KV_CACHE_NON_TORCH_RESERVE_BYTES, 0)
        self._torch_cap = torch.accelerator.memory_reserved(runner.device) + for_torch
        cache.set_torch_memory_limit(self._torch_cap)

        # The API servers may decode video on this GPU.
        for_kv = reserve_mm_ipc_gpu_memory(
            after_headroom,
            config.model_config.multimodal_config,
            config.parallel_config._api_process_count,
        )
        free_at_start = max(self._free_with_context, worker.init_free_memory) + self._taken
        return Measurement(free_at_start - for_kv, min(free_at_start, self.total_bytes))

    def lendable_bytes(self, worker: Any) -> int:
        """The overhead that sleep frees: what vLLM offloads, and the activations' headroom.

        Torch's cache has just been emptied. It counts what is offloaded as reserved all the same.
        """
        from vllm.device_allocator import get_mem_allocator_instance

        reserved = torch.accelerator.memory_reserved(worker.model_runner.device)
        offloaded: int = get_mem_allocator_instance().get_current_usage()
        return offloaded + max(self._torch_cap - reserved, 0)

    def free_bytes(self) -> int:
        return current_platform.free_device_memory()

    def _nvml_free(self) -> int | None:
        """None where there is no NVML, or it gives no figure, as on an integrated GPU."""
        nvml: Any = import_pynvml()  # type: ignore[no-untyped-call]
        try:
            nvml.nvmlInit()
        except nvml.NVMLError:
            return None
        try:
            for prefix in ("GPU", "MIG"):
                with suppress(nvml.NVMLError):
                    handle = nvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{self._uuid}")
                    return int(nvml.nvmlDeviceGetMemoryInfo(handle).free)
            return None
        finally:
            nvml.nvmlShutdown()


def device_of(worker: Any) -> Host | Gpu:
    """The device that a new worker is about to take, chosen as vLLM's `init_device` will."""
    if current_platform.is_cpu():
        return Host()
    parallel = worker.vllm_config.parallel_config
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    index = parallel.get_local_gpu_index(worker.local_rank)
    return Gpu(current_platform.logical_device_id_to_visible_device_id(index))
