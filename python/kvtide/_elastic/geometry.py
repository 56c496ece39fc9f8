"""Where an extent's bytes lie in a worker's KV buffer."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from kvtide._sizes import cdiv

# Where blocks do not divide pages, an extent this long wastes at most a fifth of what it maps.
_MAX_PAGES_PER_SEGMENT = 4
# Each extent costs a command and a wait for the device, so one of a single page would be slow.
# A block-outermost layout's extent has at least this many pages, like that of a 32-layer model.
_PAGES_IN_A_PACKED_EXTENT = 32

Ranges = list[tuple[int, int]]
"""Parts of a buffer, each as an offset and a length in bytes."""


@dataclass(frozen=True)
class BufferGeometry:
    page_size: int
    num_blocks: int
    segments: tuple[tuple[int, int], ...]
    """Each of vLLM's segments: its offset, and its bytes for one block.

    A segment is usually a layer. Under LHBNC it is one head, and a block-outermost layout has one.
    """
    min_blocks: int = 1
    """The leading blocks that stay mapped. A block-outermost layout's kernels read past block 0."""

    @property
    def block_bytes(self) -> int:
        return sum(stride for _, stride in self.segments)

    def ranges(self, extent: int, extent_size: int) -> Ranges:
        """An extent's offset and length in each segment."""
        first = extent * extent_size
        count = min(extent_size, self.num_blocks - first)
        return [(offset + first * stride, count * stride) for offset, stride in self.segments]

    def most_bytes(self, extent_size: int) -> int:
        """The bytes that mapping an extent takes if it shares no page with another."""
        page, num_pages = self.page_size, 0
        for offset, stride in self.segments:
            is_aligned = offset % page == 0 and extent_size * stride % page == 0
            num_pages += cdiv(extent_size * stride, page) + (not is_aligned)
        return num_pages * page

    def leading_bytes(self, num_blocks: int) -> int:
        """The bytes that are enough for the first `num_blocks` blocks."""
        page, count = self.page_size, min(num_blocks, self.num_blocks)
        return page * sum(
            cdiv(start % page + count * stride, page) for start, stride in self.segments
        )

    def extents_within(self, num_bytes: int, extent_size: int) -> int:
        """The most leading extents that fit in this many bytes."""
        ends = range(extent_size, self.num_blocks + extent_size, extent_size)
        return bisect_right(ends, num_bytes, key=self.leading_bytes)


def choose_extent_size(geometries: Iterable[BufferGeometry]) -> int:
    """The fewest blocks that fill whole pages in the largest segment, unless that takes very many.

    A block-outermost layout takes a multiple of that. The first extent, which is always mapped,
    then holds its `min_blocks`.
    """
    ranks = list(geometries)
    stride, page = max((stride, it.page_size) for it in ranks for _, stride in it.segments)
    size = min(math.lcm(stride, page) // stride, cdiv(_MAX_PAGES_PER_SEGMENT * page, stride))
    if (min_blocks := max(it.min_blocks for it in ranks)) > 1:
        size *= cdiv(max(min_blocks, cdiv(_PAGES_IN_A_PACKED_EXTENT * page, stride)), size)
    return size
