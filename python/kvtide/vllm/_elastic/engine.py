"""The start of elastic memory in the engine's process, which has no account in a ledger."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.logger import init_logger

from kvtide._elastic.client import DeviceClient
from kvtide._elastic.controller import Controller
from kvtide._elastic.geometry import choose_extent_size
from kvtide._elastic.messages import Send
from kvtide._sizes import cdiv, format_size
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._elastic import worker
from kvtide.vllm._elastic.turns import Turns
from kvtide.vllm._elastic.workers import Workers

logger = init_logger("vllm.kvtide")

# By default an engine's `min` holds a request of this part of its context, up to so many tokens.
_MIN_CONTEXT_DIVISOR, _MOST_MIN_TOKENS = 16, 2048


def make_elastic(
    scheduler: Any,
    send: Send,
    extent_size: int,
    min_extents: int,
    clock: Callable[[], float] = time.monotonic,
    is_awake: bool = True,
) -> Controller:
    """Gives kvtide's scheduler a controller. From then on its pool has only the mapped extents."""
    manager: CacheManager = scheduler.kv_cache_manager
    per_step = manager.blocks_for(scheduler.max_num_scheduled_tokens)
    manager.controller = Controller(manager.core, send, extent_size, min_extents, per_step, clock)
    scheduler.turns = Turns(scheduler, manager.controller, clock)
    manager.controller.read_claims = scheduler.turns.claims
    if is_awake:
        manager.controller.wake()
    return manager.controller


def default_min_blocks(manager: CacheManager) -> int:
    length = min(cdiv(manager.max_model_len, _MIN_CONTEXT_DIVISOR), _MOST_MIN_TOKENS)
    return manager.blocks_to_serve(length)


class Started(NamedTuple):
    workers: Workers
    controller: Controller
    """If it is asleep, the engine has no room, and must sleep before it unlocks its devices."""
    member_ids: list[str]


def start(executor: Any, scheduler: Any, lends: bool) -> Started:
    """Takes the KV memory over from vLLM, whose warm-up has just ended."""
    manager, num_blocks = scheduler.kv_cache_manager, scheduler.kv_cache_config.num_blocks
    reports: list[worker.Report] = executor.collective_rpc(worker.take_over, args=(num_blocks,))
    workers = Workers(executor, [report.location for report in reports])
    size = choose_extent_size(report.geometry for report in reports)
    for_option = max(it.geometry.extents_within(it.min_bytes, size) for it in reports)
    min_extents = max(cdiv(default_min_blocks(manager), size), for_option)
    longest_extents = cdiv(manager.blocks_to_serve(manager.max_model_len), size)
    quota = size, min_extents, longest_extents, lends
    is_awake = all(executor.collective_rpc(worker.set_quota, args=quota))
    controller = make_elastic(scheduler, workers.send, size, min_extents, time.monotonic, False)
    # The next engine to start looks for this as soon as the devices are unlocked.
    controller.may_sleep = lends
    if is_awake:
        workers.charge_first_extent()
        controller.wake()
        workers.unlock()

    on_first_device = [it.geometry for it in reports if it.location == reports[0].location]
    logger.info(
        "kvtide's memory is elastic: engine %r holds at least %s, needs %s for a longest "
        "request, and grows in extents of %s",
        workers.ask(DeviceClient.name)[0],
        *(
            format_size(sum(it.leading_bytes(count * size) for it in on_first_device))
            for count in (min_extents, longest_extents, 1)
        ),
    )
    return Started(workers, controller, [report.member_id for report in reports])
