"""The results of `DiskStore`. The types of the crate `kvtide-disk` document each field."""

from enum import IntEnum
from typing import NamedTuple


class Outcome(IntEnum):
    """What became of one key of a job. A block that was not read with `DONE` holds garbage."""

    FAILED = 0
    DONE = 1
    MISSING = 2
    PRESENT = 3
    DECLINED = 4
    THROTTLED = 5


class Ended(NamedTuple):
    """A job whose blocks are the caller's again, with an `Outcome` for each key."""

    job: int
    outcomes: bytes
    seconds: float


class DiskStats(NamedTuple):
    """The whole folder as this process's last job left it, and from `read_bytes` on its own use."""

    size: int
    used_bytes: int
    num_blobs: int
    is_full: bool
    lowest_value: float | None
    read_bytes: int
    read_seconds: float
    written_bytes: int
    num_evicted: int
    num_faults: int
    is_stalled: bool


class FolderStatus(NamedTuple):
    """A folder as an operator sees it."""

    size_bytes: int
    capacity_bytes: int
    used_bytes: int
    num_blobs: int
    written_bytes: int
    is_full: bool
