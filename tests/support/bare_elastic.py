"""Elastic memory for a bare scheduler: the real controller and ledger, and no pages."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.interface import SchedulerInterface

from kvtide._elastic.controller import Controller
from kvtide._elastic.geometry import BufferGeometry, Ranges
from kvtide._elastic.mapper import ExtentMapper
from kvtide._elastic.messages import BlockUsage, ExtentOp, Reply
from kvtide._native import Account
from kvtide.vllm._elastic.engine import make_elastic
from kvtide.vllm._scheduler import Scheduler

_PLENTY = 2**60


class NoPages:
    def map_extents(self, extents: Mapping[int, Ranges]) -> bool:
        return True

    def unmap_extents(self, extents: Sequence[int]) -> None:
        pass


class OneAtATime:
    """A batch's pages, for a stand-in that maps one extent at a time and may fail at any."""

    def __init__(self, pages: Any) -> None:
        self._pages = pages

    def map_extents(self, extents: Mapping[int, Ranges]) -> bool:
        mapped = list(takewhile(lambda it: self._pages.map_extent(it, extents[it]), extents))
        if len(mapped) < len(extents):
            self.unmap_extents(mapped)
        return len(mapped) == len(extents)

    def unmap_extents(self, extents: Sequence[int]) -> None:
        for extent in extents:
            self._pages.unmap_extent(extent)


def min_extents_of(scheduler: Scheduler, extent_size: int) -> int:
    """A `min` with which no request waits for a turn."""
    manager = scheduler.kv_cache_manager
    return cdiv(manager.blocks_to_serve(manager.max_model_len), extent_size)


def new_mapper(
    scheduler: Scheduler,
    account: Account,
    extent_size: int,
    pages: Any = None,
    min_extents: int | None = None,
) -> ExtentMapper:
    """A mapper for a buffer in which a block is one byte, and an extent is one page."""
    geometry = BufferGeometry(extent_size, scheduler.kv_cache_config.num_blocks, ((0, 1),))
    mapper = ExtentMapper(
        account, geometry, extent_size, NoPages() if pages is None else OneAtATime(pages)
    )
    for_longest = min_extents_of(scheduler, extent_size)
    min_bytes = mapper.set_min(min_extents or for_longest)
    account.set_quota(
        min_bytes, _PLENTY, 0, _PLENTY, longest=mapper.bytes_to_guarantee(for_longest)
    )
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
    mapper = new_mapper(scheduler, account, extent_size)

    def send(operations: list[ExtentOp], usage: BlockUsage) -> Future[list[Reply]]:
        answer = Future[list[Reply]]()
        answer.set_result([mapper.execute(operations, usage)])
        return answer

    min_extents = min_extents_of(scheduler, extent_size)
    return make_elastic(scheduler, send, extent_size, min_extents, clock), account
