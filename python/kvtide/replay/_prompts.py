"""A trace's requests as an engine would hash them."""

from typing import NamedTuple

from kvtide.replay._geometry import Geometry
from kvtide.replay._trace import MAX_BLOCKS, Request, Trace, digest


class TracePrompt(NamedTuple):
    length: int
    hashes: list[bytes]
    """The hash of each full block."""
    num_cut: int = 0
    """The number of tokens after `length`, which are not replayed."""


def hash_prompts(trace: Trace, geometry: Geometry) -> list[TracePrompt]:
    unit, block_size = trace.tokens_per_id, geometry.block_size
    if (num_blocks := trace.num_tokens // block_size) > MAX_BLOCKS:
        raise ValueError(
            f"the trace has {num_blocks:,} blocks of {block_size} tokens, and the limit is "
            f"{MAX_BLOCKS:,}. Choose a larger --block-size, or replay a part of it"
        )
    # A state or a window is kept at a prompt's last boundary. If that lay inside a partly filled
    # id, no next turn would ever match it, though in the real traffic one did.
    cuts_tails = not geometry.is_dense and block_size % unit != 0
    inside: dict[bytes, bytes] = {}

    def hash_at(request: Request, end: int) -> bytes:
        prefix = request.prefixes[(end - 1) // unit]
        if end % unit == 0:
            return prefix
        # The number goes first, since after the prefix it would read as the next id.
        found = digest(b"%d tokens of %b" % (end, prefix))
        return inside.setdefault(found, found)

    prompts = []
    for request in trace.requests:
        length = request.num_tokens
        if cuts_tails:
            length = min(length, length // unit * unit + 1)
        if block_size % unit == 0:
            stride = block_size // unit
            hashes = request.prefixes[stride - 1 : length // unit : stride]
        else:
            hashes = [hash_at(request, end) for end in range(block_size, length + 1, block_size)]
        prompts.append(TracePrompt(length, hashes, request.num_tokens - length))
    return prompts
