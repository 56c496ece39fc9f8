"""`kvtide budget`."""

import sys

from kvtide import _native
from kvtide._sizes import format_size, parse_bytes
from kvtide.cli._engines import read_engines, read_placements


def budget(size: str, pool: str, device: str | None) -> int:
    num_bytes = parse_bytes(size)
    placements, warnings = read_placements()
    found = [
        it for it in placements if it.engine.pool == pool and device in (None, it.engine.device)
    ]
    if not found:
        place = "" if device is None else f" on {device!r}"
        pools = sorted({f"{it.engine.pool} on {it.engine.device}" for it in placements})
        problem = f"no engine{place} is in the pool {pool!r}. Pools: {', '.join(pools) or 'none'}"
        raise ValueError("\n".join([problem, *warnings]))
    devices = sorted({it.engine.device for it in found})
    _native.set_budgets(pool, [(it, num_bytes) for it in devices])
    for name in devices:
        print(f"The pool {pool} on {name} has a budget of {format_size(num_bytes)}.")
    _say_what_cannot_be_used(pool, devices, num_bytes)
    for engine in (it.engine for it in found if it.is_first_release):
        print(
            f"kvtide: {engine.name} on {engine.device} runs an older kvtide, and keeps its own "
            "budget. The smallest in the pool holds.",
            file=sys.stderr,
        )
    return 0


def _say_what_cannot_be_used(pool: str, devices: list[str], num_bytes: int) -> None:
    engines = [it for it in read_engines()[0] if it.pool == pool]
    for device in devices:
        most = sum(it.max_bytes or num_bytes for it in engines if it.device == device)
        if most < num_bytes:
            print(
                f"kvtide: its engines on {device} can map only {format_size(most)} in all. An "
                "engine's max is fixed when it starts.",
                file=sys.stderr,
            )
