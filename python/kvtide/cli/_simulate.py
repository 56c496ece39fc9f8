"""The options of `kvtide simulate`. They need neither numpy nor vLLM, which `_simulation` does."""

import argparse
import gc
import logging
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvtide._sizes import parse_bytes
from kvtide.cli._traces import add_reading_arguments
from kvtide.replay._chart import require_chart
from kvtide.replay._fields import show, whole_number
from kvtide.replay._sizing import BITS
from kvtide.simulate._gpus import GPUS

MAX_CLIENTS, MAX_RANKS, MAX_LOADS = 10_000, 64, 16
MAX_SECONDS = 86_400
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "trace",
        metavar="TRACE",
        nargs="+",
        help="a server's recording, or any other files or folder that `kvtide replay` reads",
    )
    add = command.add_argument_group("the node (default: that of a recording)").add_argument
    add("--model", help="a config.json, its folder, or a name on the Hugging Face Hub")
    add("--gpu", type=str.upper, choices=GPUS, help="with --model (default: H100)")
    add(
        "--tensor-parallel-size",
        metavar="N",
        type=_count(MAX_RANKS),
        help="with --model, the GPUs of a rank (default: 1)",
    )
    add("--weight-bits", type=int, choices=(4, 8, 16), help="with --model (default: its own)")
    add("--kv-cache-dtype", choices=BITS, help="with --model (default: its own, or 16 bits)")
    add("--block-size", metavar="N", type=_count(1 << 16), help="with --model, tokens in a block")
    add("--pool", metavar="SIZE", help="a rank's, like 300k or 40GiB (default: what is left free)")
    add("--host", metavar="SIZE", help="a rank's host memory for KV, like 1M or 150GiB, or 0")
    add("--disk", metavar="SIZE", help="a disk tier for all ranks, like 2TiB. It needs --host")
    add(
        "--disk-speed",
        metavar="SIZE",
        type=_bytes_a_second,
        help="what the disk reads or writes in a second (default: 6GB)",
    )
    add("--ranks", metavar="N", type=_count(MAX_RANKS), help="data-parallel ranks (default: 1)")
    add(
        "--lockstep",
        action=argparse.BooleanOptionalAction,
        help="whether the ranks step together (default: if --model is a mixture of experts)",
    )
    add("--max-wait", metavar="SECONDS", type=_seconds(0), help="kvtide's max_wait_s")

    clients = command.add_argument_group("the clients")
    add = clients.add_mutually_exclusive_group().add_argument
    add(
        "--clients",
        metavar="N,...",
        type=_several(_count(MAX_CLIENTS)),
        help="numbers of clients that each wait for their answers (default: as many as the pools "
        "hold, and 2 and 4 times that)",
    )
    add(
        "--rate",
        metavar="R,...",
        type=_several(_number(1e-4, 1000)),
        help="or else requests a second, which arrive at random and wait for no answer",
    )
    add = clients.add_argument
    add(
        "--pause",
        metavar="SECONDS",
        type=_seconds(0),
        help="a client's median time from an answer to its next turn (default: as recorded, or 8)",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=_seconds(0.001),
        default=math.inf,
        help="a request with no first token by then is aborted, and retried twice (default: none)",
    )
    add(
        "--duration",
        metavar="SECONDS",
        type=_seconds(1),
        default=3600,
        help="the simulated time of each run (default: %(default)s)",
    )
    add_reading_arguments(command.add_argument_group("the trace").add_argument)

    add = command.add_argument_group("the output").add_argument
    add(
        "--p90-wait",
        metavar="SECONDS",
        type=_seconds(0.001),
        default=10,
        help="a load counts as carried if its p90 wait is at most this (default: %(default)s)",
    )
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add("--plot", metavar="FILE", type=Path, help="save a chart, as .png, .svg or .pdf")


def simulate(**given: Any) -> int:
    options = argparse.Namespace(**given)
    for name in ("gpu", "tensor_parallel_size", "weight_bits", "kv_cache_dtype", "block_size"):
        if options.model is None and given[name] is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --model")
    if options.disk_speed and options.disk is None:
        raise ValueError("--disk-speed needs --disk")
    if options.rate and options.pause is not None:
        raise ValueError("with --rate no client waits for an answer, so drop --pause")
    if options.plot is not None:
        require_chart(options.plot)
    if find_spec("vllm") is None:
        raise ValueError("simulate runs vLLM's scheduler: run `pip install vllm`")
    # vLLM reads this as it is imported. A GPU here may be serving, and must be left alone.
    os.environ["KVTIDE_CPU"] = "1"
    from kvtide.cli._simulation import run

    # Importing vLLM and reading a trace make millions of objects, and nearly no garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # What each simulated engine logs would bury the report.
    logging.disable(logging.WARNING)
    try:
        run(options)
    finally:
        logging.disable(logging.NOTSET)
        gc.set_threshold(*thresholds)
    return 0


def _count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return whole_number("it", text, 1, most)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _number(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (parsed := float(text)) <= most:
            raise argparse.ArgumentTypeError(
                f"it must be a number from {least:g} to {most:,}, got {show(text)}"
            )
        return parsed

    return number


def _seconds(least: float) -> Callable[[str], float]:
    return _number(least, MAX_SECONDS)


def _bytes_a_second(text: str) -> int:
    try:
        speed = parse_bytes(text.lower().removesuffix("/s"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if speed < 10**6:
        raise argparse.ArgumentTypeError(f"it must be at least 1MB, got {show(text)}")
    return speed


def _several(parse: Callable[[str], float]) -> Callable[[str], list[float]]:
    def numbers(text: str) -> list[float]:
        parsed = sorted(set(map(parse, text.replace(",", " ").split())))
        if not 1 <= len(parsed) <= MAX_LOADS:
            raise argparse.ArgumentTypeError(f"give from 1 to {MAX_LOADS} numbers, like 4,8,16")
        return parsed

    return numbers
