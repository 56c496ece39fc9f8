"""`kvtide status`."""

import json
import sys
from dataclasses import asdict

from kvtide._sizes import format_size
from kvtide._tables import print_table
from kvtide.cli._engines import Engine, read_engines
from kvtide.cli._server_status import server_status

NO_ENGINES = "No elastic engines are running."
_HEADINGS = "NAME,DEVICE,POOL,PID,STATE,MAPPED,IN USE,CACHED,MIN,MAX,LIMIT,BUDGET,WAKE"


def status(url: str | None, as_json: bool) -> int:
    if url is not None:
        return server_status(url, as_json)
    engines, warnings = read_engines()
    if as_json:
        print(json.dumps({"engines": list(map(asdict, engines)), "warnings": warnings}))
    elif engines:
        print_table([_HEADINGS.split(","), *map(_cells, engines)], "left")
    elif not warnings:
        print(NO_ENGINES)
        print("For any server, give its URL: kvtide status http://127.0.0.1:8000", file=sys.stderr)
    for warning in warnings:
        print(f"kvtide: {warning}", file=sys.stderr)
    return 0


def _cells(engine: Engine) -> list[str]:
    sizes = [
        engine.mapped_bytes,
        engine.in_use_bytes,
        engine.cached_bytes,
        engine.min_bytes,
        engine.max_bytes,
        engine.limit_bytes,
        engine.budget_bytes,
    ]
    labels = [engine.name, engine.device, engine.pool, str(engine.pid), engine.state]
    wake = "-" if engine.wake_seconds is None else f"{engine.wake_seconds:.2f} s"
    return labels + ["-" if size is None else format_size(size) for size in sizes] + [wake]
