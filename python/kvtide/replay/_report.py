"""A replay's results as text."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvtide._sizes import format_size, format_tokens
from kvtide._tables import print_table
from kvtide.replay._sweep import POLICIES, Pool, Sweep

_USUAL_CAUSES = ("never_seen", "evicted", "unaligned_tail")
_WIDTH = 100


@dataclass(frozen=True)
class RecordedEngine:
    """The engine that made a recording. The fields are keys of `replay --json`."""

    tokens: int
    blocks: int
    eviction: str
    hit_rate: float
    host_tokens: int
    ranks: int
    other_rank_rate: float
    """The share of the prompt tokens that only another rank had computed before."""


def print_report(
    result: Sweep,
    title: str,
    recorded: RecordedEngine | None,
    warnings: Sequence[str],
    assumptions: Sequence[str],
) -> None:
    for sentence in warnings:
        print(textwrap.fill(sentence, _WIDTH), end="\n\n")
    tokens = format_tokens(result.prompt_tokens)
    print(f"{title}: {result.requests:,} requests, {tokens} prompt tokens")
    blocks = f"Blocks of {result.block_size:,} tokens"
    if result.block_bytes is not None:
        groups = ", ".join(f"{count} {kind}" for kind, count in Counter(result.groups).items())
        blocks += f" and {format_size(result.block_bytes)}. Groups of layers: {groups}"
    print(blocks)
    if recorded is not None:
        host = f", a host tier of {format_tokens(recorded.host_tokens)}"
        who = (
            f"The {recorded.ranks} engines themselves"
            if recorded.ranks > 1
            else "The engine itself"
        )
        print(
            f"{who} hit {recorded.hit_rate:.1%}, with a pool of "
            f"{format_tokens(recorded.tokens)} tokens{host if recorded.host_tokens else ''} "
            f"and {recorded.eviction} eviction."
        )
        if recorded.ranks > 1:
            print(
                f"Placement lost {recorded.other_rank_rate:.1%} of the prompt tokens, which only "
                "another rank had computed."
            )
    _print_hit_rates(result)
    if result.ranks > 1:
        _print_placements(result)
    _print_misses(result)
    print("\nAssumed")
    for sentence in assumptions:
        print(textwrap.fill(sentence, _WIDTH, initial_indent="- ", subsequent_indent="  "))


def _print_hit_rates(result: Sweep) -> None:
    print(
        f"\nHit rate. LRU is stock vLLM. If every prefix that the trace repeats hit, it would be "
        f"{result.max_hit_rate:.1%}."
    )
    rows = [[*_pool_headings(result), "LRU", "ADAPTIVE", "OPTIMUM"]]
    for pool in result.pools:
        rates = [pool.lru.hit_rate, pool.adaptive.hit_rate, pool.optimum_hit_rate]
        shares = ["-" if rate is None else f"{rate:.1%}" for rate in rates]
        rows.append(_pool_cells(result, pool) + shares)
    print_table(rows, "right")


def _print_placements(result: Sweep) -> None:
    names = list(result.pools[0].placements)
    print(
        f"\nHit rate on {result.ranks} ranks with adaptive eviction, by placement. "
        f"GAIN is that of adaptive over {names[0]}."
    )
    rows = [[*_pool_headings(result), *map(str.upper, names), "GAIN"]]
    for pool in result.pools:
        gain = pool.placements["adaptive"] - pool.placements[names[0]]
        shares = [f"{rate:.1%}" for rate in pool.placements.values()]
        rows.append([*_pool_cells(result, pool), *shares, f"{gain:+z.1%}"])
    print_table(rows, "right")


def _print_misses(result: Sweep) -> None:
    print("\nMisses by cause, as shares of the prompt tokens")
    runs = [(pool, policy) for pool in result.pools for policy in POLICIES]
    misses = [getattr(pool, policy).missed_tokens for pool, policy in runs]
    shown = {*_USUAL_CAUSES, *(cause for missed in misses for cause in missed if missed[cause])}
    causes = [cause for cause in misses[0] if cause in shown]
    headings = [cause.replace("_", " ").upper() for cause in causes]
    rows = [[*_pool_headings(result), "POLICY", *headings]]
    for (pool, policy), missed in zip(runs, misses, strict=True):
        shares = [f"{missed[cause] / result.prompt_tokens:.1%}" for cause in causes]
        rows.append([*_pool_cells(result, pool), policy, *shares])
    print_table(rows, "right")
    if any(pool.requests_too_long for pool in result.pools):
        print("\nTOO LONG: requests that do not fit the pool, which vLLM could not serve at all.")


def _pool_headings(result: Sweep) -> list[str]:
    memory = [] if result.block_bytes is None else ["MEMORY"]
    host = ["HOST", *memory] if result.has_host else []
    disk = ["DISK", *(["SPACE"] if memory else [])] if result.has_disk else []
    return ["POOL", *memory, *host, *disk]


def _pool_cells(result: Sweep, pool: Pool) -> list[str]:
    on_host = _size_cells(pool.host_tokens, pool.host_bytes) if result.has_host else []
    on_disk = _size_cells(pool.disk_tokens, pool.disk_bytes) if result.has_disk else []
    return _size_cells(pool.tokens, pool.bytes) + on_host + on_disk


def _size_cells(num_tokens: int, num_bytes: int | None) -> list[str]:
    return [format_tokens(num_tokens), *([] if num_bytes is None else [format_size(num_bytes)])]
