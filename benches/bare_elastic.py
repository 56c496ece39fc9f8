"""Elastic memory for a bare scheduler: the real controller and ledger, and no worker."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.interface import SchedulerInterface

from kvtide._native import Account
from kvtide.vllm._elastic.controller import Controller, Send
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.share import Share
from kvtide.vllm._scheduler import Scheduler, blocks_for_a_step, make_elastic

_PLENTY = 2**60


def map_at_once(commands: list[tuple[int, bool]]) -> Future[list[list[bool]]]:
    answer = Future[list[list[bool]]]()
    answer.set_result([[True] * len(commands)])
    return answer


def share_memory(
    scheduler: SchedulerInterface,
    name: str,
    budget: int | None,
    extent_size: int,
    send: Send = map_at_once,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[Controller, Account]:
    """A block is one byte here, and an extent is one page."""
    assert isinstance(scheduler, Scheduler)
    geometry = Geometry(extent_size, scheduler.kv_cache_config.num_blocks, layers=((0, 1),))
    share = Share(Account("bench", "default", name, budget), [geometry], extent_size)
    floor = cdiv(scheduler.kv_cache_manager.smallest_roomy_pool, extent_size)
    share.set_terms(floor, sum(blocks_for_a_step(scheduler)), _PLENTY, 0, _PLENTY)
    if not share.charge(0, is_owed=True):
        raise MemoryError(f"{name} has no room for its first extent")
    controller = make_elastic(scheduler, [share], send, extent_size, floor, clock)
    controller.tend(has_work=False)
    return controller, share.account
