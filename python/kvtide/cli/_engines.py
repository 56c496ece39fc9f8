"""The ledger's engines, as the operators' commands see them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from kvtide import _native

# These figures are summed over an engine's workers on one device.
_PARTS = [
    f"{part}_bytes"
    for part in ("mapped", "in_use", "cached", "needed", "overhead", "min", "max", "limit")
] + ["longest_request_bytes"]


@dataclass(frozen=True)
class Engine:
    """One engine on one device. These are the keys of `status --json`; None sets no bound."""

    name: str
    device: str
    pool: str
    pid: int
    pid_namespace: int
    seat: str
    """The id of the worker's account in the ledger."""
    is_busy: bool
    state: str
    """`starting`, `busy`, `idle` or `asleep`."""
    wake_seconds: float | None
    """The time that its latest wake-up took, from the request that caused it."""
    mapped_bytes: int
    in_use_bytes: int
    cached_bytes: int
    needed_bytes: int
    overhead_bytes: int
    min_bytes: int
    longest_request_bytes: int
    max_bytes: int | None
    limit_bytes: int | None
    budget_bytes: int | None
    device_room_bytes: int | None

    @property
    def pool_room_bytes(self) -> int | None:
        """The bytes that the engine's pool may map on this device."""
        bounds = [self.budget_bytes, self.device_room_bytes]
        return min((bound for bound in bounds if bound is not None), default=None)


@dataclass(frozen=True)
class Placement:
    """An engine on a device, and its workers there. On a GPU it has one."""

    engine: Engine
    member_ids: list[str]
    identity: object
    """A value that is the same on all the engine's devices."""


def read_placements() -> tuple[list[Placement], list[str]]:
    """The live engines, and a warning for each record that cannot be read."""
    rows, warnings = _native.list_engines()
    workers = defaultdict[tuple[object, str, str], list[Engine]](list)
    for row in sorted(rows, key=itemgetter("device", "pool", "name", "pid")):
        identity = row.pop("engine_id") or (row["pid"], row["pid_namespace"])
        workers[identity, row["device"], row["name"]].append(Engine(**row))
    return [
        Placement(_together(group), [worker.seat for worker in group], identity)
        for (identity, _, _), group in workers.items()
    ], warnings


def read_engines() -> tuple[list[Engine], list[str]]:
    placements, warnings = read_placements()
    return [placement.engine for placement in placements], warnings


def _together(workers: list[Engine]) -> Engine:
    parts = {key: [getattr(worker, key) for worker in workers] for key in _PARTS}
    sums: dict[str, Any] = {key: None if None in it else sum(it) for key, it in parts.items()}
    if (budget := workers[0].budget_bytes) is not None and sums["max_bytes"] is not None:
        sums["max_bytes"] = min(sums["max_bytes"], budget)
    return replace(workers[0], **sums)
