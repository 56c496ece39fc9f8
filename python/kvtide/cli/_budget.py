"""`kvtide budget`."""

import sys

from kvtide import _native
from kvtide._sizes import format_size, parse_bytes
from kvtide.cli._engines import read_engines


def budget(size: str, pool: str, device: str | None) -> int:
    num_bytes = parse_bytes(size)
    engines, warnings = read_engines()
    in_pool = [engine for engine in engines if engine.pool == pool]
    devices = sorted({engine.device for engine in in_pool if device in (None, engine.device)})
    if not devices:
        place = "" if device is None else f" on {device!r}"
        pools = sorted({f"{engine.pool} on {engine.device}" for engine in engines})
        problem = f"no engine{place} is in the pool {pool!r}. Pools: {', '.join(pools) or 'none'}"
        raise ValueError("\n".join([problem, *warnings]))
    _native.set_budgets(pool, [(name, num_bytes) for name in devices])
    for name in devices:
        print(f"The pool {pool} on {name} has a budget of {format_size(num_bytes)}.")
    _say_what_cannot_be_used(pool, devices, num_bytes)
    return 0


def _say_what_cannot_be_used(pool: str, devices: list[str], num_bytes: int) -> None:
    engines = [engine for engine in read_engines()[0] if engine.pool == pool]
    for device in devices:
        most = sum(engine.max_bytes or num_bytes for engine in engines if engine.device == device)
        if most < num_bytes:
            print(
                f"kvtide: its engines on {device} can map only {format_size(most)} in all. An "
                "engine's max is fixed when it starts.",
                file=sys.stderr,
            )
