"""Every policy at every pool size. The results' fields are the keys of `replay --json`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._headroom import require_memory
from kvtide.replay._optimum import Optimum
from kvtide.replay._pools import PoolSize
from kvtide.replay._prompts import TracePrompt

POLICIES = ("lru", "adaptive")

# In one group, a request takes a block for each hash, and fewer than this many more.
_SPARE_BLOCKS = 4


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    hit_tokens: int
    missed_tokens: dict[str, int]


@dataclass(frozen=True)
class Pool:
    tokens: int
    bytes: int | None
    blocks: int
    host_tokens: int
    host_bytes: int | None
    host_blocks: int
    requests_too_long: int
    lru: Outcome
    adaptive: Outcome
    optimum_hit_rate: float | None


@dataclass(frozen=True)
class Sweep:
    requests: int
    prompt_tokens: int
    block_size: int
    block_bytes: int | None
    groups: list[str]
    max_hit_rate: float
    pools: list[Pool]

    @property
    def has_host(self) -> bool:
        return any(pool.host_blocks for pool in self.pools)


def sweep(
    prompts: Sequence[TracePrompt],
    geometry: Geometry,
    sizes: Sequence[tuple[PoolSize, PoolSize]],
    advance: Callable[[int], None],
) -> Sweep:
    """Replays a trace under each policy, for each pair of a pool and a host tier.

    `advance` counts the requests replayed.
    """
    units = geometry.block_size, geometry.hash_size
    total, whole = _num_tokens(prompts), Optimum(prompts, *units)
    needs = [geometry.blocks_held(prompt.final_length) for prompt in prompts]

    def try_pool(size: PoolSize, host: PoolSize) -> Pool:
        num_usable = size.blocks - 1  # The optimum can use every block but the null block.
        served = [it for it, need in zip(prompts, needs, strict=True) if need <= num_usable]
        num_refused = len(prompts) - len(served)
        optimum = Optimum(served, *units) if num_refused else whole

        def try_policy(policy: str) -> Outcome:
            advance(num_refused)
            tiers = size.blocks, host.blocks
            if policy == "lru":
                # vLLM's offloading copies all that the device has, so the larger tier decides.
                tiers = max(tiers), 0
            num_hit, counted = _run(served, geometry, tiers, policy, advance)
            # The core's history is bounded, and counts a prefix that it has forgotten as never
            # seen. The optimum knows the whole trace, so the causes are worked out from it.
            seen, tails = optimum.max_hit_tokens, counted["unaligned_tail"]
            missed = {
                "never_seen": sum(prompt.length for prompt in served) - seen - tails,
                "evicted": seen - num_hit - counted["state_missing"],
                "state_missing": counted["state_missing"],
                "unaligned_tail": tails + sum(prompt.num_cut for prompt in served),
                "too_long": total - _num_tokens(served),
            }
            return Outcome(num_hit / total, num_hit, missed)

        lru, adaptive = map(try_policy, POLICIES)
        best = None
        if geometry.has_full_attention:
            num_tokens = geometry.tokens_in(num_usable + host.blocks)
            best = optimum.hit_tokens(num_tokens // geometry.block_size) / total
        on_device = size.tokens, size.bytes, size.blocks
        on_host = host.tokens, host.bytes, host.blocks
        return Pool(*on_device, *on_host, num_refused, lru, adaptive, best)

    return Sweep(
        requests=len(prompts),
        prompt_tokens=total,
        block_size=geometry.block_size,
        block_bytes=geometry.block_bytes,
        groups=[group.kind.name for group in geometry.groups],
        max_hit_rate=whole.max_hit_tokens / total,
        pools=[try_pool(*pair) for pair in sizes],
    )


def _run(
    prompts: Sequence[TracePrompt],
    geometry: Geometry,
    tiers: tuple[int, int],
    policy: str,
    advance: Callable[[int], None],
) -> tuple[int, dict[str, int]]:
    """The tokens that hit, and the core's count of the others. `tiers` are numbers of blocks."""
    # Blocks that the trace could never fill would only cost this process memory.
    spare = len(geometry.groups) * _SPARE_BLOCKS + geometry.blocks_held(0)
    fillable = 1 + sum(len(geometry.groups) * len(it.hashes) + spare for it in prompts)
    num_blocks, num_host_blocks = (min(it, fillable) for it in tiers)
    require_memory(prompts, geometry, num_blocks + num_host_blocks)
    engine = Engine(geometry, num_blocks, policy, num_host_blocks)
    return sum(engine.serve(prompts, advance)), engine.missed_tokens


def _num_tokens(prompts: Sequence[TracePrompt]) -> int:
    return sum(prompt.length + prompt.num_cut for prompt in prompts)
