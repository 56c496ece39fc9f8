"""The most hits that a pool of full-attention blocks could give, if the future were known.

This is Belady's rule: drop the block whose next use is furthest off, tails before heads. The
blocks that wait for one request then always form a prefix of it, so only their number matters.
As is usual, a block that is not worth keeping takes no room, not even while its request runs.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import groupby

from kvtide.replay._prompts import TracePrompt


class Optimum:
    def __init__(self, prompts: Sequence[TracePrompt], block_size: int) -> None:
        self._block_size = block_size
        # For each request: which requests next hit its blocks, and how many of them.
        self._heirs: list[list[tuple[int, int]]] = []
        next_hit: dict[bytes, int | None] = {}
        for number, prompt in reversed(list(enumerate(prompts))):
            runs = groupby(map(next_hit.get, prompt.hashes))
            self._heirs.append([(heir, len(list(run))) for heir, run in runs if heir is not None])
            next_hit.update(dict.fromkeys(prompt.hashes, number))
            # The last token is always computed, and so the block that ends with it is made anew.
            if prompt.length % block_size == 0:
                next_hit[prompt.hashes[-1]] = None
        self._heirs.reverse()

    @property
    def max_hit_tokens(self) -> int:
        return sum(count for heirs in self._heirs for _, count in heirs) * self._block_size

    def hit_tokens(self, num_blocks: int) -> int:
        kept = [0] * len(self._heirs)
        furthest_first: list[int] = []
        num_kept = 0
        for number, heirs in enumerate(self._heirs):
            num_kept -= kept[number]
            for heir, count in heirs:
                if not kept[heir]:
                    heappush(furthest_first, -heir)
                kept[heir] += count
                num_kept += count
            while num_kept > num_blocks:
                victim = -furthest_first[0]
                num_dropped = min(num_kept - num_blocks, kept[victim])
                kept[victim] -= num_dropped
                num_kept -= num_dropped
                if not kept[victim]:
                    heappop(furthest_first)
        return sum(kept) * self._block_size
