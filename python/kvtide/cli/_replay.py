"""`kvtide replay`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvtide.cli._progress import progress
from kvtide.cli._traces import add_reading_arguments, read_trace, reading_settings, title_of
from kvtide.replay._chart import require_chart, save_chart
from kvtide.replay._fields import whole_number
from kvtide.replay._hub import load_model
from kvtide.replay._pools import (
    MAX_POOLS,
    lower_tiers,
    parse_hosts,
    parse_pools,
    pools_around,
    units_understood,
    usual_hosts,
    usual_pools,
)
from kvtide.replay._prompts import TracePrompt, hash_prompts
from kvtide.replay._report import RecordedEngine, print_report
from kvtide.replay._requests import (
    MAX_PROMPT_TOKENS,
    MAX_RANKS,
    MAX_REQUESTS,
    TOKEN_BLOCK_SIZE,
    Trace,
)
from kvtide.replay._sizing import BITS, Sizing
from kvtide.replay._sweep import Node, Sweep, Tiers, max_hit_tokens, sweep
from kvtide.replay._synthetic import synthetic_trace

_OF_THE_HOST = (
    "Copies to and from the host take no time. With a host, LRU stands for vLLM's offloading, "
    "which keeps a copy of all that the device holds. It runs as one pool of the larger size."
)
_OF_THE_DISK = (
    "The disk starts empty, all ranks share it, and it takes no time. With a disk, LRU stands for "
    "a shared store that is written everything. It runs as one pool for the whole node."
)
_OF_THE_RANKS = (
    "Memory is that of each of the {} ranks. LRU has vLLM's placement and ADAPTIVE has kvtide's. "
    "The optimum has all their memory as one pool."
)


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "trace",
        metavar="TRACE",
        nargs="*",
        help="JSON or JSON Lines files, or a folder of them: a server's recordings, a log of "
        "OpenAI's or Anthropic's calls, ShareGPT, prompts as text or token ids, or a trace of "
        "Dynamo, Mooncake or kv-cache-tester (default: a synthetic workload)",
    )
    add(
        "--sizes",
        action="append",
        help="pool sizes in tokens, like 500k,1M, or with --model in bytes, like 24GiB "
        "(default: up to 8 that suit the trace)",
    )
    add(
        "--host",
        metavar="SIZES",
        action="append",
        help="sizes of a host tier to try with each pool, like 0,1M,4M or with --model 150GiB "
        "(default: 0, which is none, and a recording's own)",
    )
    add(
        "--disk",
        metavar="SIZES",
        action="append",
        help="sizes of a disk tier for all ranks together, to try under each host tier, like "
        "0,100M or with --model 2TiB (default: 0, which is none)",
    )
    add(
        "--ranks",
        metavar="N",
        help="how many data-parallel ranks share the traffic, each with such a pool "
        "(default: 1, or those of a server's recordings)",
    )
    add("--model", help="a config.json, its folder, or a name on the Hugging Face Hub")
    add(
        "--kv-cache-dtype",
        choices=BITS,
        default="auto",
        help="with --model; auto is what the model declares, or else 16 bits",
    )
    add(
        "--concurrency",
        metavar="N",
        help="how many requests may run at once (default: 1, or 16 for whole conversations; "
        "a recording has its own)",
    )
    add_reading_arguments(add)
    add(
        "--block-size",
        metavar="N",
        help=f"tokens in a block (default: the tokens per id, or {TOKEN_BLOCK_SIZE} for token "
        "ids and text; a hybrid model's is derived as vLLM does)",
    )
    add("--json", action="store_true", dest="as_json", help="print JSON, in tokens and bytes")
    add("--plot", metavar="FILE", type=Path, help="save a chart, as .png, .svg or .pdf")


def replay(**options: Any) -> int:
    try:
        _replay(**options)
        return 0
    except MemoryError:
        pass  # The error is raised below, once its traceback no longer keeps the trace alive.
    raise ValueError("out of memory. Replay a part of the trace, with --max-rows")


def _replay(
    trace: list[str],
    sizes: list[str] | None,
    host: list[str] | None,
    disk: list[str] | None,
    ranks: str | None,
    model: str | None,
    tokenizer: str | None,
    kv_cache_dtype: str,
    concurrency: str | None,
    sessions: str,
    max_rows: str | None,
    tokens_per_id: str | int,
    block_size: str | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    settings = reading_settings(max_rows, tokens_per_id)
    chosen = _count("--block-size", block_size, MAX_PROMPT_TOKENS)
    num_at_once = _count("--concurrency", concurrency, MAX_REQUESTS)
    num_ranks = _count("--ranks", ranks, MAX_RANKS)
    if plot is not None:
        require_chart(plot)
    sizing = Sizing(None if model is None else load_model(model), kv_cache_dtype, chosen)

    if not trace:
        requests = synthetic_trace(concurrency=num_at_once)
    else:
        hash_size = sizing.geometry(TOKEN_BLOCK_SIZE).hash_size
        requests = read_trace(
            trace,
            token_block_size=hash_size,
            tokenizer=tokenizer or model,
            concurrency=num_at_once,
            sessions=sessions,
            **settings,
        )
    if requests.recorded and (model or block_size):
        raise ValueError("a recording has its engine's layout. Drop --model and --block-size")
    recorded = requests.recorded
    geometry = recorded.geometry if recorded else sizing.geometry(requests.tokens_per_id)
    asked = {
        "--sizes": ",".join(sizes or ()),
        "--host": ",".join(host or ()),
        "--disk": ",".join(disk or ()),
    }
    pools = parse_pools(asked["--sizes"], geometry) if sizes else None
    hosts = parse_hosts(asked["--host"], geometry) if host else usual_hosts(geometry)
    lower = lower_tiers(hosts, parse_hosts(asked["--disk"] if disk else "0", geometry))
    prompts = hash_prompts(requests, geometry)
    pools = pools or (pools_around if recorded else usual_pools)(prompts, geometry)
    if len(tiers := [Tiers(pool, *below) for below in lower for pool in pools]) > MAX_POOLS:
        raise ValueError(
            f"{len(pools)} pools with {len(lower)} sizes of tiers each are more than {MAX_POOLS}"
        )
    num_recorded = recorded.num_ranks if recorded else 1
    node = Node(num_ranks or num_recorded, is_as_recorded=num_ranks in (None, num_recorded))
    with progress("Replaying", node.num_runs * len(tiers) * len(prompts)) as advance:
        result = sweep(prompts, geometry, tiers, advance, node)

    title = title_of(trace) if trace else "Synthetic workload"
    engine = _recorded_engine(requests, prompts, result)
    warnings = [*requests.warnings, *_of_other_hits(engine, result)]
    assumptions = [*requests.assumptions, *_of_answers(requests)]
    if not recorded:
        assumptions += sizing.assumptions(geometry)
    if geometry.block_bytes is not None:
        assumptions += [it for flag, text in asked.items() for it in units_understood(flag, text)]
    if result.has_host:
        assumptions.append(_OF_THE_HOST)
    if result.has_disk:
        assumptions.append(_OF_THE_DISK)
    if node.num_ranks > 1:
        assumptions.append(_OF_THE_RANKS.format(node.num_ranks))
    if as_json:
        more = {"recorded": engine and asdict(engine), "assumptions": assumptions}
        cautions = {"warnings": warnings, "left_out": requests.left_out}
        print(json.dumps(asdict(result) | more | cautions))
    else:
        print_report(result, title, engine, warnings, assumptions)
    if plot is not None:
        save_chart(result, title, plot)


def _count(flag: str, given: str | None, most: int) -> int | None:
    return None if given is None else whole_number(flag, given, 1, most)


def _recorded_engine(
    trace: Trace, prompts: list[TracePrompt], result: Sweep
) -> RecordedEngine | None:
    if trace.recorded is None:
        return None
    geometry, hit_tokens = trace.recorded.geometry, trace.recorded.hit_tokens
    num_blocks, eviction = geometry.template.num_blocks, geometry.template.eviction
    hit_rate = hit_tokens / trace.num_tokens
    tokens, on_host = map(geometry.tokens_in, (num_blocks, geometry.template.num_host_blocks))
    num_ranks, lost = trace.recorded.num_ranks, 0.0
    if num_ranks > 1:
        ranks = [prompt.rank for prompt in prompts]
        lost = result.max_hit_rate - max_hit_tokens(prompts, ranks, geometry) / trace.num_tokens
    return RecordedEngine(tokens, num_blocks, eviction, hit_rate, on_host, num_ranks, lost)


def _of_other_hits(engine: RecordedEngine | None, result: Sweep) -> list[str]:
    if engine is None or engine.hit_rate <= result.max_hit_rate:
        return []
    return [
        "The engine hit prefixes that no recorded request had computed, so replay's hit rates are "
        "too low. They came from a disk or a connector, from requests that had not ended, or in a "
        "recording of version 1 from before a reset."
    ]


def _of_answers(trace: Trace) -> list[str]:
    unknown = sum(row.num_known_tokens == row.request.num_tokens for row in trace.rows)
    if trace.recorded or not unknown:
        return []
    return [
        f"{unknown:,} of the answers are not in the trace, and so are never hit. They take room "
        "only where it has their lengths. A server hits more where its clients send answers back."
    ]
