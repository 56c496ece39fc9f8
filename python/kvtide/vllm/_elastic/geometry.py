"""Where an extent's bytes lie in a worker's KV buffer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from vllm.utils.math_utils import cdiv

# Where blocks do not divide pages, an extent this long wastes at most a fifth of what it maps.
_PAGES_IN_A_RAGGED_RUN = 4


@dataclass(frozen=True)
class Geometry:
    page_size: int
    num_blocks: int
    layers: tuple[tuple[int, int], ...]
    """Each layer's offset, and its bytes for one block."""

    @property
    def block_bytes(self) -> int:
        return sum(stride for _, stride in self.layers)

    def ranges(self, extent: int, extent_size: int) -> list[tuple[int, int]]:
        """An offset and a length in each layer."""
        first = extent * extent_size
        count = min(extent_size, self.num_blocks - first)
        return [(offset + first * stride, count * stride) for offset, stride in self.layers]

    def most_bytes(self, extent_size: int) -> int:
        """What mapping an extent costs if it shares no page with another."""
        page, num_pages = self.page_size, 0
        for offset, stride in self.layers:
            is_aligned = offset % page == 0 and extent_size * stride % page == 0
            num_pages += cdiv(extent_size * stride, page) + (not is_aligned)
        return num_pages * page

    def bytes_to_guarantee(self, num_extents: int, extent_size: int) -> int:
        """Enough for any `num_extents` extents, wherever they lie."""
        return min(num_extents * self.most_bytes(extent_size), self.most_bytes(self.num_blocks))


def choose_extent_size(geometries: Iterable[Geometry]) -> int:
    """The fewest blocks that fill whole pages in the largest layer, unless that takes very many."""
    stride, page = max((stride, it.page_size) for it in geometries for _, stride in it.layers)
    return min(math.lcm(stride, page) // stride, cdiv(_PAGES_IN_A_RAGGED_RUN * page, stride))
