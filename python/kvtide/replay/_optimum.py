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
    def __init__(self, prompts: Sequence[TracePrompt], block_size: int, hash_size: int) -> None:
        stride = block_size // hash_size
        self._block_size = block_size
        # For each request: the requests that next hit its blocks, and how many blocks each hits.
        self._heirs: list[list[tuple[int, int]]] = []
        next_hit: dict[bytes, int | None] = {}
        for number, prompt in reversed(list(enumerate(prompts))):
            blocks = prompt.hashes[stride - 1 :: stride]
            runs = groupby(map(next_hit.get, blocks))
            self._heirs.append([(heir, len(list(run))) for heir, run in runs if heir is not None])
            # A prompt's last token and its answer are always computed, so their blocks are new.
            num_reusable = (prompt.length - 1) // block_size
            next_hit.update(dict.fromkeys(blocks[:num_reusable], number))
            next_hit.update(dict.fromkeys(blocks[num_reusable:]))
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
