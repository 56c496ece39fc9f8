"""Elastic memory for a bare scheduler: the real controller and ledger, and no pages."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.interface import SchedulerInterface

from kvtide._elastic.controller import Controller
from kvtide._elastic.geometry import BufferGeometry
from kvtide._elastic.mapper import ExtentMapper, Pages
from kvtide._elastic.messages import BlockUsage, ExtentOp, Reply
from kvtide._native import Account
from kvtide.vllm._elastic.engine import blocks_per_step, make_elastic
from kvtide.vllm._scheduler import Scheduler

_PLENTY = 2**60


class NoPages:
    def map_extent(self, extent: int, ranges: list[tuple[int, int]]) -> bool:
        return True

    def unmap_extent(self, extent: int) -> None:
        pass


def min_extents_of(scheduler: Scheduler, extent_size: int) -> int:
    return cdiv(scheduler.kv_cache_manager.blocks_for_longest_request, extent_size)


def new_mapper(
    scheduler: Scheduler, account: Account, extent_size: int, pages: Pages
) -> ExtentMapper:
    """A mapper for a buffer in which a block is one byte, and an extent is one page."""
    geometry = BufferGeometry(extent_size, scheduler.kv_cache_config.num_blocks, ((0, 1),))
    mapper = ExtentMapper(account, geometry, extent_size, pages)
    min_extents = min_extents_of(scheduler, extent_size)
    mapper.set_quota(min_extents, sum(blocks_per_step(scheduler)), _PLENTY, 0, _PLENTY)
    return mapper


def share_memory(
    scheduler: SchedulerInterface,
    name: str,
    budget: int | None,
    extent_size: int,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[Controller, Account]:
    """Makes a scheduler elastic, with one rank that answers at once."""
    assert isinstance(scheduler, Scheduler)
    account = Account("bench", "default", name, budget)
    mapper = new_mapper(scheduler, account, extent_size, NoPages())

    def send(operations: list[ExtentOp], usage: BlockUsage) -> Future[list[Reply]]:
        answer = Future[list[Reply]]()
        answer.set_result([mapper.execute(operations, usage)])
        return answer

    min_extents = min_extents_of(scheduler, extent_size)
    return make_elastic(scheduler, send, extent_size, min_extents, clock), account
