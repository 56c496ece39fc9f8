"""A trace's requests as an engine would hash them."""

from typing import NamedTuple

from kvtide.replay._geometry import Geometry
from kvtide.replay._requests import MAX_BLOCKS, Request, Span, Trace, digest


class TracePrompt(NamedTuple):
    length: int
    hashes: list[bytes]
    """The hashes of the prompt and its answer, as far as they are computed."""
    num_cut: int = 0
    """The number of the prompt's tokens after `length`, which are not replayed."""
    num_decoded: int = 0
    """The number of the answer's tokens that are computed, which is all but its last."""
    span: Span = Span()
    rank: int = 0
    arrival_seconds: float = 0
    """Its arrival on a real clock, for the rules that depend on one."""

    @property
    def final_length(self) -> int:
        return self.length + self.num_decoded


def hash_prompts(trace: Trace, geometry: Geometry) -> list[TracePrompt]:
    unit, size = trace.tokens_per_id, geometry.hash_size
    num_blocks = sum((it.num_tokens + it.num_output_tokens) // size for it in trace.requests)
    if num_blocks > MAX_BLOCKS:
        raise ValueError(
            f"the trace has {num_blocks:,} blocks of {size} tokens, and the limit is "
            f"{MAX_BLOCKS:,}. Choose a larger --block-size, or replay a part of it"
        )
    # A state or a window is kept at a prompt's last boundary. If that lay inside a partly filled
    # id, no next turn would ever match it, though in the real traffic one did.
    cuts_tails = not geometry.is_dense and geometry.block_size % unit != 0
    inside: dict[bytes, bytes] = {}

    def hash_at(request: Request, end: int) -> bytes:
        prefix = request.prefixes[(end - 1) // unit]
        if end % unit == 0:
            return prefix
        # `end` goes first, or the digest could equal that of the prefix followed by an id.
        found = digest(b"%d tokens of %b" % (end, prefix))
        return inside.setdefault(found, found)

    prompts = []
    for number, (request, num_known, span, rank) in enumerate(trace.rows):
        length, num_decoded = request.num_tokens, max(request.num_output_tokens - 1, 0)
        if cuts_tails and num_known == length:
            length = num_known = min(length, length // unit * unit + 1)
        elif not request.num_output_tokens and num_known + unit <= length:
            # A recording has no ids for the part of an aborted prompt that was never computed.
            length = num_known + 1
        num_known = min(num_known, length + num_decoded)
        if size % unit == 0:
            hashes = request.prefixes[size // unit - 1 : num_known // unit : size // unit]
        else:
            hashes = [hash_at(request, end) for end in range(size, num_known + 1, size)]
        # An answer that the trace does not have takes its room, and is never hit.
        unknown = range(len(hashes), (length + num_decoded) // size)
        hashes += [digest(b"block %d of answer %d" % (it, number)) for it in unknown]
        seconds = trace.arrivals[number] if trace.arrivals else span.arrival * trace.span_seconds
        num_cut = request.num_tokens - length
        prompts.append(TracePrompt(length, hashes, num_cut, num_decoded, span, rank, seconds))
    return prompts
