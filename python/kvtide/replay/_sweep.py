"""Every policy at every pool size. The results' fields are the keys of `replay --json`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtide._disk_model import ModelledDisk
from kvtide.replay._balancers import Adaptive, AsRecorded, Balancer, OneRank, Stock
from kvtide.replay._engine import Engine, serve
from kvtide.replay._geometry import Geometry
from kvtide.replay._headroom import require_memory
from kvtide.replay._optimum import Optimum
from kvtide.replay._pools import PoolSize
from kvtide.replay._prompts import TracePrompt

POLICIES = ("lru", "adaptive")

# In one group, a request takes a block for each hash, and fewer than this many more.
_SPARE_BLOCKS = 4


class Tiers(NamedTuple):
    """The sizes of each rank's own tiers, and of the disk that all share."""

    device: PoolSize
    host: PoolSize
    disk: PoolSize


class Node(NamedTuple):
    num_ranks: int = 1
    is_as_recorded: bool = False
    """Whether these are the ranks that made the trace."""

    @property
    def placements(self) -> list[str]:
        """The ways to choose a rank that are compared."""
        recorded = ["recorded"] if self.is_as_recorded else []
        return [*recorded, "stock", "adaptive"] if self.num_ranks > 1 else []

    @property
    def num_runs(self) -> int:
        """The runs at each size: stock vLLM's, and kvtide's eviction under each placement."""
        return 1 + max(len(self.placements), 1)


_ONE_RANK = Node()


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
    disk_tokens: int
    disk_bytes: int | None
    disk_blocks: int
    requests_too_long: int
    lru: Outcome
    adaptive: Outcome
    optimum_hit_rate: float | None
    placements: dict[str, float]
    """With several ranks, the hit rate of adaptive eviction under each placement."""


@dataclass(frozen=True)
class Sweep:
    requests: int
    prompt_tokens: int
    block_size: int
    block_bytes: int | None
    groups: list[str]
    ranks: int
    max_hit_rate: float
    pools: list[Pool]

    @property
    def has_host(self) -> bool:
        return any(pool.host_blocks for pool in self.pools)

    @property
    def has_disk(self) -> bool:
        return any(pool.disk_blocks for pool in self.pools)


def sweep(
    prompts: Sequence[TracePrompt],
    geometry: Geometry,
    sizes: Sequence[Tiers],
    advance: Callable[[int], None],
    node: Node = _ONE_RANK,
) -> Sweep:
    """Replays a trace under each policy, for each size of the tiers.

    `advance` counts the requests replayed.
    """
    whole = Optimum(prompts, geometry.block_size, geometry.hash_size)
    return Sweep(
        requests=len(prompts),
        prompt_tokens=_num_tokens(prompts),
        block_size=geometry.block_size,
        block_bytes=geometry.block_bytes,
        groups=[group.kind.name for group in geometry.groups],
        ranks=node.num_ranks,
        max_hit_rate=whole.max_hit_tokens / _num_tokens(prompts),
        pools=[_Trial(prompts, geometry, tiers, node, whole, advance).pool() for tiers in sizes],
    )


def max_hit_tokens(prompts: Sequence[TracePrompt], ranks: Sequence[int], geometry: Geometry) -> int:
    """The tokens that would hit if the prompts went to these ranks, and those evicted nothing."""
    by_rank = defaultdict(list)
    for prompt, rank in zip(prompts, ranks, strict=True):
        by_rank[rank].append(prompt)
    units = geometry.block_size, geometry.hash_size
    return sum(Optimum(own, *units).max_hit_tokens for own in by_rank.values())


class _Trial:
    """The runs at one size of the tiers."""

    def __init__(
        self,
        prompts: Sequence[TracePrompt],
        geometry: Geometry,
        tiers: Tiers,
        node: Node,
        whole: Optimum,
        advance: Callable[[int], None],
    ) -> None:
        self._geometry, self._tiers, self._node, self._advance = geometry, tiers, node, advance
        self._total = _num_tokens(prompts)
        # A request can use every block but the null block.
        self._prompts = [
            prompt
            for prompt in prompts
            if geometry.blocks_held(prompt.final_length) < tiers.device.blocks
        ]
        self._num_refused = len(prompts) - len(self._prompts)
        units = geometry.block_size, geometry.hash_size
        self._optimum = Optimum(self._prompts, *units) if self._num_refused else whole

    def pool(self) -> Pool:
        geometry, (device, host, disk), num_ranks = (
            self._geometry,
            self._tiers,
            self._node.num_ranks,
        )
        lru, adaptive = self._outcome("lru", "stock"), self._outcome("adaptive", "adaptive")
        placements = {
            name: (adaptive if name == "adaptive" else self._outcome("adaptive", name)).hit_rate
            for name in self._node.placements
        }
        best = None
        if geometry.has_full_attention:
            num_blocks = num_ranks * (device.blocks - 1 + host.blocks) + disk.blocks
            num_tokens = geometry.tokens_in(num_blocks)
            best = self._optimum.hit_tokens(num_tokens // geometry.block_size) / self._total
        sizes = [(size.tokens, size.bytes, size.blocks) for size in self._tiers]
        return Pool(
            *sizes[0], *sizes[1], *sizes[2], self._num_refused, lru, adaptive, best, placements
        )

    def _outcome(self, policy: str, placement: str) -> Outcome:
        prompts, engines = self._prompts, self._engines(policy)
        self._advance(self._num_refused)
        balancer = self._balancer(placement) if len(engines) > 1 else OneRank()
        served = serve(engines, balancer, prompts, self._advance)
        num_hit = sum(request.num_hit for request in served)
        no_state, tails = (
            sum(engine.missed_tokens[cause] for engine in engines)
            for cause in ("state_missing", "unaligned_tail")
        )
        # The core's history is bounded, and counts a prefix that it has forgotten as never seen.
        # The optimum knows the whole trace, so the causes are worked out from it.
        seen = seen_there = self._optimum.max_hit_tokens
        # Every rank reads the disk, so with one a prefix is never only on another rank.
        if len(engines) > 1 and not self._tiers.disk.blocks:
            ranks = [request.rank for request in served]
            seen_there = max_hit_tokens(prompts, ranks, self._geometry)
        missed = {
            "never_seen": sum(prompt.length for prompt in prompts) - seen - tails,
            **({"other_rank": seen - seen_there} if self._node.num_ranks > 1 else {}),
            "evicted": seen_there - num_hit - no_state,
            "state_missing": no_state,
            "unaligned_tail": tails + sum(prompt.num_cut for prompt in prompts),
            "too_long": self._total - _num_tokens(prompts),
        }
        return Outcome(num_hit / self._total, num_hit, missed)

    def _engines(self, policy: str) -> list[Engine]:
        geometry, prompts, num_ranks = self._geometry, self._prompts, self._node.num_ranks
        device, host, disk = (size.blocks for size in self._tiers)
        if policy == "lru":
            # vLLM's offloading copies all that the device has, so the larger tier decides.
            device, host = max(device, host), 0
            if disk:
                device, disk, num_ranks = max(num_ranks * device, disk), 0, 1
        # Blocks that the trace could never fill would only cost this process memory.
        spare = len(geometry.groups) * _SPARE_BLOCKS + geometry.blocks_held(0)
        fillable = 1 + sum(len(geometry.groups) * len(prompt.hashes) + spare for prompt in prompts)
        device, host = min(device, fillable), min(host, fillable)
        require_memory(prompts, geometry, device + host, num_ranks)
        shared = ModelledDisk(disk) if disk else None
        return [Engine(geometry, device, policy, host, shared) for _ in range(num_ranks)]

    def _balancer(self, placement: str) -> Balancer:
        if placement == "recorded":
            return AsRecorded()
        if placement == "stock":
            return Stock(self._node.num_ranks)
        device, host, disk = (size.tokens for size in self._tiers)
        return Adaptive(self._node.num_ranks, (device, host, disk), self._geometry.hash_size)


def _num_tokens(prompts: Sequence[TracePrompt]) -> int:
    return sum(prompt.length + prompt.num_cut for prompt in prompts)
