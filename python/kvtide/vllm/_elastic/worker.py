"""In each worker: kvtide's backing under vLLM's extensible KV cache, and the engine's commands.

vLLM commits blocks as its warm-up needs them, and sizes the pool from what is left. Only its last
commit, of the whole pool, is not carried out: from then on the engine says what is mapped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch.utils.dlpack import from_dlpack
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvtide import _arena
from kvtide._native import Reservation
from kvtide.vllm import _patches
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._seams import ELASTIC_SEAMS, first_fault
from kvtide.vllm._support import refuse_elastic

logger = init_logger("vllm.kvtide")

HOST = "cpu"


class Buffer:
    """Stands for vLLM's `ExtensibleTensor`. A segment is a layer's blocks."""

    def __init__(
        self,
        num_bytes: int,
        device: torch.device,
        segment_capacities: Sequence[int],
        export_handle_types: int = 0,
    ) -> None:
        self.device = device
        self._reservation = Reservation(num_bytes, _cuda_index(device))
        self._tensor = _arena.as_tensor(self._reservation, _cuda_index(device))[:num_bytes]
        self._offsets = list(accumulate(segment_capacities[:-1], initial=0))
        self._sizes = [0] * len(self._offsets)
        self._extents: dict[int, list[tuple[int, int]]] | None = None
        self._is_released = False

    @property
    def granularity(self) -> int:
        return self._reservation.page_size

    @property
    def physical_bytes(self) -> int:
        return self._reservation.mapped_bytes

    def full_view(self) -> torch.Tensor:
        return _with_own_storage(self._tensor)

    def segment_view(self, index: int) -> torch.Tensor:
        start = self._offsets[index]
        return _with_own_storage(self._tensor[start : start + self._sizes[index]])

    def resize_segments_(self, sizes: Sequence[int], zero_new: bool = False) -> None:
        """Under the engine's command, this only brings back what a release took."""
        if self._extents is None:
            grown = zip(self._offsets, self._sizes, sizes, strict=True)
            ranges = [(offset + old, new - old) for offset, old, new in grown if new > old]
        else:
            released = self._extents.values() if self._is_released else ()
            ranges = [span for extent in released for span in extent]
        if not self._reservation.map(ranges):
            raise torch.OutOfMemoryError("The device has no memory left for the KV cache.")
        self._sizes, self._is_released = list(sizes), False

    def release_physical(self) -> None:
        self._finish_queued_work()
        self._reservation.clear()
        self._sizes, self._is_released = [0] * len(self._sizes), True

    def free(self) -> None:
        self.release_physical()

    def come_under_command(self) -> None:
        if self._extents is None:
            self._finish_queued_work()
            self._reservation.clear()
            self._extents = {}

    def map_extent(self, extent: int, ranges: list[tuple[int, int]]) -> bool:
        assert self._extents is not None
        try:
            is_mapped = not self._is_released and self._reservation.map(ranges)
        except OSError as error:
            logger.warning_once("kvtide could not map KV memory: %s", str(error))
            is_mapped = False
        if is_mapped:
            self._extents[extent] = ranges
        return is_mapped

    def unmap_extent(self, extent: int) -> None:
        """Also sent to undo a map that failed on some rank, which may be this one."""
        assert self._extents is not None
        if (ranges := self._extents.pop(extent, None)) and not self._is_released:
            self._finish_queued_work()
            self._reservation.unmap(ranges)

    def _finish_queued_work(self) -> None:
        # A step is answered before its drafter and its copies of states have run.
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


@dataclass(frozen=True)
class Report:
    """What the engine must know of a worker."""

    device: str
    geometry: Geometry
    overhead: int
    """Its weights, and the headroom for its activations."""
    capacity: int
    """The device's memory that it found free when it started."""


def prepare(worker: Any, pool_bytes: int | None) -> str | None:
    """Before the KV cache is planned. Returns the reason why it cannot be elastic, if any."""
    # Not at the top: the engine's process has no use for the worker's modules.
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = getattr(worker, "model_runner", None)
    if not isinstance(runner, GPUModelRunner):
        return f"the workers run {type(runner).__name__}, which has no extensible KV cache"
    if fault := first_fault(ELASTIC_SEAMS):
        return fault
    _arena.self_test(_cuda_index(runner.device))
    _patches.wrap(runner, "initialize_kv_cache", partial(_initialize, runner))

    def size_pool(measure: Callable[[], int]) -> int:
        # A GPU's pool is what fits. The host's is what was asked for.
        if runner.device.type == "cpu":
            return pool_bytes or measure()
        fits = measure()
        return min(fits, pool_bytes or fits)

    def extend(stock: Callable[[int], None], num_blocks: int) -> None:
        runner.extensible_kv_cache.buffer.come_under_command()  # type: ignore[union-attr]
        stock(num_blocks)

    _patches.wrap(worker, "determine_available_memory", size_pool)
    _patches.wrap(worker, "extend_kv_cache", extend)
    return None


def take_over(worker: Any, num_blocks: int) -> Report:
    """After warm-up. Nothing is mapped when this returns."""
    cache, device = worker.model_runner.extensible_kv_cache, worker.model_runner.device
    _forget_stale_block_ids(worker)
    cache.buffer.come_under_command()
    cache.commit(num_blocks)
    layers = tuple(zip(cache.segment_offsets, cache.segment_strides, strict=True))
    geometry = Geometry(cache.buffer.granularity, num_blocks, layers)
    if device.type == "cpu":
        return Report(HOST, geometry, psutil.Process().memory_info().rss, host_bytes())
    torch.accelerator.empty_cache()
    overhead = overhead_of(
        cache, worker.init_free_memory, current_platform.free_device_memory(device)
    )
    uuid = current_platform.get_device_uuid(device.index)
    return Report(uuid, geometry, overhead, worker.init_free_memory)


def overhead_of(cache: Any, free_at_start: int, free_now: int) -> int:
    """What the worker has taken besides its cache, and all that vLLM would keep free for it.

    vLLM's margin, of a GiB or more, also covers the CUDA context, which is older than both figures.
    """
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    return free_at_start - measure_kv_cache_bytes(
        init_free_memory=free_at_start,
        requested_memory=free_at_start,
        free_memory=free_now,
        committed_bytes=cache.physical_bytes,
        transient_peak_bytes=cache.reserved_headroom_bytes,
        torch_reserve_growth_bytes=cache.torch_reserve_growth_bytes,
    )


def carry_out(worker: Any, commands: list[tuple[int, bool]], extent_size: int) -> list[bool]:
    """Failure is a value, so that the engine hears from every rank."""
    cache, outcomes = worker.model_runner.extensible_kv_cache, []
    layers = tuple(zip(cache.segment_offsets, cache.segment_strides, strict=True))
    geometry = Geometry(cache.buffer.granularity, cache.num_committed_blocks, layers)
    if not all(is_map for _, is_map in commands):
        _forget_stale_block_ids(worker)
    for extent, is_map in commands:
        if is_map:
            outcomes.append(cache.buffer.map_extent(extent, geometry.ranges(extent, extent_size)))
        else:
            cache.buffer.unmap_extent(extent)
            outcomes.append(True)
    return outcomes


def host_bytes() -> int:
    return int(psutil.virtual_memory().total)


def _initialize(runner: Any, initialize: Callable[..., None], config: Any, **options: Any) -> None:
    from vllm.v1.worker import extensible_kv_cache

    if options.get("is_profiling"):
        initialize(config, **options)
        return
    layout = runner.cache_config.get_resolved_kv_cache_layout()
    if not (layout.is_layer_compact and layout.is_block_compact):
        refuse_elastic(f"the KV layout {layout.name} does not keep each layer's blocks together")
    is_measured = options.get("extensible", False)
    if not is_measured and runner.device.type != "cpu":
        refuse_elastic("vLLM's extensible KV cache is off (its log says why)")
    with _patches.lending(extensible_kv_cache, "ExtensibleTensor", Buffer):
        initialize(config, **options | {"extensible": True})
    if not is_measured:
        runner.extensible_kv_cache.warmup_committable_blocks = config.num_blocks


@torch.inference_mode()
def _forget_stale_block_ids(worker: Any) -> None:
    """vLLM leaves old ids past the end of each row, where a kernel that loads whole tiles looks."""
    worker.model_runner.block_tables.clear_input_block_tables()


def _cuda_index(device: torch.device) -> int | None:
    return None if device.type == "cpu" else device.index


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """vLLM lays its views out from the start of a storage, and reads the storage's size."""
    return from_dlpack(tensor)
