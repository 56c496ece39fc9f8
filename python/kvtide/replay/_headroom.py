"""A check that a run will have its memory, since the core aborts if an allocation fails."""

import mmap
from collections.abc import Sequence

from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import TracePrompt

# These are generous bounds, each with room for a table to double.
_FIXED_BYTES = 16 << 20
_BYTES_PER_REQUEST = 1024
_BYTES_PER_BLOCK = 256
_BYTES_PER_NODE, _BYTES_PER_NODE_AND_GROUP = 160, 24
_BYTES_PER_TOUCHED_HASH = 384
# The history has an index that covers 32 pools.
_HISTORY_BYTES_PER_TOKEN, _MAX_HISTORY_BYTES = 2, 2 << 30


def require_memory(
    prompts: Sequence[TracePrompt], geometry: Geometry, num_blocks: int, num_ranks: int
) -> None:
    """Raises `MemoryError` unless the most that the run could take can be mapped."""
    lengths, num_groups = [len(it.hashes) for it in prompts], len(geometry.groups)
    num_tokens = num_blocks * max(group.block_size for group in geometry.groups)
    # The prefix tree has a node for each hash up to a cached block, which for a window is many.
    num_nodes = sum(lengths)
    if geometry.has_full_attention:
        num_nodes = min(num_nodes, num_ranks * num_tokens // geometry.hash_size)
    for_each_rank = (
        num_blocks * _BYTES_PER_BLOCK
        + max(lengths, default=0) * num_groups * _BYTES_PER_TOUCHED_HASH
        + min(num_tokens * _HISTORY_BYTES_PER_TOKEN, _MAX_HISTORY_BYTES)
    )
    num_bytes = (
        _FIXED_BYTES
        + len(prompts) * _BYTES_PER_REQUEST
        + num_nodes * (_BYTES_PER_NODE + num_groups * _BYTES_PER_NODE_AND_GROUP)
        + num_ranks * for_each_rank
    )
    try:
        mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        raise MemoryError from None
