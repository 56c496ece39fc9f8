"""An engine's life with elastic memory: start-up, idling, sleep and the end."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv
from vllm.v1.engine import EngineCoreRequestType

from kvtide._native import Account
from kvtide._sizes import Size, format_size
from kvtide.vllm import _patches
from kvtide.vllm._elastic import waiting, worker
from kvtide.vllm._elastic.controller import POLL_SECONDS, Controller
from kvtide.vllm._elastic.geometry import choose_extent_size
from kvtide.vllm._elastic.share import Share
from kvtide.vllm._options import Options, is_selected
from kvtide.vllm._scheduler import Scheduler, blocks_for_a_step, make_elastic
from kvtide.vllm._support import refuse_elastic

logger = init_logger("vllm.kvtide")


def install() -> None:
    _patches.filter_engine_attribute("collect_stats", _before_workers_start)
    _patches.filter_engine_attribute("model_executor", _before_the_cache_is_planned)
    _patches.filter_engine_attribute("scheduler", _once_the_cache_exists)


def _before_workers_start(engine: Any, value: object) -> object:
    config = engine.vllm_config
    if is_selected(config.additional_config):
        options = Options.of(config.additional_config)
        if options.is_elastic:
            vars(engine)["kvtide_tenant"] = Tenant(config, options)
    return value


def _before_the_cache_is_planned(engine: Any, executor: Any) -> object:
    if tenant := vars(engine).get("kvtide_tenant"):
        tenant.prepare(executor)
    return executor


def _once_the_cache_exists(engine: Any, scheduler: object) -> object:
    if tenant := vars(engine).get("kvtide_tenant"):
        assert isinstance(scheduler, Scheduler)
        tenant.move_in(engine, scheduler)
    return scheduler


class Tenant:
    """One engine on its devices. It holds them still from before its weights until its cache."""

    def __init__(self, config: VllmConfig, options: Options) -> None:
        self._config, self._options = config, options
        self._totals = _devices(config)
        for total in self._totals.values():
            _require_room_for_min(options, total)
        name = options.name or str(config.model_config.served_model_name)
        self._accounts = {
            device: Account(device, options.pool or "default", name, _bytes(options.budget, total))
            for device, total in self._totals.items()
        }
        self._has_ended = threading.Event()
        # Weights need the room that neighbours' caches take. A budget on the host leaves plenty.
        is_crowded = worker.HOST not in self._totals or options.budget is None
        self._hold(reclaim=is_crowded)

    def _hold(self, reclaim: bool) -> None:
        """In one order for all engines, so that no two wait for each other."""
        for _, account in sorted(self._accounts.items()):
            waiting.hold(account, reclaim)

    def _release(self) -> None:
        for account in self._accounts.values():
            account.release_hold()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """vLLM measures the device as it sleeps, and a neighbour may be doing so as it starts."""
        try:
            self._hold(reclaim=False)
            yield
        finally:
            self._release()

    def _charge_first_extent(self, shares: list[Share]) -> None:
        """Under the hold if there is room, or the next engine's start would keep this one out."""
        for share in shares:
            if not share.charge(0, is_owed=True):
                # Neighbours give nothing while they hold still.
                self._release()
                waiting.until(partial(share.charge, 0, is_owed=True), "room")

    def prepare(self, executor: Any) -> None:
        total, options = min(self._totals.values()), self._options
        limits = [_bytes(size, total) for size in (options.budget, options.max)]
        workers_on_each = self._config.parallel_config.world_size // len(self._totals)
        pool_bytes = min((it // workers_on_each for it in limits if it is not None), default=None)
        for reason in filter(None, executor.collective_rpc(worker.prepare, args=(pool_bytes,))):
            refuse_elastic(reason)

    def move_in(self, engine: Any, scheduler: Scheduler) -> None:
        executor, manager = engine.model_executor, scheduler.kv_cache_manager
        num_blocks = scheduler.kv_cache_config.num_blocks
        reports = executor.collective_rpc(worker.take_over, args=(num_blocks,))
        if (found := {report.device for report in reports}) != self._totals.keys():
            raise ValueError(
                f"kvtide expected the workers on {sorted(self._totals)}, but they are on "
                f"{sorted(found)}. Choose their devices with CUDA_VISIBLE_DEVICES."
            )
        size = choose_extent_size(report.geometry for report in reports)
        floor = cdiv(manager.smallest_roomy_pool, size)
        shares = [self._share(device, reports, size) for device in self._totals]
        floor = max(floor, *map(self._extents_in_min, self._totals, shares))
        floor = min(floor, cdiv(num_blocks, size))
        for device, share in zip(self._totals, shares, strict=True):
            self._set_terms(device, share, floor, sum(blocks_for_a_step(scheduler)), reports)

        def send(commands: list[tuple[int, bool]]) -> Future[list[list[bool]]]:
            timeout = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
            arguments = (commands, size)
            answers: Future[list[list[bool]]] = executor.collective_rpc(
                worker.carry_out, timeout, arguments, non_block=True
            )
            return answers

        self._charge_first_extent(shares)
        if not all(outcome for (outcome,) in send([(0, True)]).result()):
            raise MemoryError("The device has no memory left for the KV cache's first extent.")
        controller = make_elastic(scheduler, shares, send, size, floor)
        controller.tend(has_work=False)
        self._release()
        self._follow(engine, controller)
        account = shares[0].account
        logger.info(
            "kvtide's memory is elastic: engine %r holds at least %s, and grows in steps of %s",
            account.name,
            *(format_size(shares[0].bytes_to_guarantee(it)) for it in (floor, 1)),
        )

    def _share(self, device: str, reports: list[worker.Report], extent_size: int) -> Share:
        geometries = [report.geometry for report in reports if report.device == device]
        return Share(self._accounts[device], geometries, extent_size)

    def _extents_in_min(self, device: str, share: Share) -> int:
        return (_bytes(self._options.min, self._totals[device]) or 0) // share.bytes_to_guarantee(1)

    def _set_terms(
        self, device: str, share: Share, floor: int, step_blocks: int, reports: list[worker.Report]
    ) -> None:
        own, total = [it for it in reports if it.device == device], self._totals[device]
        floor_bytes = share.bytes_to_guarantee(floor)
        ceiling = _bytes(self._options.max, total) or total
        if floor_bytes > ceiling:
            raise ValueError(
                f'kvtide\'s "max" is {format_size(ceiling)}, but this engine must be sure of '
                f'{format_size(floor_bytes)}: its "min", or one longest request. Raise "max", or '
                "lower --max-model-len."
            )
        # A later engine finds less free, and what it lacks is its neighbours' overhead.
        capacity = share.account.device_capacity() or min(report.capacity for report in own)
        share.set_terms(floor, step_blocks, ceiling, sum(it.overhead for it in own), capacity)

    def _follow(self, engine: Any, controller: Controller) -> None:
        def tend_if_idle(has_work: Callable[[], bool]) -> bool:
            result = has_work()
            if is_due.is_set() and not (engine.scheduler.has_requests() or engine.batch_queue):
                is_due.clear()
                controller.tend(has_work=False)
            return result

        def watch() -> None:
            while not self._has_ended.wait(POLL_SECONDS):
                # Asking also repairs the engine's record. An engine in its caller's process has
                # no loop to wake.
                if controller.has_chores() and not is_due.is_set() and has_loop:
                    is_due.set()
                    engine.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

        def sleep(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with self._holding():
                controller.sleep()
                stock(*args, **kwargs)

        def discard(stock: Callable[[tuple[str, ...]], None], tags: tuple[str, ...]) -> None:
            with self._holding():
                if "kv_cache" in tags:
                    controller.sleep()
                stock(tags)

        def wake_up(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with self._holding():
                stock(*args, **kwargs)
                if "kv_cache" not in engine.model_executor.sleeping_tags:
                    controller.wake()

        def shutdown(stock: Callable[[], None]) -> None:
            self._has_ended.set()
            watcher.join()
            stock()
            for account in self._accounts.values():
                account.close()

        is_due, has_loop = threading.Event(), hasattr(engine, "input_queue")
        if has_loop:
            _patches.wrap(engine, "has_work", tend_if_idle)
        for hook in (sleep, discard, wake_up, shutdown):
            _patches.wrap(engine.model_executor, hook.__name__, hook)
        watcher = threading.Thread(target=watch, name="kvtide-ledger", daemon=True)
        watcher.start()


def _devices(config: VllmConfig) -> dict[str, int]:
    """Each device that the workers will take, and its memory."""
    if current_platform.is_cpu():
        return {worker.HOST: worker.host_bytes()}
    return {
        current_platform.get_device_uuid(index): current_platform.get_device_total_memory(index)
        for index in range(config.parallel_config.world_size)
    }


def _bytes(size: str | int | None, device_total: int) -> int | None:
    return None if size is None else Size.parse(size).bytes(device_total)


def _require_room_for_min(options: Options, device_total: int) -> None:
    least = _bytes(options.min, device_total) or 0
    for key, size in (("budget", options.budget), ("max", options.max), ("device", "100%")):
        if (most := _bytes(size, device_total)) is not None and least > most:
            raise ValueError(
                f'kvtide\'s "min" is {format_size(least)}, which is more than its {key}, '
                f'{format_size(most)}. Lower "min".'
            )
