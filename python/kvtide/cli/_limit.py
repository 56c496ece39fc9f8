"""`kvtide limit`."""

from kvtide import _native
from kvtide._sizes import Size, format_size
from kvtide.cli._engines import Engine, Placement, read_placements


def limit(name: str, size: str, device: str | None) -> int:
    wanted = None if size.lower() == "none" else Size.parse(size)
    # Every device is checked before any is changed.
    found = _find(name, device)
    limits = [None if wanted is None else _bytes(wanted, it.engine) for it in found]
    for placement, n in zip(found, limits, strict=True):
        for member_id in placement.member_ids:
            _native.set_limit(member_id, None if n is None else n // len(placement.member_ids))
        outcome = "has no limit" if n is None else f"is limited to {format_size(n)}"
        print(f"{name} on {placement.engine.device} {outcome}.")
    return 0


def _find(name: str, device: str | None) -> list[Placement]:
    """One engine's rows: it has one for each of its devices."""
    placements, warnings = read_placements()
    found = [
        it for it in placements if it.engine.name == name and device in (None, it.engine.device)
    ]
    if not found:
        place = "" if device is None else f" on {device!r}"
        running = (
            ", ".join(f"{it.engine.name} on {it.engine.device}" for it in placements) or "none"
        )
        problem = f"no engine{place} is named {name!r}. Running: {running}"
        raise ValueError("\n".join([problem, *warnings]))
    if len({it.identity for it in found}) > 1:
        places = ", ".join(f"{it.engine.device} (pid {it.engine.pid})" for it in found)
        raise ValueError(f"several engines are named {name!r}. Choose with --device: {places}")
    return found


def _bytes(size: Size, engine: Engine) -> int:
    if size.is_share and engine.pool_room_bytes is None:
        raise ValueError(f"{engine.name} has no budget yet to take a percentage of")
    n = size.bytes(engine.pool_room_bytes or 0)
    if n < engine.min_bytes:
        raise ValueError(
            f'{format_size(n)} is below the "min" of {engine.name}, which is '
            f"{format_size(engine.min_bytes)} ({engine.min_bytes} bytes)"
        )
    if n < (longest := engine.longest_request_bytes):
        raise ValueError(
            f"{format_size(n)} is too little for a longest request of {engine.name}, which takes "
            f"{format_size(longest)} ({longest} bytes)"
        )
    return n
