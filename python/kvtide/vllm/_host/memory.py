"""Whether a worker's host can give the tier its memory. Too little would be an OOM kill.

A node's workers start together, and none takes its share before its model has loaded. So each
first leaves a claim, a locked file that lasts until it does, and counts the claims of all. That
covers every kind of rank, and other engines too, however they were launched.
"""

import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil  # type: ignore[import-untyped]
from vllm.config import VllmConfig
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

from kvtide._sizes import format_size
from kvtide.vllm._host.config import bytes_per_worker

_CLAIM_PREFIX = "kvtide-host-claim-"
_OWN_CGROUP = Path("/proc/self/cgroup")
# For cgroups v2 and v1, the file of statistics and its entries that cannot be reclaimed.
_UNRECLAIMABLE = {
    Path("/sys/fs/cgroup/memory.stat"): ("anon", "shmem"),
    Path("/sys/fs/cgroup/memory/memory.stat"): ("total_rss", "total_shmem"),
}

_claim: IO[str] | None = None


def require_memory(config: VllmConfig) -> None:
    """Claims this worker's share before its model loads, or refuses a tier that does not fit."""
    global _claim
    _drop_claim()
    num_bytes = bytes_per_worker(config)
    claim = tempfile.NamedTemporaryFile("w", prefix=_CLAIM_PREFIX)  # noqa: SIM115
    fcntl.flock(claim, fcntl.LOCK_EX)
    claim.write(f"{num_bytes}\n{_own_cgroup()}")
    claim.flush()
    # Of two workers that claim at once, at least one sees the other.
    try:
        _require_room(num_bytes, own_claim=Path(claim.name))
    except ValueError:
        claim.close()
        raise
    _claim = claim


def take_claimed(num_bytes: int) -> None:
    """Ends the claim as its memory is about to be allocated, and checks that it is still there."""
    _drop_claim()
    _require_room(num_bytes)


def _drop_claim() -> None:
    global _claim
    if _claim is not None:
        _claim.close()
    _claim = None


def _require_room(num_bytes: int, own_claim: Path | None = None) -> None:
    others, cgroup = list(_claims(besides=own_claim)), _own_cgroup()
    memory = psutil.virtual_memory()
    _require(
        "this host", [num_bytes, *(size for size, _ in others)], memory.available, memory.total
    )
    if (limit := get_cgroup_memory_limit()) is not None:
        shares = [num_bytes, *(size for size, owner in others if owner == cgroup)]
        _require("this cgroup", shares, max(limit - _used_by_cgroup(), 0), limit)


def _require(place: str, shares: list[int], available: int, total: int) -> None:
    if sum(shares) > available:
        whom = f", for the {len(shares)} workers that are starting" if len(shares) > 1 else ""
        raise ValueError(
            f'kvtide\'s "host" needs {format_size(sum(shares))} here{whom}, but {place} has only '
            f'{format_size(available)} available of {format_size(total)}. Lower "host", of which '
            "each data-parallel rank takes the whole."
        )


def _claims(besides: Path | None) -> Iterator[tuple[int, str]]:
    """The size and the cgroup of each living worker's claim."""
    for path in Path(tempfile.gettempdir()).glob(f"{_CLAIM_PREFIX}*"):
        try:
            if path == besides or not path.is_file():
                continue
            with path.open() as file:
                size, _, cgroup = file.read().partition("\n")
                if _is_locked(file):
                    yield int(size), cgroup
        except (OSError, ValueError):
            # The claim has just ended, is not written yet, or is another user's.
            continue


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _own_cgroup() -> str:
    return _OWN_CGROUP.read_text() if _OWN_CGROUP.exists() else ""


def _used_by_cgroup() -> int:
    """The cgroup's own figure would count its page cache, which a model's files can fill."""
    for file, names in _UNRECLAIMABLE.items():
        if file.exists():
            entries = (line.split() for line in file.read_text().splitlines())
            return sum(int(value) for name, value in entries if name in names)
    return 0
