"""The `kvtide` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kvtide import __version__
from kvtide.cli import _disk, _replay, _simulate, _verify
from kvtide.cli._budget import budget
from kvtide.cli._limit import limit
from kvtide.cli._status import status
from kvtide.cli._top import top
from kvtide.vllm._diagnosis import diagnose


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    run: Callable[..., int] = options.pop("run")
    try:
        return run(**options)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError) as error:
        print(f"kvtide: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(arguments: list[str]) -> dict[str, Any]:
    # The flags after `--` are vLLM's. argparse would take the first of them for the model.
    if arguments[:1] == ["verify"] and "--" in arguments:
        end = arguments.index("--")
        return vars(_parser().parse_args(arguments[:end])) | {"flags": arguments[end + 1 :]}
    return vars(_parser().parse_args(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvtide", description="A KV-cache backend for vLLM.")
    parser.add_argument("--version", action="version", version=f"kvtide {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    add("doctor", _doctor, "check that vLLM can serve with kvtide here, and say what to do if not")
    _verify.add_arguments(
        add("verify", _verify.verify, "run real engines here, and compare kvtide with stock vLLM")
    )
    command = add("status", status, "show a server's cache, or list this host's elastic engines")
    command.add_argument("url", metavar="URL", nargs="?", help="like http://127.0.0.1:8000")
    command.add_argument("--json", action="store_true", dest="as_json", help="print JSON, in bytes")
    add("top", top, "watch the KV memory of each device and engine")
    command = add("limit", limit, "limit a running engine's KV memory on each of its devices")
    command.add_argument("name", metavar="NAME", help="as `kvtide status` shows it")
    command.add_argument(
        "size",
        metavar="SIZE",
        help="like 8GiB, or 50%% of what its pool may map, or `none` to lift the limit",
    )
    command.add_argument("--device", help="only on this device, as `kvtide status` shows it")
    command = add("budget", budget, "change the KV memory that running engines may map together")
    command.add_argument("size", metavar="SIZE", help="like 24GiB, for each device")
    command.add_argument("--pool", default="default", help="of these engines (default: default)")
    command.add_argument("--device", help="only on this device, as `kvtide status` shows it")
    summary = "inspect or clear a disk tier's folder"
    _disk.add_actions(commands.add_parser("disk", help=summary, description=summary))
    _replay.add_arguments(
        add("replay", _replay.replay, "show the hit rate that each pool size gives on a trace")
    )
    _simulate.add_arguments(
        add("simulate", _simulate.simulate, "show how many clients a node carries, beside stock")
    )
    return parser


def _doctor() -> int:
    # What vLLM logs as it is imported would bury the report.
    logging.disable(logging.WARNING)
    num_problems = 0
    for finding in diagnose():
        print(f"{'FAIL' if finding.remedy else 'ok':<6}{finding.subject:<9}{finding.detail}")
        if finding.remedy:
            print(f"{'':<15}{finding.remedy}")
            num_problems += 1
    print("\nNot ready." if num_problems else "\nReady: vllm serve MODEL --kv-cache-backend kvtide")
    return 1 if num_problems else 0
