"""Tables for the commands' output."""

import sys
from collections.abc import Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text


def print_table(rows: Sequence[Sequence[str]], justify: JustifyMethod) -> None:
    """Prints plain text, with no cell cut or read as markup, since people copy names from it."""
    table = Table.grid(*(Column(justify=justify) for _ in rows[0]), padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    for line in Console(width=sys.maxsize, force_terminal=False).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def printable(text: str) -> str:
    """A user's text, with nothing that a terminal would obey."""
    return text if text.isprintable() else ascii(text)
