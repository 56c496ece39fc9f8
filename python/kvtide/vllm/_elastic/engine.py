"""An engine's life with elastic memory: start-up, idling and sleep. It never opens a ledger."""

import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.engine import EngineCoreOutputs

from kvtide._sizes import format_size
from kvtide.vllm import _patches
from kvtide.vllm._elastic import waiting, worker
from kvtide.vllm._elastic.controller import POLL_SECONDS, Controller, Send
from kvtide.vllm._elastic.geometry import choose_extent_size
from kvtide.vllm._elastic.share import Reply, Usage
from kvtide.vllm._elastic.tenant import Place, Tenant
from kvtide.vllm._options import Options, is_selected
from kvtide.vllm._scheduler import Scheduler, blocks_for_a_step

logger = init_logger("vllm.kvtide")


def install() -> None:
    _patches.filter_engine_attribute("scheduler", _once_the_cache_exists)


def make_elastic(
    scheduler: Scheduler,
    send: Send,
    extent_size: int,
    floor: int,
    clock: Callable[[], float] = time.monotonic,
) -> Controller:
    """Map the first `floor` extents. From now on the pool has only those that are mapped."""
    replies = send([(0, True)], Usage(0, 0, floor, is_busy=False)).result()
    if not all(reply.outcomes[0] for reply in replies):
        raise MemoryError("The device has no memory left for the KV cache's first extent.")
    core, for_a_step = scheduler.kv_cache_manager._core, blocks_for_a_step(scheduler)
    scheduler._controller = Controller(core, send, extent_size, floor, for_a_step, clock)
    scheduler._controller.tend(has_work=False)
    return scheduler._controller


class Ranks:
    """An engine's workers, by way of its executor."""

    def __init__(self, executor: Any, places: list[Place]) -> None:
        self._executor, self._places = executor, sorted(set(places))

    def ask(self, method: Callable[..., object], *args: object) -> list[Any]:
        """Call a method of each one's `Tenant`."""
        answers: list[Any] = self._executor.collective_rpc(worker.ask_tenant, args=(method, *args))
        return answers

    def send(self, commands: list[tuple[int, bool]], usage: Usage) -> Future[list[Reply]]:
        timeout = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        replies: Future[list[Reply]] = self._executor.collective_rpc(
            worker.carry_out, timeout, (commands, usage), non_block=True
        )
        return replies

    def charge_first_extent(self) -> None:
        """Under the hold if there is room, or the next engine's start would keep this one out."""
        if not self._all(Tenant.charge_first_extent):
            # Neighbours give nothing while they hold still, on any of their devices.
            self.ask(Tenant.release)
            waiting.until(partial(self._all, Tenant.charge_first_extent), "room")

    @contextmanager
    def holding(self) -> Iterator[None]:
        """vLLM measures the device as it sleeps, and a neighbour may be doing so as it starts."""
        try:
            for place in self._places:
                waiting.until(partial(self._all, Tenant.has_turn, place), "its turn")
            yield
        finally:
            self.ask(Tenant.release)

    def _all(self, method: Callable[..., bool], *args: object) -> bool:
        return all(self.ask(method, *args))


def _once_the_cache_exists(engine: Any, scheduler: object) -> object:
    config = engine.vllm_config.additional_config
    if is_selected(config) and Options.of(config).is_elastic:
        assert isinstance(scheduler, Scheduler)
        try:
            _move_in(engine, scheduler)
        except BaseException:
            # The workers hold their devices, and an engine's caller may live on.
            engine.model_executor.shutdown()
            raise
    return scheduler


def _move_in(engine: Any, scheduler: Scheduler) -> None:
    executor, num_blocks = engine.model_executor, scheduler.kv_cache_config.num_blocks
    reports: list[worker.Report] = executor.collective_rpc(worker.take_over, args=(num_blocks,))
    ranks = Ranks(executor, [report.place for report in reports])
    size = choose_extent_size(report.geometry for report in reports)
    in_min = max(it.min_bytes // it.geometry.bytes_to_guarantee(1, size) for it in reports)
    floor = max(cdiv(scheduler.kv_cache_manager.smallest_roomy_pool, size), in_min)
    floor = min(floor, cdiv(num_blocks, size))
    executor.collective_rpc(worker.set_terms, args=(size, floor, sum(blocks_for_a_step(scheduler))))
    ranks.charge_first_extent()
    controller = make_elastic(scheduler, ranks.send, size, floor)
    ranks.ask(Tenant.release)
    _follow_sleep(executor, ranks, controller)
    # An engine in its caller's process has no loop.
    if hasattr(engine, "input_queue"):
        _follow_idling(engine, controller)
    on_first_device = [it.geometry for it in reports if it.place == reports[0].place]
    sizes = (sum(it.bytes_to_guarantee(n, size) for it in on_first_device) for n in (floor, 1))
    logger.info(
        "kvtide's memory is elastic: engine %r holds at least %s, and grows in steps of %s",
        ranks.ask(Tenant.name)[0],
        *map(format_size, sizes),
    )


def _follow_idling(engine: Any, controller: Controller) -> None:
    """A worker cannot call its engine, so an idle engine must keep asking."""

    reported_bytes = controller.mapped_bytes

    def tend_if_idle() -> None:
        nonlocal reported_bytes
        has_steps = engine.scheduler.has_requests() or engine.batch_queue
        if not has_steps and controller.has_chores() and engine.is_running():
            controller.tend(has_work=False)
            # vLLM tells routers and dashboards of changes only after a step.
            engine.scheduler.publish_events()
            if controller.mapped_bytes != reported_bytes:
                reported_bytes = controller.mapped_bytes
                if (stats := engine.scheduler.make_stats()) is not None:
                    engine.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))

    def get(stock: Callable[..., object], block: bool = True) -> object:
        while block:
            tend_if_idle()
            with suppress(queue.Empty):
                return stock(timeout=POLL_SECONDS)
        return stock(block=False)

    def execute_dummy_batch(stock: Callable[[], None]) -> None:
        # A rank of a mixture of experts never blocks while another has requests.
        stock()
        tend_if_idle()

    _patches.wrap(engine.input_queue, "get", get)
    _patches.wrap(engine, "execute_dummy_batch", execute_dummy_batch)


def _follow_sleep(executor: Any, ranks: Ranks, controller: Controller) -> None:
    def sleep(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ranks.holding():
            controller.sleep()
            stock(*args, **kwargs)

    def discard(stock: Callable[[tuple[str, ...]], None], tags: tuple[str, ...]) -> None:
        with ranks.holding():
            if "kv_cache" in tags:
                controller.sleep()
            stock(tags)

    def wake_up(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ranks.holding():
            stock(*args, **kwargs)
            if "kv_cache" not in executor.sleeping_tags:
                controller.wake()

    for hook in (sleep, discard, wake_up):
        _patches.wrap(executor, hook.__name__, hook)
