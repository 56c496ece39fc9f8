"""Stock vLLM and kvtide in one run: `make bench [TRACE=file]`."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvtide.replay._trace import Request
from private_ledger import private_ledger
from support import workloads

# No model runs, so any machine will do. vLLM reads these as it is imported.
os.environ["KVTIDE_CPU"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="JSON Lines in Mooncake's format")
    parser.add_argument("--requests", type=int, default=400, help="how many of its rows to run")
    args = parser.parse_args()
    if args.requests < 1:
        parser.error("--requests must be at least 1")
    try:
        rows = workloads.first_requests(args.trace, args.requests)
    except ValueError as error:
        parser.error(str(error))

    print(f"{'':<46}{'stock, us':>12}{'kvtide, us':>12}{'ratio':>8}")
    with private_ledger():
        _report_loops(rows)
    _report_calls()


def _report_loops(rows: Sequence[Request]) -> None:
    from scheduler_loop import (
        KVTIDE,
        KVTIDE_DISK,
        KVTIDE_ELASTIC,
        KVTIDE_HOST,
        KVTIDE_UNESTIMATED,
        KVTIDE_UNMERGED,
        STOCK,
        STOCK_OFFLOADING,
        Workload,
        compare,
    )

    def report(workload: Workload, *sides: Mapping[str, object]) -> None:
        tallies = compare(workload, *sides)
        hit_rates = " and ".join(f"{t.hit_tokens / t.prompt_tokens:.1%}" for t in tallies)
        seconds = (tally.seconds / tally.steps for tally in tallies)
        _print_row(workload.label, *seconds, note=f"hits {hit_rates}")

    short = workloads.short_prompts
    trace = Workload("trace, blocks of 16, 128 running", rows)
    crowd = Workload("short prompts, 128 running", short(3000, 16))
    alone = Workload("short prompts, 1 running", short(100, 100), max_running=1)
    print("Scheduler loop, mean step")
    for workload in (
        trace,
        Workload("trace, blocks of 64, 128 running", rows, 64),
        Workload("trace, hybrid, blocks of 512, 128 running", rows, 512, num_state_groups=3),
        crowd,
        alone,
        Workload("short prompts, 1 running, 1 token out", short(3000, 1), max_running=1),
        Workload("short prompts, hybrid, 1 running", short(300, 30), 512, 1, num_state_groups=3),
    ):
        report(workload, STOCK, KVTIDE)
    print("The same, with stock's offloading beside kvtide's host tier")
    for workload in (trace, crowd):
        report(workload, STOCK_OFFLOADING, KVTIDE_HOST)
    print("The same, with a modelled disk behind kvtide's host tier")
    for workload in (trace, crowd):
        report(workload, STOCK_OFFLOADING, KVTIDE_DISK)
    print("The same, with kvtide without dedup in place of stock")
    for workload in (trace, crowd, alone):
        report(workload, KVTIDE_UNMERGED, KVTIDE)
    print("The same, with kvtide without its estimates of LRU in place of stock")
    for workload in (trace, crowd, alone):
        report(workload, KVTIDE_UNESTIMATED, KVTIDE)
    print("The same, with fixed memory in place of stock, beside elastic")
    for workload in (trace, crowd, alone):
        report(workload, KVTIDE, KVTIDE_ELASTIC)


def _report_calls() -> None:
    import calls

    print("Allocate and free")
    for num_blocks in (1, 10, 100, 1000):
        _print_row(f"{num_blocks} at a time", *calls.allocate_and_free(num_blocks))
    print(f"Hash a prompt of {calls.PROMPT_TOKENS:,} tokens")
    for algorithm in ("sha256", "sha256_cbor"):
        for size in (16, 64, 512):
            _print_row(f"{algorithm}, blocks of {size}", *calls.hash_prompt(algorithm, size))


def _print_row(label: str, *seconds: float, note: str = "") -> None:
    stock, ours = (1e6 * value for value in seconds)
    print(f"  {label:<44}{stock:>12,.2f}{ours:>12,.2f}{stock / ours:>7.2f}x  {note}".rstrip())


if __name__ == "__main__":
    main()
