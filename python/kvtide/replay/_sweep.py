"""Every policy at every pool size. The results' fields are the keys of `replay --json`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvtide.replay._engine import Engine
from kvtide.replay._geometry import Geometry
from kvtide.replay._optimum import Optimum
from kvtide.replay._pools import PoolSize
from kvtide.replay._prompts import TracePrompt

POLICIES = ("lru", "adaptive")

# This exceeds the blocks that a request takes in one group, besides one for each hash.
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


def sweep(
    prompts: Sequence[TracePrompt],
    geometry: Geometry,
    sizes: Sequence[PoolSize],
    advance: Callable[[int], None],
) -> Sweep:
    """Replays a trace under each policy in each pool. `advance` counts the requests replayed."""
    total, whole = _num_tokens(prompts), Optimum(prompts, geometry.block_size)
    needs = [geometry.blocks_held(prompt.length) for prompt in prompts]

    def try_pool(size: PoolSize) -> Pool:
        num_usable = size.blocks - 1  # The optimum can use every block but the null block.
        served = [it for it, need in zip(prompts, needs, strict=True) if need <= num_usable]
        num_refused = len(prompts) - len(served)
        optimum = Optimum(served, geometry.block_size) if num_refused else whole

        def try_policy(policy: str) -> Outcome:
            advance(num_refused)
            num_hit, counted = _run(served, geometry, size.blocks, policy, advance)
            # The core's history is bounded, and takes what it has forgotten for never seen.
            # Here the whole past is known.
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
        if geometry.num_full_groups:
            best = optimum.hit_tokens(num_usable // geometry.num_full_groups) / total
        return Pool(size.tokens, size.bytes, size.blocks, num_refused, lru, adaptive, best)

    return Sweep(
        requests=len(prompts),
        prompt_tokens=total,
        block_size=geometry.block_size,
        block_bytes=geometry.block_bytes,
        groups=[group.kind.name for group in geometry.groups],
        max_hit_rate=whole.max_hit_tokens / total,
        pools=[try_pool(size) for size in sizes],
    )


def _run(
    prompts: Sequence[TracePrompt],
    geometry: Geometry,
    num_blocks: int,
    policy: str,
    advance: Callable[[int], None],
) -> tuple[int, dict[str, int]]:
    """The tokens that hit, and the core's count of the others."""
    # Blocks that the trace could never fill would only cost this process memory.
    fillable = 1 + len(geometry.groups) * sum(len(it.hashes) + _SPARE_BLOCKS for it in prompts)
    engine, num_hit = Engine(geometry.layout(min(num_blocks, fillable), policy)), 0
    for prompt in prompts:
        num_hit += engine.prefill(prompt)
        advance(1)
    return num_hit, engine.missed_tokens


def _num_tokens(prompts: Sequence[TracePrompt]) -> int:
    return sum(prompt.length + prompt.num_cut for prompt in prompts)
