"""The pool sizes to try."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvtide._sizes import parse_bytes, parse_tokens
from kvtide.replay._geometry import Geometry
from kvtide.replay._optimum import Optimum
from kvtide.replay._prompts import TracePrompt

MAX_POOLS = 64
# The smallest pool has the null block and one more. The largest is the core's limit.
MIN_POOL_BLOCKS, MAX_POOL_BLOCKS = 2, 1 << 26

_NUM_USUAL_POOLS = 8
# A real policy needs several times the memory in which the optimum gets every hit.
_DOUBLINGS_PAST_THE_OPTIMUM = 3
_SCALES = (0.25, 0.5, 1, 2, 4, 8)
_SEPARATOR = re.compile(r"[,;]|\s(?=[\d.])")


class PoolSize(NamedTuple):
    """A pool's size as it was asked for, in tokens or bytes, and the blocks that fit in it."""

    blocks: int
    tokens: int
    bytes: int | None


def parse_pools(text: str, geometry: Geometry) -> list[PoolSize]:
    """Reads a list like `500k,1M,24GiB`."""
    return sorted({_parse(size, geometry) for size in _checked_split(text)})


def parse_hosts(text: str, geometry: Geometry) -> list[PoolSize]:
    """Reads a list of sizes for a tier below the pool, in which 0 stands for none."""
    sizes, none = _checked_split(text), _of_tokens(0, geometry)
    return sorted({none if size == "0" else _parse(size, geometry) for size in sizes})


def lower_tiers(
    hosts: Sequence[PoolSize], disks: Sequence[PoolSize]
) -> list[tuple[PoolSize, PoolSize]]:
    """Each host tier with each disk. Blocks reach a disk through the host, so it needs one."""
    if any(disk.blocks for disk in disks) and not any(host.blocks for host in hosts):
        raise ValueError("--disk needs a host tier. Give its size with --host")
    return [(host, disk) for disk in disks for host in hosts if host.blocks or not disk.blocks]


def _checked_split(text: str) -> list[str]:
    if re.search(r"\d[,\s]0\d\d", text):
        raise ValueError(f"commas and spaces part the sizes in {text!r}: write 1M for 1,000,000")
    if not 1 <= len(sizes := _split(text)) <= MAX_POOLS:
        raise ValueError(f"give from 1 to {MAX_POOLS} sizes, like 500k,1M,2M")
    return sizes


def units_understood(flag: str, text: str) -> list[str]:
    """Says how sizes like `48M` were read: as tokens here, but as bytes elsewhere in kvtide."""
    read = [f"{size} is {_understood(size)}" for size in _split(text) if size[-1] in "kKmMgGtT"]
    return [f"In {flag}, {', '.join(read)}. For bytes, write MiB or GiB."] if read else []


def _understood(size: str) -> str:
    num_tokens = parse_tokens(size)
    return f"{_parse_bytes(size):,} bytes" if num_tokens is None else f"{num_tokens:,} tokens"


def _split(text: str) -> list[str]:
    return [size.strip() for size in _SEPARATOR.split(text) if size.strip()]


def usual_pools(prompts: Sequence[TracePrompt], geometry: Geometry) -> list[PoolSize]:
    """The default sizes: they fit the longest prompt, and double until more memory is no use."""
    if geometry.block_bytes is None:
        rounds = [1000**power << bit for power in range(1, 6) for bit in range(10)]
        sizes = [_of_tokens(num_tokens, geometry) for num_tokens in rounds]
    else:
        sizes = [_of_bytes(1 << bit, geometry.block_bytes, geometry) for bit in range(128)]
    sizes = [size for size in sizes if size.blocks <= MAX_POOL_BLOCKS]
    longest = geometry.blocks_held(max(prompt.final_length for prompt in prompts))
    optimum = Optimum(prompts, geometry.block_size, geometry.hash_size)
    chosen, num_ample = [], 0
    for size in [size for size in sizes if size.blocks > longest] or sizes[-1:]:
        chosen.append(size)
        best = optimum.hit_tokens(size.tokens // geometry.block_size)
        num_ample += best == optimum.max_hit_tokens
        if num_ample > _DOUBLINGS_PAST_THE_OPTIMUM:
            break
    return chosen[-_NUM_USUAL_POOLS:]


def pools_around(prompts: Sequence[TracePrompt], geometry: Geometry) -> list[PoolSize]:
    """The default sizes for a recording: the engine's own, with smaller and larger ones."""
    own = geometry.template.num_blocks
    longest = geometry.blocks_held(max(prompt.final_length for prompt in prompts))
    scaled = {int(own * scale) for scale in _SCALES}
    return [
        _of_blocks(it, geometry)
        for it in sorted(scaled)
        if (longest < it or it == own) and it <= MAX_POOL_BLOCKS
    ]


def usual_hosts(geometry: Geometry) -> list[PoolSize]:
    """The default host tiers: none, and that of the engine that made a recording."""
    return [_of_blocks(it, geometry) for it in sorted({0, geometry.template.num_host_blocks})]


def _parse(text: str, geometry: Geometry) -> PoolSize:
    if (num_tokens := parse_tokens(text)) is not None:
        size = _of_tokens(num_tokens, geometry)
    else:
        num_bytes = _parse_bytes(text)
        if geometry.block_bytes is None:
            raise ValueError(f"{text!r} is in bytes, which needs --model. Or give tokens, like 1M")
        size = _of_bytes(num_bytes, geometry.block_bytes, geometry)
    if not MIN_POOL_BLOCKS <= size.blocks <= MAX_POOL_BLOCKS:
        raise ValueError(
            f"{text!r} is {size.blocks:,} blocks of {geometry.block_size} tokens, as it means "
            f"{_understood(text)}, and a pool has from {MIN_POOL_BLOCKS} to {MAX_POOL_BLOCKS:,}"
        )
    return size


def _parse_bytes(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a pool size: write one like 500k, 1M or 24GiB") from None


def _of_blocks(num_blocks: int, geometry: Geometry) -> PoolSize:
    num_bytes = geometry.block_bytes and geometry.block_bytes * num_blocks
    return PoolSize(num_blocks, geometry.tokens_in(num_blocks), num_bytes)


def _of_tokens(num_tokens: int, geometry: Geometry) -> PoolSize:
    return _of_blocks(geometry.blocks_for(num_tokens), geometry)._replace(tokens=num_tokens)


def _of_bytes(num_bytes: int, block_bytes: int, geometry: Geometry) -> PoolSize:
    return _of_blocks(num_bytes // block_bytes, geometry)._replace(bytes=num_bytes)
