"""`kvtide budget`."""

import sys

from kvtide import _native
from kvtide._sizes import Size, format_size
from kvtide.cli._engines import read_placements


def budget(size: str, pool: str, device: str | None) -> int:
    wanted = Size.parse(size)
    if wanted.is_share:
        raise ValueError(f"give the budget as a size like 24GiB, and not as {size!r}")
    placements, warnings = read_placements()
    found = [
        it for it in placements if it.engine.pool == pool and device in (None, it.engine.device)
    ]
    if not found:
        place = "" if device is None else f" on {device!r}"
        pools = sorted({f"{it.engine.pool} on {it.engine.device}" for it in placements})
        problem = f"no engine{place} is in the pool {pool!r}. Pools: {', '.join(pools) or 'none'}"
        raise ValueError("\n".join([problem, *warnings]))
    devices, num_bytes = sorted({it.engine.device for it in found}), wanted.bytes(0)
    _native.set_budgets(pool, [(it, num_bytes) for it in devices])
    for name in devices:
        print(f"The pool {pool} on {name} has a budget of {format_size(num_bytes)}.")
    for engine in (it.engine for it in found if it.is_first_release):
        print(
            f"kvtide: {engine.name} on {engine.device} runs an older kvtide, and keeps its own "
            "budget. The smallest in the pool holds.",
            file=sys.stderr,
        )
    return 0
