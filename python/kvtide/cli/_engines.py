"""The ledger's engines, as the operators' commands see them."""

from dataclasses import dataclass

from kvtide import _native


@dataclass(frozen=True)
class Engine:
    """One engine on one device. These are the keys of `status --json`; None sets no bound."""

    name: str
    device: str
    pool: str
    pid: int
    pid_namespace: int
    seat: str
    is_busy: bool
    mapped_bytes: int
    in_use_bytes: int
    cached_bytes: int
    needed_bytes: int
    overhead_bytes: int
    min_bytes: int
    max_bytes: int | None
    limit_bytes: int | None
    budget_bytes: int | None
    device_room_bytes: int | None

    @property
    def pool_room_bytes(self) -> int | None:
        """What its pool may map on this device."""
        bounds = [self.budget_bytes, self.device_room_bytes]
        return min((bound for bound in bounds if bound is not None), default=None)


def read_engines() -> tuple[list[Engine], list[str]]:
    """The live engines, and a warning for each whose record cannot be read."""
    rows, warnings = _native.list_engines()
    engines = [Engine(**row) for row in rows]
    return sorted(engines, key=lambda it: (it.device, it.pool, it.name)), warnings
