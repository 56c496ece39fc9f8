"""`kvtide replay`."""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from kvtide._sizes import format_size, format_tokens
from kvtide.replay._chart import require_chart, save_chart
from kvtide.replay._fields import whole_number
from kvtide.replay._geometry import Geometry
from kvtide.replay._hub import load_model
from kvtide.replay._model import STATE
from kvtide.replay._pools import parse_pools, usual_pools
from kvtide.replay._prompts import hash_prompts
from kvtide.replay._sweep import POLICIES, Pool, Sweep, sweep
from kvtide.replay._synthetic import synthetic_trace
from kvtide.replay._trace import (
    MAX_PROMPT_TOKENS,
    TOKEN_BLOCK_SIZE,
    TOKENS_PER_ID,
    Trace,
    load_trace,
)

_BYTES_PER_VALUE = {"auto": 2, "fp8": 1}
_SECONDS_BETWEEN_LOGS = 10
_USUAL_CAUSES = ("never_seen", "evicted", "unaligned_tail")


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "trace",
        metavar="TRACE",
        nargs="?",
        help="JSON Lines, plain or gzipped, with Mooncake's hash_ids or with prompt_token_ids "
        "(default: a synthetic workload)",
    )
    add(
        "--sizes",
        action="append",
        help="pool sizes in tokens, like 500k,1M, or with --model in bytes, like 24GiB "
        "(default: up to 8 that suit the trace)",
    )
    add("--model", help="a config.json, its folder, or a name on the Hugging Face Hub")
    add(
        "--kv-cache-dtype",
        choices=_BYTES_PER_VALUE,
        default="auto",
        help="with --model; auto is 16 bits",
    )
    add(
        "--tokens-per-id",
        metavar="N",
        default=TOKENS_PER_ID,
        help="how many tokens each of the hash_ids stands for (default: %(default)s)",
    )
    add(
        "--block-size",
        metavar="N",
        help=f"tokens in a block (default: the tokens per id, or {TOKEN_BLOCK_SIZE} for token "
        "ids; a hybrid model's is derived as vLLM does)",
    )
    add("--json", action="store_true", dest="as_json", help="print JSON, in tokens and bytes")
    add("--plot", metavar="FILE", type=Path, help="save a chart, as .png, .svg or .pdf")


def replay(
    trace: str | None,
    sizes: list[str] | None,
    model: str | None,
    kv_cache_dtype: str,
    tokens_per_id: str | int,
    block_size: str | None,
    as_json: bool,
    plot: Path | None,
) -> int:
    unit = whole_number("--tokens-per-id", tokens_per_id, 1, MAX_PROMPT_TOKENS)
    chosen = None
    if block_size is not None:
        chosen = whole_number("--block-size", block_size, 1, MAX_PROMPT_TOKENS)
    if plot is not None:
        require_chart(plot)
    if model is None and kv_cache_dtype != "auto":
        raise ValueError("--kv-cache-dtype needs --model")
    shape = None if model is None else load_model(model)

    def geometry_at(trace_unit: int) -> Geometry:
        if shape is None:
            return Geometry.dense(chosen or trace_unit)
        usual = TOKEN_BLOCK_SIZE if STATE in shape.layers else trace_unit
        return Geometry.of(shape, chosen or usual, _BYTES_PER_VALUE[kv_cache_dtype])

    requests = _read(trace, unit, geometry_at(TOKEN_BLOCK_SIZE).block_size)
    geometry = geometry_at(requests.tokens_per_id)
    pools = parse_pools(",".join(sizes), geometry) if sizes else None
    prompts = hash_prompts(requests, geometry)
    pools = pools or usual_pools(prompts, geometry)
    with _progress("Replaying", len(POLICIES) * len(pools) * len(prompts)) as advance:
        result = sweep(prompts, geometry, pools, advance)

    title = "Synthetic workload" if trace is None else _printable(Path(trace).name)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        _print_report(result, title)
    if plot is not None:
        save_chart(result, title, plot)
    return 0


def _read(path: str | None, tokens_per_id: int, token_block_size: int) -> Trace:
    if path is None:
        return synthetic_trace()
    with _progress("Reading", total=None) as advance:
        return load_trace(Path(path), tokens_per_id, token_block_size, advance)


@contextmanager
def _progress(activity: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Counts requests. A terminal gets a bar, and a log gets a line now and then."""
    console = Console(stderr=True)
    if console.is_interactive:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(activity, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, next_log = 0, time.monotonic() + _SECONDS_BETWEEN_LOGS

    def advance(count: int) -> None:
        nonlocal done, next_log
        done += count
        if (now := time.monotonic()) >= next_log:
            next_log = now + _SECONDS_BETWEEN_LOGS
            amount = f"{done / total:.0%}" if total else f"{done:,} requests"
            print(f"{activity}: {amount}", file=sys.stderr)

    yield advance


def _print_report(result: Sweep, title: str) -> None:
    tokens = format_tokens(result.prompt_tokens)
    print(f"{title}: {result.requests:,} requests, {tokens} prompt tokens")
    blocks = f"Blocks of {result.block_size:,} tokens"
    if result.block_bytes is not None:
        groups = ", ".join(f"{count} {kind}" for kind, count in Counter(result.groups).items())
        blocks += f" and {format_size(result.block_bytes)}. Groups of layers: {groups}"
    print(blocks)

    pool_headings = ["POOL"] if result.block_bytes is None else ["POOL", "MEMORY"]
    print(f"\nHit rate. If every repeated prefix hit, it would be {result.max_hit_rate:.1%}.")
    rows = [[*pool_headings, "LRU", "ADAPTIVE", "OPTIMUM"]]
    for pool in result.pools:
        rates = [pool.lru.hit_rate, pool.adaptive.hit_rate, pool.optimum_hit_rate]
        rows.append(_pool_cells(pool) + ["-" if it is None else f"{it:.1%}" for it in rates])
    _print_table(rows)

    print("\nMisses by cause, as shares of the prompt tokens")
    runs = [(pool, it, getattr(pool, it).missed_tokens) for pool in result.pools for it in POLICIES]
    causes = [it for it in runs[0][2] if it in _USUAL_CAUSES or any(run[2][it] for run in runs)]
    rows = [[*pool_headings, "POLICY", *(it.replace("_", " ").upper() for it in causes)]]
    for pool, policy, missed in runs:
        shares = [f"{missed[cause] / result.prompt_tokens:.1%}" for cause in causes]
        rows.append([*_pool_cells(pool), policy, *shares])
    _print_table(rows)
    if any(pool.requests_too_long for pool in result.pools):
        print("\nTOO LONG: requests that do not fit the pool, which vLLM could not serve at all.")


def _pool_cells(pool: Pool) -> list[str]:
    return [format_tokens(pool.tokens), *([] if pool.bytes is None else [format_size(pool.bytes)])]


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.rjust, row, widths)))


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
