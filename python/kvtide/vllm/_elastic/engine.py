"""Elastic memory in the engine's process: start-up, idling and sleep. It never opens a ledger."""

import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.v1.engine import EngineCoreOutputs

from kvtide._elastic import waiting
from kvtide._elastic.client import DeviceClient, DeviceLocation
from kvtide._elastic.controller import Controller
from kvtide._elastic.geometry import choose_extent_size
from kvtide._elastic.messages import POLL_SECONDS, BlockUsage, ExtentOp, Reply, Send
from kvtide._sizes import cdiv, format_size
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._elastic import worker

logger = init_logger("vllm.kvtide")


def blocks_per_step(scheduler: Any) -> list[int]:
    """For each group, the number of blocks that one step's tokens can fill."""
    groups = scheduler.kv_cache_manager.layout.groups
    return [cdiv(scheduler.max_num_scheduled_tokens, group.block_size) for group in groups]


def make_elastic(
    scheduler: Any,
    send: Send,
    extent_size: int,
    min_extents: int,
    clock: Callable[[], float] = time.monotonic,
) -> Controller:
    """Gives kvtide's scheduler a controller. From then on its pool has only the mapped extents."""
    manager: CacheManager = scheduler.kv_cache_manager
    per_step = blocks_per_step(scheduler)
    manager.controller = Controller(manager.core, send, extent_size, min_extents, per_step, clock)
    return manager.controller


class Workers:
    """An engine's workers, reached through its executor."""

    def __init__(self, executor: Any, locations: list[DeviceLocation]) -> None:
        self._executor, self._locations = executor, sorted(set(locations))

    def ask(self, method: Callable[..., object], *args: object) -> list[Any]:
        """Calls a method of each worker's `DeviceClient`."""
        answers: list[Any] = self._executor.collective_rpc(worker.ask_client, args=(method, *args))
        return answers

    def send(self, operations: list[ExtentOp], usage: BlockUsage) -> Future[list[Reply]]:
        timeout = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        replies: Future[list[Reply]] = self._executor.collective_rpc(
            worker.execute, timeout, (operations, usage), non_block=True
        )
        return replies

    def charge_first_extent(self) -> None:
        """Charges the first extent, if possible before the devices are unlocked.

        Otherwise the next engine to start could lock them, and keep this one waiting.
        """
        if not self._all(DeviceClient.charge_first_extent):
            # Neighbours give nothing back while any of their devices is locked.
            self.ask(DeviceClient.unlock)
            waiting.until(partial(self._all, DeviceClient.charge_first_extent), "room")

    @contextmanager
    def locking_devices(self) -> Iterator[None]:
        """Locks the devices. vLLM measures them as it sleeps, and so does an engine that starts."""
        try:
            for location in self._locations:
                waiting.until(partial(self._all, DeviceClient.try_lock, location), "its turn")
            yield
        finally:
            self.ask(DeviceClient.unlock)

    def _all(self, method: Callable[..., bool], *args: object) -> bool:
        return all(self.ask(method, *args))


def start(executor: Any, scheduler: Any) -> tuple[Workers, Controller]:
    """Takes the KV memory over from vLLM, whose warm-up has just ended."""
    try:
        return _start(executor, scheduler)
    except BaseException:
        # The workers have their devices locked, and an engine's caller may live on.
        executor.shutdown()
        raise


def _start(executor: Any, scheduler: Any) -> tuple[Workers, Controller]:
    num_blocks = scheduler.kv_cache_config.num_blocks
    reports: list[worker.Report] = executor.collective_rpc(worker.take_over, args=(num_blocks,))
    workers = Workers(executor, [report.location for report in reports])
    size = choose_extent_size(report.geometry for report in reports)
    for_option = max(it.min_bytes // it.geometry.bytes_to_guarantee(1, size) for it in reports)
    for_request = cdiv(scheduler.kv_cache_manager.blocks_for_longest_request, size)
    min_extents = min(max(for_request, for_option), cdiv(num_blocks, size))
    step_blocks = sum(blocks_per_step(scheduler))
    executor.collective_rpc(worker.set_quota, args=(size, min_extents, step_blocks))
    workers.charge_first_extent()
    controller = make_elastic(scheduler, workers.send, size, min_extents)
    workers.ask(DeviceClient.unlock)

    on_first_device = [it.geometry for it in reports if it.location == reports[0].location]
    logger.info(
        "kvtide's memory is elastic: engine %r holds at least %s, and grows in extents of %s",
        workers.ask(DeviceClient.name)[0],
        *(
            format_size(sum(it.bytes_to_guarantee(count, size) for it in on_first_device))
            for count in (min_extents, 1)
        ),
    )
    return workers, controller


class IdleHooks:
    """Hooks that keep an idle engine polling, since a worker cannot call its engine."""

    def __init__(self, engine: Any, controller: Controller) -> None:
        self._engine, self._controller = engine, controller
        self._reported_bytes = controller.mapped_bytes

    def get(self, stock: Callable[..., object], block: bool = True) -> object:
        """Waits on the engine's input queue, and polls in between."""
        while block:
            self._poll_if_idle()
            with suppress(queue.Empty):
                return stock(timeout=POLL_SECONDS)
        return stock(block=False)

    def execute_dummy_batch(self, stock: Callable[[], None]) -> None:
        """Polls in a rank of a mixture of experts, which never waits while another has work."""
        stock()
        self._poll_if_idle()

    def _poll_if_idle(self) -> None:
        engine, controller = self._engine, self._controller
        has_steps = engine.scheduler.has_requests() or engine.batch_queue
        if has_steps or not controller.is_poll_due() or not engine.is_running():
            return
        controller.poll(has_work=False)
        # vLLM itself tells routers and dashboards of changes only after a step.
        engine.scheduler.publish_events()
        if controller.mapped_bytes != self._reported_bytes:
            self._reported_bytes = controller.mapped_bytes
            if (stats := engine.scheduler.make_stats()) is not None:
                engine.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))


class SleepHooks:
    """Hooks on the executor that give the KV memory back for vLLM's sleep mode."""

    def __init__(self, executor: Any, workers: Workers, controller: Controller) -> None:
        self._executor, self._workers, self._controller = executor, workers, controller

    def sleep(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._workers.locking_devices():
            self._controller.sleep()
            stock(*args, **kwargs)

    def discard(self, stock: Callable[[tuple[str, ...]], None], tags: tuple[str, ...]) -> None:
        with self._workers.locking_devices():
            if "kv_cache" in tags:
                self._controller.sleep()
            stock(tags)

    def wake_up(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._workers.locking_devices():
            stock(*args, **kwargs)
            if "kv_cache" not in self._executor.sleeping_tags:
                self._controller.wake()
