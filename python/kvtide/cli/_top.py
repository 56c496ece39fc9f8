"""`kvtide top`. Everything goes through `Text`, so that no name is read as markup."""

import contextlib
import time
from itertools import groupby

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from kvtide._sizes import format_size
from kvtide.cli._engines import Engine, read_engines
from kvtide.cli._status import NO_ENGINES

_REFRESH_SECONDS = 0.25
# The glyphs differ too, for terminals without colour.
_IN_USE, _CACHED, _SPARE, _UNMAPPED = ("█", "green"), ("▒", "cyan"), ("░", "yellow"), ("·", "dim")


def top() -> int:
    console = Console()
    if not console.is_interactive:
        console.print(_frame(console.width))
        return 0
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(_frame(console.width), refresh=True)
            time.sleep(_REFRESH_SECONDS)
    return 0


def _frame(width: int) -> RenderableType:
    engines, warnings = read_engines()
    notes = [Text(warning, "red") for warning in warnings]
    if not engines:
        return Group(*notes) if notes else Text(NO_ENGINES)
    columns = Column(overflow="fold"), Column(no_wrap=True), Column(overflow="fold")
    table = Table.grid(*columns, padding=(0, 2))
    for device, group in groupby(engines, key=lambda it: it.device):
        members = list(group)
        room = _device_room(members)
        table.add_row(Text(device, "bold"), *_gauge(members, room, width // 3))
        for engine in members:
            bar, figures = _gauge([engine], engine.pool_room_bytes, width // 3)
            figures.append(f", {engine.state}")
            if engine.wake_seconds is not None:
                figures.append(f", last woke in {engine.wake_seconds:.2f} s")
            if engine.limit_bytes is not None:
                figures.append(f", limit {format_size(engine.limit_bytes)}")
            table.add_row(Text.assemble(f"  {engine.name} ", (engine.pool, "dim")), bar, figures)
        table.add_row()
    legend = Text.assemble(
        _IN_USE, " in use  ", _CACHED, " cached  ", _SPARE, " mapped and empty  Ctrl-C quits"
    )
    return Group(table, legend, *notes)


def _device_room(engines: list[Engine]) -> int | None:
    """The bytes that the device's pools may map together."""
    budgets = list({engine.pool: engine.budget_bytes for engine in engines}.values())
    bounds = [engines[0].device_room_bytes]
    if None not in budgets:
        bounds.append(sum(filter(None, budgets)))
    return min((bound for bound in bounds if bound is not None), default=None)


def _gauge(engines: list[Engine], room: int | None, width: int) -> tuple[Text, Text]:
    mapped = sum(engine.mapped_bytes for engine in engines)
    # An engine's usage can lag behind an unmap, and so exceed what it has mapped.
    in_use = min(mapped, sum(engine.in_use_bytes for engine in engines))
    filled = min(mapped, in_use + sum(engine.cached_bytes for engine in engines))
    whole = max(room or 0, mapped, 1)
    bar = Text()
    parts = [(in_use, _IN_USE), (filled, _CACHED), (mapped, _SPARE), (whole, _UNMAPPED)]
    for end, (glyph, style) in parts:
        bar.append(glyph * (round(width * end / whole) - len(bar)), style)
    return bar, Text(format_size(mapped) + ("" if room is None else f" of {format_size(room)}"))
