"""Extents under the checked worker. To touch an unmapped block is a fault."""

from collections import Counter
from concurrent.futures import Future

from bare_elastic import share_memory
from kvtide._native import Account

PLENTY = 2**60


class UnmappedError(AssertionError):
    pass


class _GuardedBlocks(dict):
    """Stands for `Memory.blocks`."""

    def __init__(self, touch):
        self._touch = touch

    def get(self, block, default=None):
        self._touch(block)
        return super().get(block, default)

    def __setitem__(self, block, contents):
        self._touch(block)
        super().__setitem__(block, contents)


class _Answer(Future):
    """Workers that get to their commands when they are waited for, or else at some later step."""

    def __init__(self, carry_out, is_due):
        super().__init__()
        self._carry_out, self._is_due = carry_out, is_due

    def done(self):
        return super().done() or self._is_due()

    def result(self):
        if not super().done():
            self.set_result(self._carry_out())
        return super().result()


class Device:
    """Two ranks' memory, for a `CheckedEngine`. A block is a byte in the ledger."""

    def __init__(self, engine, extent_size, budget, name="engine", failure_rate=0.0):
        self.engine, self.extent_size, self.failure_rate = engine, extent_size, failure_rate
        self.ranks, self.seen, self.now = [{0}, {0}], Counter(), 0.0
        self._touched_by = {}
        self._touched = set()
        engine.worker.memory.blocks = _GuardedBlocks(self._touch)
        self._dispatch, engine.dispatch = engine.dispatch, self._dispatch_and_record
        self.controller, self.account = share_memory(
            engine.scheduler, name, budget, extent_size, self._send, lambda: self.now
        )

    @property
    def mapped(self):
        return set.intersection(*self.ranks)

    def idle(self, seconds=2):
        """What an engine does between requests."""
        assert not self.engine._in_flight
        self.now += seconds
        if self.controller.has_chores():
            self.controller.tend(has_work=False)

    def _touch(self, block):
        if (extent := block // self.extent_size) not in self.mapped:
            raise UnmappedError(f"block {block} is not mapped")
        self._touched.add(extent)

    def _dispatch_and_record(self):
        self.now += 0.02
        self._touched = set()
        step = self._dispatch()
        self._touched_by = {
            id(it.step): self._touched_by.get(id(it.step), set()) for it in self.engine._in_flight
        } | {id(step): self._touched}
        return step

    def _send(self, commands):
        in_flight = [self._touched_by[id(it.step)] for it in self.engine._in_flight]
        for extent, is_map in commands:
            if not is_map:
                if any(extent in touched for touched in in_flight):
                    raise UnmappedError(f"extent {extent} was unmapped under a step in flight")
                self._unmap(extent)
        return _Answer(lambda: self._map(commands), lambda: self.engine.rng.random() < 0.5)

    def _unmap(self, extent):
        self.seen["unmaps"] += 1
        for rank in self.ranks:
            rank.discard(extent)
        for block in range(extent * self.extent_size, (extent + 1) * self.extent_size):
            self.engine.worker.memory.blocks.pop(block, None)

    def _map(self, commands):
        for extent in (extent for extent, is_map in commands if is_map):
            self.seen["maps"] += 1
            for rank in self.ranks:
                assert extent not in rank, f"extent {extent} was mapped twice"
                if self.engine.rng.random() >= self.failure_rate:
                    rank.add(extent)
        if hasattr(self, "account"):
            most = max(map(len, self.ranks)) * self.extent_size
            assert most <= self.account.mapped, "more is mapped than was charged"
        return [[(extent in rank) == is_map for extent, is_map in commands] for rank in self.ranks]


class Neighbour:
    """Another engine's account, which takes what it is told to as soon as it can."""

    def __init__(self, budget, name="neighbour"):
        self.account = Account("bench", "default", name, budget)
        self.account.set_terms(0, PLENTY, 0, PLENTY)

    def want(self, num_bytes):
        """Returns whether it has that much."""
        account = self.account
        account.report(0, 0, num_bytes, False)
        account.credit(max(account.mapped - num_bytes, 0))
        return account.charge(num_bytes - account.mapped)
