"""`kvtide disk`."""

import argparse
import json
from pathlib import Path

from kvtide._core.disk import FolderStatus
from kvtide._native import clear_disk, disk_status
from kvtide._sizes import format_size
from kvtide._tables import print_table

_EMPTY = FolderStatus(0, 0, 0, 0, 0, is_full=False)


def add_actions(command: argparse.ArgumentParser) -> None:
    actions = command.add_subparsers(required=True, metavar="ACTION")
    for run, summary in [
        (status, "show how much of its size a disk tier uses"),
        (clear, "drop all that a disk tier holds, even while engines use it"),
    ]:
        action = actions.add_parser(run.__name__, help=summary, description=summary)
        action.set_defaults(run=run)
        action.add_argument("path", type=Path, metavar="PATH", help="the engines' disk_path")
        if run is status:
            action.add_argument(
                "--json", action="store_true", dest="as_json", help="print JSON, in bytes"
            )


def status(path: Path, as_json: bool) -> int:
    folder = disk_status(path)
    if as_json:
        print(json.dumps((folder or _EMPTY)._asdict()))
    elif folder is None:
        print(f"{str(path)!r} holds no disk tier.")
    else:
        share = "full" if folder.is_full else f"{folder.used_bytes / folder.capacity_bytes:.0%}"
        rows = [
            ["Size", format_size(folder.size_bytes)],
            ["Used", f"{format_size(folder.used_bytes)} ({share})"],
            ["Blobs", f"{folder.num_blobs:,}"],
            ["Written", format_size(folder.written_bytes)],
        ]
        print_table(rows, "left")
    return 0


def clear(path: Path) -> int:
    had_files = clear_disk(path)
    print(f"{str(path)!r} " + ("is cleared." if had_files else "holds no disk tier."))
    return 0
