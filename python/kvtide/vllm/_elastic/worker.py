"""In each worker: kvtide's backing under vLLM's extensible KV cache, and the engine's calls.

vLLM commits blocks as its warm-up needs them, and sizes the pool from what is left. Only its last
commit, of the whole pool, is not carried out: from then on the engine says what is mapped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvtide import _arena
from kvtide.vllm import _patches
from kvtide.vllm._elastic.buffer import Buffer, cuda_index
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.share import Reply, Usage
from kvtide.vllm._elastic.tenant import HOST, Place, Tenant
from kvtide.vllm._options import Options, is_selected
from kvtide.vllm._seams import ELASTIC_SEAMS, first_fault
from kvtide.vllm._support import refuse_elastic

# The workers' own modules are imported where they are used: the engine's process has no use
# for them.


@dataclass(frozen=True)
class Report:
    """What the engine must know of a worker."""

    place: Place
    geometry: Geometry
    min_bytes: int


def install() -> None:
    _patches.filter_assignments(WorkerWrapperBase, "worker", _once_the_worker_exists)


def _once_the_worker_exists(worker: Any, inner: object) -> object:
    config = worker.vllm_config.additional_config
    if is_selected(config) and Options.of(config).is_elastic:
        if fault := first_fault(ELASTIC_SEAMS):
            refuse_elastic(fault)
        _patches.wrap(worker, "init_device", partial(_start, worker))
        _note_queues()
    return inner


@functools.cache
def _note_queues() -> None:
    def note(process: Any, queue: object) -> object:
        process.worker.kvtide_queue = queue
        return queue

    _patches.filter_assignments(WorkerProc, "rpc_broadcast_mq", note)


def _start(worker: Any, init_device: Callable[[], None]) -> None:
    """The device is held from before the worker first touches it until the engine has a cache."""
    from vllm.v1.worker import gpu_worker

    config = worker.vllm_config
    options = Options.of(config.additional_config)
    name = options.name or str(config.model_config.served_model_name)
    tenant = worker.kvtide_tenant = Tenant(name, options, *device_of(worker))
    connect = vars(gpu_worker)["init_distributed_environment"]
    if config.parallel_config.world_size_across_dp > 1:
        connect = partial(tenant.meet_other_ranks, connect)

    def load_model(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with tenant.leaving_on_error():
            stock(*args, **kwargs)

    def shutdown(stock: Callable[[], None]) -> None:
        stock()
        tenant.leave()

    with tenant.leaving_on_error():
        tenant.arrive()
        with _patches.lending(gpu_worker, "init_distributed_environment", connect):
            init_device()
        _prepare(worker, tenant.pool_bytes)
    _patches.wrap(worker, "load_model", load_model)
    _patches.wrap(worker, "shutdown", shutdown)


def device_of(worker: Any) -> tuple[str, int]:
    """The device that a new worker is about to take, and its memory."""
    if current_platform.is_cpu():
        return HOST, _host_bytes()
    parallel = worker.vllm_config.parallel_config
    if parallel.assigned_physical_gpu_ids is not None:
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    index = parallel.get_local_gpu_index(worker.local_rank)
    return current_platform.get_device_uuid(index), current_platform.get_device_total_memory(index)


def _prepare(worker: Any, pool_bytes: int | None) -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = getattr(worker, "model_runner", None)
    if not isinstance(runner, GPUModelRunner):
        refuse_elastic(f"the workers run {type(runner).__name__}, which has no extensible KV cache")
    _arena.self_test(cuda_index(runner.device))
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


def take_over(worker: Any, num_blocks: int) -> Report:
    """After warm-up. Nothing is mapped when this returns."""
    cache, tenant = worker.model_runner.extensible_kv_cache, _tenant(worker)
    _forget_stale_block_ids(worker)
    cache.buffer.come_under_command()
    cache.commit(num_blocks)
    return Report(tenant.place, _geometry(cache), tenant.min_bytes)


def set_terms(worker: Any, extent_size: int, floor: int, step_blocks: int) -> None:
    cache, device = worker.model_runner.extensible_kv_cache, worker.model_runner.device
    if device.type == "cpu":
        overhead, capacity = psutil.Process().memory_info().rss, _host_bytes()
    else:
        torch.accelerator.empty_cache()
        capacity = worker.init_free_memory
        overhead = overhead_of(cache, capacity, current_platform.free_device_memory(device))
    tenant = _tenant(worker)
    tenant.furnish(_geometry(cache), extent_size, cache.buffer)
    tenant.set_terms(floor, step_blocks, overhead, capacity)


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


def carry_out(worker: Any, commands: list[tuple[int, bool]], usage: Usage) -> Reply:
    if not all(is_map for _, is_map in commands):
        _forget_stale_block_ids(worker)
    if not usage.is_busy:
        _stop_spinning(worker)
    return _tenant(worker).share.carry_out(commands, usage)


def ask_tenant(worker: Any, method: Callable[..., object], *args: object) -> object:
    return method(_tenant(worker), *args)


def _tenant(worker: Any) -> Tenant:
    tenant: Tenant = worker.kvtide_tenant
    return tenant


def _geometry(cache: Any) -> Geometry:
    layers = tuple(zip(cache.segment_offsets, cache.segment_strides, strict=True))
    return Geometry(cache.buffer.granularity, cache.num_committed_blocks, layers)


def _stop_spinning(worker: Any) -> None:
    """vLLM spins for a second after each call, so an idle engine's polls would burn a core."""
    queue = vars(worker).get("kvtide_queue")
    if queue is not None and queue._spin_condition is not None:
        queue._spin_condition.last_read = 0


@torch.inference_mode()
def _forget_stale_block_ids(worker: Any) -> None:
    """vLLM leaves old ids past the end of each row, where a kernel that loads whole tiles looks."""
    worker.model_runner.block_tables.clear_input_block_tables()


def _host_bytes() -> int:
    return int(psutil.virtual_memory().total)
