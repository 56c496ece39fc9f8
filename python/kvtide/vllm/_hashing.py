"""A request hasher that gives vLLM's bytes, computing in Rust the blocks that it can."""

from collections.abc import Callable
from typing import Any, cast

from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request
from vllm.v1.token_buffer import token_slice

from kvtide._native import MAX_HASHED_TOKENS, hash_blocks

logger = init_logger("vllm.kvtide")

# A hasher returns the hashes of the full blocks that `request.block_hashes` does not cover yet.
RequestHasher = Callable[[Request], list[bytes]]

_RUST_ALGORITHMS = ("sha256", "sha256_cbor")

# These tokens lie on both sides of each point where pickle or CBOR widens an integer.
_PROBE_TOKENS = [0, 23, 24, 255, 256, 65_535, 65_536, 2**31 - 1]


def hash_in_rust(
    stock: RequestHasher, algorithm: str, block_size: int, lookahead: int
) -> RequestHasher:
    """A faster equal of vLLM's hasher for these settings, or `stock` itself if there is none."""
    if algorithm not in _RUST_ALGORITHMS or block_size + lookahead > MAX_HASHED_TOKENS:
        return stock

    def hasher(request: Request) -> list[bytes]:
        if request.lora_request or request.prompt_embeds is not None:
            # Every block has a key with a string in it.
            return stock(request)
        tokens, known = request._all_token_ids, request.block_hashes
        start = len(known) * block_size
        if start + block_size + lookahead > len(tokens):
            return []

        keyed: list[bytes] = []
        if start < (keyed_end := _end_of_salt_and_media(request)):
            last_block_end = -(-keyed_end // block_size) * block_size
            keyed = stock(cast(Request, _Prefix(request, last_block_end + lookahead)))
            start += len(keyed) * block_size
        return keyed + hash_blocks(
            token_slice(tokens, start, len(tokens)),
            block_size,
            parent=(keyed or known or [kv_cache_utils.NONE_HASH])[-1],
            algorithm=algorithm,
            lookahead=lookahead,
        )

    if not _agree(hasher, stock, 3 * block_size + lookahead):
        logger.warning(
            "kvtide's %s block hashes differ from vLLM's on this Python, so vLLM's slower hasher "
            "stays in use. The rest of kvtide is unaffected.",
            algorithm,
        )
        return stock
    return hasher


def _end_of_salt_and_media(request: Request) -> int:
    """The position from which blocks have no salt or multimodal key."""
    end = 1 if request.cache_salt else 0
    for feature in request.mm_features:
        end = max(end, feature.mm_position.offset + feature.mm_position.length)
    return end


class _Prefix:
    """A request that seems to end early, so that vLLM's hasher stops there."""

    def __init__(self, request: Request, num_tokens: int) -> None:
        self._request = request
        self.num_tokens = min(num_tokens, request.num_tokens)

    def __getattr__(self, name: str) -> Any:
        # An attribute is kept once read, as the hasher reads the same few for every block.
        value = vars(self)[name] = getattr(self._request, name)
        return value


def _agree(ours: RequestHasher, stock: RequestHasher, num_tokens: int) -> bool:
    tokens = _PROBE_TOKENS * (num_tokens // len(_PROBE_TOKENS) + 2)
    probes = [
        Request("probe", tokens, SamplingParams(max_tokens=1), None, cache_salt=salt)
        for salt in (None, "salt")
    ]
    return all(ours(probe) == stock(probe) for probe in probes)
