"""A worker's side of the disk tier: the scheduler's jobs, done for its part of each block."""

from typing import NamedTuple

from kvtide._core.disk import Ended
from kvtide._core.messages import DiskJob
from kvtide._native import DiskStore
from kvtide.vllm._disk.folder import WAIT_SECONDS, identity_of_part, log_faults

Order = tuple[bytes, DiskJob]
"""A job, with the identity of the computation that its blocks belong to."""


class Answer(NamedTuple):
    """How a job has ended on one worker."""

    number: int
    outcomes: bytes
    read_seconds: float
    """For a read, the time for which the disk has been reading since the answer to the last."""


class DiskWorker:
    def __init__(self, store: DiskStore, rank: int) -> None:
        self._store, self._rank = store, rank
        self._jobs: dict[int, DiskJob] = {}
        """The jobs under way, by the store's numbers."""
        self._read_seconds = 0.0

    def start(self, orders: list[Order]) -> None:
        for identity, job in orders:
            part = identity_of_part(identity, self._rank)
            if job.operation == "read":
                number = self._store.read(part, job.keys, job.host_blocks)
            elif job.operation == "write":
                number = self._store.write(part, job.keys, job.host_blocks, job.values)
            else:
                number = self._store.raise_values(part, job.keys, job.values)
            self._jobs[number] = job

    def take_answers(self) -> list[Answer]:
        if not (self._jobs and (ended := self._store.poll())):
            return []
        log_faults(self._store)
        return list(map(self._answer, ended))

    def close(self) -> None:
        self._store.close(WAIT_SECONDS)

    def _answer(self, ended: Ended) -> Answer:
        job, before = self._jobs.pop(ended.job), self._read_seconds
        if job.operation == "read":
            # A job's own time would include its wait behind other reads.
            self._read_seconds = self._store.stats().read_seconds
        return Answer(job.number, ended.outcomes, self._read_seconds - before)
