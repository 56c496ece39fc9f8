"""A disk tier for simulations. It has a size and a speed, evicts by value, and holds no bytes."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from kvtide._core.disk import DiskStats, Ended, Outcome
from kvtide._core.messages import DiskJob
from kvtide._core.presence import presences
from kvtide._native import DiskTier, HostTier, Manager

# The part of the disk that is evicted at once.
_EVICTED_DIVISOR = 100

_Work = Callable[[], bytes]


class ModelledDisk:
    """One folder, for any number of engines. Reads and writes take their turns in one queue."""

    def __init__(self, num_blocks: int, seconds_per_block: float = 0.0) -> None:
        self.num_blocks, self.seconds_per_block = num_blocks, seconds_per_block
        self.values: dict[bytes, float] = {}
        self.lowest_value: float | None = None
        """It is None until the disk has been full."""
        self.num_read = self.num_written = 0
        self._free_at = 0.0

    def take_turn(self, num_blocks: int, now: float) -> float:
        """Returns the time at which this many blocks will have been read or written."""
        self._free_at = max(self._free_at, now) + num_blocks * self.seconds_per_block
        return self._free_at

    def lookup(self, keys: Sequence[bytes]) -> bytes:
        return bytes(Outcome.DONE if key in self.values else Outcome.MISSING for key in keys)

    def read(self, keys: Sequence[bytes]) -> bytes:
        outcomes = self.lookup(keys)
        self.num_read += outcomes.count(Outcome.DONE)
        return outcomes

    def raise_values(self, keys: Sequence[bytes], values: Sequence[float]) -> bytes:
        for key, value in zip(keys, values, strict=True):
            if self.values.get(key, math.inf) < value:
                self.values[key] = value
        return self.lookup(keys)

    def write(self, keys: Sequence[bytes], values: Sequence[float]) -> bytes:
        self.raise_values(keys, values)
        return bytes(map(self._write_one, keys, values))

    def _write_one(self, key: bytes, value: float) -> Outcome:
        if key in self.values:
            return Outcome.PRESENT
        if len(self.values) >= self.num_blocks:
            count = self.num_blocks // _EVICTED_DIVISOR + 1
            lowest = heapq.nsmallest(count, self.values, key=self.values.__getitem__)
            if not lowest or self.values[lowest[0]] >= value:
                return Outcome.DECLINED
            self.lowest_value = self.values[lowest[-1]]
            for victim in lowest:
                del self.values[victim]
        self.values[key] = value
        self.num_written += 1
        return Outcome.DONE


class ModelledStore:
    """Stands for one process's `DiskStore`. A job takes effect when it is polled after its end."""

    def __init__(self, disk: ModelledDisk, clock: Callable[[], float]) -> None:
        self._disk, self._clock = disk, clock
        self._jobs: list[tuple[float, int, float, float, _Work]] = []
        """A heap of each job's end, its number, its start, its time to read, and its effect."""
        self._numbers = itertools.count()
        self._read_seconds = self._reads_until = 0.0

    @property
    def next_end(self) -> float:
        return self._jobs[0][0] if self._jobs else math.inf

    def lookup(self, identity: bytes, keys: Sequence[bytes]) -> int:
        return self._start(lambda: self._disk.lookup(_under(identity, keys)))

    def raise_values(self, identity: bytes, keys: Sequence[bytes], values: Sequence[float]) -> int:
        return self._start(lambda: self._disk.raise_values(_under(identity, keys), values))

    def read(self, identity: bytes, keys: Sequence[bytes], blocks: Sequence[int]) -> int:
        now = self._clock()
        end = self._disk.take_turn(len(keys), now)
        seconds, self._reads_until = end - max(self._reads_until, now), end
        return self._start(lambda: self._disk.read(_under(identity, keys)), end, seconds)

    def write(
        self, identity: bytes, keys: Sequence[bytes], blocks: Sequence[int], values: Sequence[float]
    ) -> int:
        end = self._disk.take_turn(len(keys), self._clock())
        return self._start(lambda: self._disk.write(_under(identity, keys), values), end)

    def poll(self) -> list[Ended]:
        ended = []
        while self._jobs and self.next_end <= self._clock():
            end, number, start, read_seconds, work = heapq.heappop(self._jobs)
            self._read_seconds += read_seconds
            ended.append(Ended(number, work(), end - start))
        return ended

    def stats(self) -> DiskStats:
        lowest = self._disk.lowest_value
        figures = dict.fromkeys(DiskStats._fields, 0)
        return DiskStats._make(figures.values())._replace(
            is_full=lowest is not None, lowest_value=lowest, read_seconds=self._read_seconds
        )

    def take_faults(self) -> list[str]:
        return []

    def _start(self, work: _Work, end: float = 0.0, read_seconds: float = 0.0) -> int:
        number, now = next(self._numbers), self._clock()
        heapq.heappush(self._jobs, (max(end, now), number, now, read_seconds, work))
        return number


def _under(identity: bytes, keys: Sequence[bytes]) -> list[bytes]:
    return [identity + key for key in keys]


class DiskReplay:
    """A manager's tiers in a replay, where copies, reads and writes take no time."""

    def __init__(self, core: Manager, disk: ModelledDisk) -> None:
        self._host, self._disk = HostTier(core), disk
        # With no bytes, no read is slower than its prefill.
        self._core = DiskTier(core, disk.num_blocks, 0)

    def fetch(
        self, request_id: str, hashes: Sequence[bytes], max_tokens: int, length: int, now: float
    ) -> None:
        """Brings what the disk has of a waiting request to the host."""
        self._core.want(request_id, hashes, max_tokens, length)
        while self._core.must_wait(request_id):
            for job in self._core.take_finds(now):
                self._run(job)
            self._step(now)

    def settle(self, now: float) -> None:
        """Makes the stores and the writes that are due."""
        self._step(now)
        while self._core.has_work:
            self._step(now)

    def _step(self, now: float) -> None:
        transfers, jobs = self._core.take_transfers(now, now, self._disk.lowest_value, False)
        for transfer in transfers:
            self._host.end(transfer.number, True)
        for job in jobs:
            self._run(job)

    def _run(self, job: DiskJob) -> None:
        if job.operation == "find":
            outcomes = self._disk.lookup(job.keys)
        elif job.operation == "read":
            outcomes = self._disk.read(job.keys)
        elif job.operation == "keep":
            outcomes = self._disk.raise_values(job.keys, job.values)
        else:
            outcomes = self._disk.write(job.keys, job.values)
        self._core.end(job.number, presences(outcomes), 0.0)
