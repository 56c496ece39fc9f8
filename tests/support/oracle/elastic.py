"""Extents under the checked worker. To touch an unmapped block is a fault."""

from collections import Counter
from concurrent.futures import Future

from kvtide._native import Account, list_engines, set_limit
from kvtide.vllm._elastic.engine import make_elastic
from support.bare_elastic import min_extents_of, new_mapper
from support.oracle.traffic import Traffic

PLENTY = 2**60
DEVICES = ("first", "second")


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

    def __init__(self, execute, is_due):
        super().__init__()
        self._execute, self._is_due = execute, is_due

    def done(self):
        return super().done() or self._is_due()

    def result(self):
        if not super().done():
            self.set_result(self._execute())
        return super().result()


class Rank(set):
    """A worker with a device of its own, as the extents that it has mapped."""

    def __init__(self, device, account, failure_rate):
        self._device, self.account, self.failure_rate = device, account, failure_rate
        self.mapper = new_mapper(
            device.engine.scheduler, account, device.extent_size, self, device.min_extents
        )

    def map_extent(self, extent, ranges):
        assert extent not in self, f"extent {extent} was mapped twice"
        self._device.seen["maps"] += 1
        if extent == 0 or self._device.engine.rng.random() >= self.failure_rate:
            self.add(extent)
        self._check_charge()
        return extent in self

    def unmap_extent(self, extent):
        self._device.seen["unmaps"] += 1
        self._check_charge()
        self.remove(extent)

    def _check_charge(self):
        mapped = len(self) * self._device.extent_size
        assert mapped <= self.account.mapped, "more is mapped than was charged"


class Device:
    """Two ranks' memory, for a `CheckedEngine`. A block is a byte in the ledger."""

    def __init__(
        self,
        engine,
        extent_size,
        budget,
        name="engine",
        failure_rate=0.0,
        min_extents=None,
        is_awake=True,
    ):
        self.engine, self.extent_size = engine, extent_size
        self.min_extents = min_extents or min_extents_of(engine.scheduler, extent_size)
        self.seen, self.now = Counter(), 0.0
        accounts = [Account(device, "default", name, budget) for device in DEVICES]
        self.ranks = [Rank(self, account, failure_rate) for account in accounts]
        self.account = accounts[0]
        self._touched_by, self._touched, self._leaving = {}, set(), set()
        engine.worker.memory.blocks = _GuardedBlocks(self._touch)
        self._dispatch, engine.dispatch = engine.dispatch, self._dispatch_and_record
        self.controller = make_elastic(
            engine.scheduler, self._send, extent_size, self.min_extents, lambda: self.now, is_awake
        )

    @property
    def mapped(self):
        """An unmap may take effect as soon as it is sent, and a map as late as its answer."""
        return set.intersection(*self.ranks) - self._leaving

    def idle(self, seconds=2):
        """What an engine does between requests."""
        assert not self.engine._in_flight
        self.now += seconds
        for _ in range(3):
            self.controller.poll(has_work=False)
            while self.engine.scheduler.has_requests():
                self.engine.dispatch()
                self.engine.settle()

    def keep_at_most(self, num_blocks):
        """An operator's limit, which the engine has just read."""
        for row in list_engines()[0]:
            set_limit(row["seat"], num_blocks)
        for _ in range(2):
            self.controller.poll(has_work=self.engine.scheduler.has_unfinished_requests())
            self.controller._collect(wait=True)

    def close(self):
        for rank in self.ranks:
            rank.account.close()

    def _touch(self, block):
        extent = block // self.extent_size
        if extent in self._leaving or not all(extent in rank for rank in self.ranks):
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

    def _send(self, commands, usage):
        in_flight = [self._touched_by[id(it.step)] for it in self.engine._in_flight]
        self._leaving = {extent for extent, is_map in commands if not is_map}
        for extent in self._leaving:
            if any(extent in touched for touched in in_flight):
                raise UnmappedError(f"extent {extent} was unmapped under a step in flight")
            for block in range(extent * self.extent_size, (extent + 1) * self.extent_size):
                self.engine.worker.memory.blocks.pop(block, None)

        def execute():
            self._leaving = set()
            return [rank.mapper.execute(commands, usage) for rank in self.ranks]

        return _Answer(execute, lambda: self.engine.rng.random() < 0.5)


class Neighbour:
    """Another engine's account, which takes what it is told to as soon as it can."""

    def __init__(self, budget, name="neighbour", device=DEVICES[0]):
        self.account = Account(device, "default", name, budget)
        self.account.set_quota(0, PLENTY, 0, PLENTY)

    def want(self, num_bytes):
        """Returns whether it has that much."""
        account = self.account
        account.poll((0, 0, num_bytes, 0, False, False, False))
        account.credit(max(account.mapped - num_bytes, 0))
        return account.charge(num_bytes - account.mapped)


class CrowdedTraffic(Traffic):
    """Each rank has a neighbour whose needs come and go, and a driver that sometimes fails."""

    def __init__(self, engine):
        super().__init__(engine)
        size = self.rng.choice([1, 2, 3, 5])
        self.budget = -(-self.scheduler.kv_cache_config.num_blocks // size) * size
        self.device = Device(engine, size, self.budget, failure_rate=0.03)
        self.needs = {Neighbour(self.budget, device=it): 0 for it in DEVICES}

    def _disturb(self):
        super()._disturb()
        for rank, neighbour in zip(self.device.ranks, self.needs, strict=True):
            if self.rng.random() < 0.1:
                half = self.budget // 2
                self.needs[neighbour] = self.rng.choice([0, 0, self.rng.randrange(half), half])
            neighbour.want(self.needs[neighbour])
            assert rank.account.mapped + neighbour.account.mapped <= self.budget

    def run(self, num_steps):
        try:
            return super().run(num_steps) + self.device.seen
        finally:
            self.device.close()
            for neighbour in self.needs:
                neighbour.account.close()
