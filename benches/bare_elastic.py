"""Elastic memory for a bare scheduler: the real controller and ledger, and no pages."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.interface import SchedulerInterface

from kvtide._native import Account
from kvtide.vllm._elastic.controller import Controller
from kvtide.vllm._elastic.engine import make_elastic
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.share import Pages, Reply, Share, Usage
from kvtide.vllm._scheduler import Scheduler, blocks_for_a_step

_PLENTY = 2**60


class NoPages:
    def map_extent(self, extent: int, ranges: list[tuple[int, int]]) -> bool:
        return True

    def unmap_extent(self, extent: int) -> None:
        pass


def floor_of(scheduler: Scheduler, extent_size: int) -> int:
    return cdiv(scheduler.kv_cache_manager.smallest_roomy_pool, extent_size)


def new_share(scheduler: Scheduler, account: Account, extent_size: int, pages: Pages) -> Share:
    """A block is one byte here, and an extent is one page."""
    geometry = Geometry(extent_size, scheduler.kv_cache_config.num_blocks, layers=((0, 1),))
    share, floor = Share(account, geometry, extent_size, pages), floor_of(scheduler, extent_size)
    share.set_terms(floor, sum(blocks_for_a_step(scheduler)), _PLENTY, 0, _PLENTY)
    return share


def share_memory(
    scheduler: SchedulerInterface,
    name: str,
    budget: int | None,
    extent_size: int,
    clock: Callable[[], float] = time.monotonic,
) -> tuple[Controller, Account]:
    """One rank, which answers at once."""
    assert isinstance(scheduler, Scheduler)
    share = new_share(scheduler, Account("bench", "default", name, budget), extent_size, NoPages())

    def send(commands: list[tuple[int, bool]], usage: Usage) -> Future[list[Reply]]:
        answer = Future[list[Reply]]()
        answer.set_result([share.carry_out(commands, usage)])
        return answer

    floor = floor_of(scheduler, extent_size)
    return make_elastic(scheduler, send, extent_size, floor, clock), share.account
