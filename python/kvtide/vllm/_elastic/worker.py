"""In each worker: kvtide's backing under vLLM's extensible KV cache, and the engine's calls.

vLLM commits blocks as its warm-up needs them, and sizes the pool from what is left. Only its last
commit, of the whole pool, is not carried out: from then on the engine says what is mapped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.v1.executor.multiproc_executor import WorkerProc

from kvtide import _arena
from kvtide.vllm import _patches
from kvtide.vllm._elastic.buffer import Buffer, cuda_index
from kvtide.vllm._elastic.device import Gpu, device_of
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.share import Reply, Usage
from kvtide.vllm._elastic.tenant import Place, Tenant
from kvtide.vllm._options import Options
from kvtide.vllm._support import refuse_elastic

# The workers' own modules are imported where they are used: the engine's process has no use
# for them.


@dataclass(frozen=True)
class Report:
    """What the engine must know of a worker."""

    place: Place
    geometry: Geometry
    min_bytes: int


def install(worker: Any) -> None:
    """Makes a worker elastic, before it first touches its device."""
    _patches.wrap(worker, "init_device", partial(_start, worker))
    _note_queues()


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
    device = worker.kvtide_device = device_of(worker)
    tenant = worker.kvtide_tenant = Tenant(name, options, device.name, device.total_bytes)

    def connect(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        device.after_context()
        if config.parallel_config.world_size_across_dp > 1:
            tenant.meet_other_ranks(stock, *args, **kwargs)
            device.after_rendezvous()
        else:
            stock(*args, **kwargs)

    def load_model(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with tenant.leaving_on_error():
            stock(*args, **kwargs)

    def shutdown(stock: Callable[[], None]) -> None:
        stock()
        tenant.leave()

    with tenant.leaving_on_error():
        tenant.arrive()
        device.before_context()
        hook = partial(connect, vars(gpu_worker)["init_distributed_environment"])
        with _patches.lending(gpu_worker, "init_distributed_environment", hook):
            init_device()
        _prepare(worker, tenant.pool_bytes, on_gpu=isinstance(device, Gpu))
    _patches.wrap(worker, "load_model", load_model)
    _patches.wrap(worker, "shutdown", shutdown)


def _prepare(worker: Any, pool_bytes: int | None, on_gpu: bool) -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = getattr(worker, "model_runner", None)
    if not isinstance(runner, GPUModelRunner):
        refuse_elastic(f"the workers run {type(runner).__name__}, which has no extensible KV cache")
    _arena.self_test(cuda_index(runner.device))
    _patches.wrap(runner, "initialize_kv_cache", partial(_initialize, runner, on_gpu))

    def size_pool(measure: Callable[[], int]) -> int:
        # A GPU's pool is what fits. The host's is what was asked for.
        if not on_gpu:
            return pool_bytes or measure()
        fits = measure()
        return min(fits, pool_bytes or fits)

    def extend(stock: Callable[[int], None], num_blocks: int) -> None:
        runner.extensible_kv_cache.buffer.come_under_command()  # type: ignore[union-attr]
        stock(num_blocks)

    _patches.wrap(worker, "determine_available_memory", size_pool)
    _patches.wrap(worker, "extend_kv_cache", extend)


def _initialize(
    runner: Any, on_gpu: bool, initialize: Callable[..., None], config: Any, **options: Any
) -> None:
    from vllm.v1.worker import extensible_kv_cache

    if options.get("is_profiling"):
        initialize(config, **options)
        return
    if not config.kv_cache_tensors:
        refuse_elastic("the model has no KV cache")
    is_measured = options.get("extensible", False)
    if on_gpu and not is_measured:
        # The causes that a config shows were refused before the model loaded.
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
    cache, tenant = worker.model_runner.extensible_kv_cache, _tenant(worker)
    overhead, capacity = worker.kvtide_device.measure_and_cap(worker)
    tenant.furnish(_geometry(cache), extent_size, cache.buffer)
    tenant.set_terms(floor, step_blocks, overhead, capacity)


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
    page_size, num_blocks = cache.buffer.granularity, cache.num_committed_blocks
    return Geometry(page_size, num_blocks, layers, cache.min_committed_blocks)


def _stop_spinning(worker: Any) -> None:
    """vLLM spins for a second after each call, so an idle engine's polls would burn a core."""
    queue = vars(worker).get("kvtide_queue")
    if queue is not None and queue._spin_condition is not None:
        queue._spin_condition.last_read = 0


@torch.inference_mode()
def _forget_stale_block_ids(worker: Any) -> None:
    """vLLM leaves old ids past the end of each row, where a kernel that loads whole tiles looks."""
    for table in worker.model_runner.block_tables.input_block_tables:
        table.zero_()
