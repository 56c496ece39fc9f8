"""Elastic memory in each worker: kvtide's buffer under vLLM's extensible KV cache.

vLLM commits blocks as its warm-up needs them, and sizes the pool from what is left. Only its last
commit, of the whole pool, is not carried out. After that the engine's controller says what to map.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed
from vllm.distributed import get_world_group

from kvtide import _arena
from kvtide._elastic.client import DeviceClient, DeviceLocation, SharingOptions
from kvtide._elastic.geometry import BufferGeometry
from kvtide._elastic.messages import BlockUsage, ExtentOp, Reply
from kvtide.vllm._config_checks import refuse_elastic
from kvtide.vllm._elastic import estimates
from kvtide.vllm._elastic.buffer import cuda_index
from kvtide.vllm._elastic.device import Gpu, Host, device_of
from kvtide.vllm._options import Options

# The ranks have only just connected, so one that takes this long to answer is not coming.
_GATHER_TIMEOUT = timedelta(seconds=60)


class WorkerHooks:
    """Hooks for a worker's start, sleep and end. Each first takes vLLM's function of its name.

    The device is locked from before the worker first touches it until the engine has its cache,
    except while the weights load.
    """

    device: Host | Gpu
    client: DeviceClient
    lent_bytes: int

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.rpc_queue: Any = None
        """The queue on which the worker waits for calls, if it has a process of its own."""

    def init_device(self, stock: Callable[[], None]) -> None:
        # Only a worker's process has a use for the model runner's module.
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        config = self._worker.vllm_config
        options = Options.of(config.additional_config)
        name = options.name or str(config.model_config.served_model_name)
        sharing = SharingOptions(*(getattr(options, key) for key in SharingOptions._fields))
        self.device = device_of(self._worker)
        self.client = DeviceClient(name, sharing, self.device.name, self.device.total_bytes)
        with self.client.leaving_on_error():
            self.client.join(estimates.start_bytes(config, estimates.weight_bytes(config)))
            self.device.before_context()
            stock()
            runner = getattr(self._worker, "model_runner", None)
            if not isinstance(runner, GPUModelRunner):
                kind = type(runner).__name__
                refuse_elastic(f"the workers run {kind}, which has no extensible KV cache")
            _arena.self_test(cuda_index(runner.device))

    def init_distributed_environment(
        self, stock: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        self.device.after_context()
        if self._worker.vllm_config.parallel_config.world_size_across_dp > 1:
            self.client.rejoin_with_ranks(partial(stock, *args, **kwargs), _WorldGroup())
            self.device.after_rendezvous()
        else:
            stock(*args, **kwargs)

    def load_model(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        worker, client, device = self._worker, self.client, self.device
        with client.leaving_on_error():
            free_before, others_before = device.free_bytes(), client.account.neighbours_bytes()
            client.unlock()
            stock(*args, **kwargs)
            weight_bytes = int(worker.model_runner.model_memory_usage)
            client.resume_start(estimates.start_bytes(worker.vllm_config, weight_bytes))
            others = client.account.neighbours_bytes() - others_before
            if others > 0:
                # A neighbour that wakes is charged for headroom, which it may not have taken yet.
                others = min(others, max(free_before - device.free_bytes() - weight_bytes, 0))
            device.discount(worker.worker, others)

    def determine_available_memory(self, stock: Callable[[], int]) -> int:
        """The pool's size. On a GPU it is what fits, and on the host it is what was asked for."""
        if isinstance(self.device, Host):
            return self.client.max_bytes or stock()
        fits = stock()
        return min(fits, self.client.max_bytes or fits)

    def measure_kv_cache_blocks(
        self, stock: Callable[..., int], cache: Any, *args: Any, **kwargs: Any
    ) -> int:
        """The pool's final size, which also has addresses for what the neighbours could give up."""
        num_spare = self.client.account.neighbours_spare_bytes() // cache.bytes_per_block
        return int(min(stock(cache, *args, **kwargs) + num_spare, cache.capacity_blocks))

    def initialize_kv_cache(self, stock: Callable[..., None], config: Any, **options: Any) -> None:
        if not config.kv_cache_tensors:
            refuse_elastic("the model has no KV cache")
        is_measured = options.get("extensible", False)
        if isinstance(self.device, Gpu) and not is_measured:
            # The causes that a config shows were refused before the model loaded.
            refuse_elastic("vLLM's extensible KV cache is off (its log says why)")
        stock(config, **options | {"extensible": True})
        if not is_measured:
            _cache(self._worker).warmup_committable_blocks = config.num_blocks

    def extend_kv_cache(self, stock: Callable[[int], None], num_blocks: int) -> None:
        _cache(self._worker).buffer.end_warm_up()
        stock(num_blocks)

    def sleep(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.client.keeping_lock():
            try:
                stock(*args, **kwargs)
            except AssertionError as error:
                # vLLM's last check is of the whole device, where neighbours' activations count too.
                if "Memory usage increased" not in str(error):
                    raise

    def wake_up(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.client.keeping_lock():
            stock(*args, **kwargs)

    discard = wake_up

    @contextmanager
    def kv_cache_lent_for_weight_update(
        self,
        stock: Callable[..., AbstractContextManager[None]],
        cache: Any,
        model: torch.nn.Module,
        **options: bool,
    ) -> Iterator[None]:
        """Has the neighbours free what an update takes, before vLLM looks at the free memory."""
        try:
            self.client.make_room(estimates.update_bytes(model))
            with stock(cache, model, **options):
                yield
        finally:
            self.client.make_room(0)

    def shutdown(self, stock: Callable[[], None]) -> None:
        stock()
        self.client.leave()


class _WorldGroup:
    """vLLM's world group, as the ledger's client needs it."""

    def all_gather(self, own: object) -> list[Any]:
        world = get_world_group()
        try:
            torch.distributed.monitored_barrier(world.cpu_group, _GATHER_TIMEOUT)
        except RuntimeError as error:
            raise RuntimeError(
                "Not every rank has elastic memory. Start every node with the same "
                "--kv-cache-backend and --kv-cache-backend-config."
            ) from error
        everyones: list[Any] = [None] * world.world_size
        torch.distributed.all_gather_object(everyones, own, world.cpu_group)
        return everyones

    def barrier(self) -> None:
        torch.distributed.barrier(get_world_group().cpu_group)


# The engine calls the functions below through `collective_rpc`.


@dataclass(frozen=True)
class Report:
    """What the engine must know of a worker."""

    location: DeviceLocation
    geometry: BufferGeometry
    min_bytes: int
    member_id: str


def take_over(worker: Any, num_blocks: int) -> Report:
    """Unmaps what the warm-up has mapped, and describes the worker's buffer."""
    cache, client = _cache(worker), _hooks(worker).client
    _clear_stale_block_ids(worker)
    cache.buffer.end_warm_up()
    cache.commit(num_blocks)
    return Report(client.location, _geometry(cache), client.min_bytes, client.account.id)


def set_quota(
    worker: Any, extent_size: int, min_extents: int, longest_extents: int, lends: bool
) -> bool:
    """Returns whether the worker has room to stay awake."""
    cache, hooks = _cache(worker), _hooks(worker)
    overhead, capacity = hooks.device.measure_and_cap(worker)
    hooks.client.attach_buffer(_geometry(cache), extent_size, cache.buffer)
    lendable = hooks.device.lendable_bytes(worker) if lends else 0
    return hooks.client.set_quota(min_extents, longest_extents, overhead, capacity, lendable)


def lend(worker: Any) -> None:
    """Lends the room of a worker that has just gone to sleep."""
    hooks = _hooks(worker)
    hooks.lent_bytes = hooks.device.lendable_bytes(worker)
    hooks.client.account.lend(hooks.lent_bytes)


def bytes_lacking(worker: Any) -> int:
    """What the device lacks for a worker to wake. The ledger knows nothing of other programs."""
    hooks = _hooks(worker)
    needed = hooks.lent_bytes + hooks.client.mapper.bytes_to_guarantee(1)
    return max(needed - hooks.device.free_bytes(), 0)


def execute(worker: Any, operations: list[ExtentOp], usage: BlockUsage) -> Reply:
    hooks = _hooks(worker)
    if not all(is_map for _, is_map in operations):
        _clear_stale_block_ids(worker)
    if not usage.is_busy:
        _stop_spinning(hooks.rpc_queue)
    return hooks.client.mapper.execute(operations, usage)


def ask_client(worker: Any, method: Callable[..., object], *args: object) -> object:
    return method(_hooks(worker).client, *args)


def _hooks(worker: Any) -> WorkerHooks:
    hooks: WorkerHooks = worker.kvtide_elastic
    return hooks


def _cache(worker: Any) -> Any:
    return worker.model_runner.extensible_kv_cache


def _geometry(cache: Any) -> BufferGeometry:
    segments = tuple(zip(cache.segment_offsets, cache.segment_strides, strict=True))
    page_size, num_blocks = cache.buffer.granularity, cache.num_committed_blocks
    return BufferGeometry(page_size, num_blocks, segments, cache.min_committed_blocks)


def _stop_spinning(queue: Any) -> None:
    """Ends vLLM's second of spinning after a call, or an idle engine's polls would burn a core."""
    if queue is not None and queue._spin_condition is not None:
        queue._spin_condition.last_read = 0


@torch.inference_mode()
def _clear_stale_block_ids(worker: Any) -> None:
    """Clears the old ids that vLLM leaves past each row's end, which tiled kernels read."""
    for table in worker.model_runner.block_tables.input_block_tables:
        table.zero_()
