"""A paged KV cache with prefix sharing. Needs neither torch nor vLLM.

The vLLM backend is in `kvtide.vllm`. Only the names in each `__all__` are public.
"""

from kvtide._errors import (
    BlocksInUseError,
    IntegrityError,
    InvalidArgumentError,
    InvalidBlockError,
    KvtideError,
    OutOfBlocksError,
    PrefixNotCachedError,
    UnknownRequestError,
)
from kvtide._native import BlockPool, Remap, __version__, aligned_split, hash_blocks

__all__ = [
    "BlockPool",
    "BlocksInUseError",
    "IntegrityError",
    "InvalidArgumentError",
    "InvalidBlockError",
    "KvtideError",
    "OutOfBlocksError",
    "PrefixNotCachedError",
    "Remap",
    "UnknownRequestError",
    "__version__",
    "aligned_split",
    "hash_blocks",
]
