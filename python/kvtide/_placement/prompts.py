"""A prompt as placement sees it: a 64-bit key for the prefix that ends with each full block.

The keys are not vLLM's block hashes, which are too slow for a front end and which no rank needs to
agree with. A key is the sum of its blocks' mixed words, so numpy makes all of them at once.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

_BLOCK_SIZE = 16
_NO_KEYS = np.empty(0, np.uint64)


def mix(words: Keys) -> Keys:
    """Spreads each bit of a word over all its bits. The constants are SplitMix64's."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


# Odd factors: one for each pair of tokens in a block, and one for the block's number.
_ODD = mix(np.arange(1, _BLOCK_SIZE // 2 + 2, dtype=np.uint64)) | np.uint64(1)
_PAIR_FACTORS, _NUMBER_FACTOR = _ODD[:-1], _ODD[-1]


@dataclass(frozen=True, eq=False)
class Prompt:
    num_tokens: int
    keys: Keys
    block_size: int = _BLOCK_SIZE

    @classmethod
    def of_tokens(
        cls,
        tokens: NDArray[np.int32],
        scope: str = "",
        media: Iterable[tuple[int, str]] = (),
        known: Keys = _NO_KEYS,
    ) -> Self:
        """Prompts share no prefix unless their `scope` is the same, such as a salt and an adapter.

        `media` has the offset and the name of each image, for which the tokens only keep a place.
        `known` has the keys of the first blocks, if they have been made before.
        """
        first, end = len(known), len(tokens) // _BLOCK_SIZE
        pairs = tokens[first * _BLOCK_SIZE : end * _BLOCK_SIZE].view(np.uint64)
        words = pairs.reshape(-1, _BLOCK_SIZE // 2) @ _PAIR_FACTORS
        words += np.arange(first, end, dtype=np.uint64) * _NUMBER_FACTOR
        for offset, name in ((0, f"scope {scope}"), *media):
            if (index := offset // _BLOCK_SIZE - first) >= 0:
                words[index : index + 1] += _word(f"{offset} {name}")
        return cls(len(tokens), np.concatenate((known, np.cumsum(mix(words)) + known[-1:].sum())))

    @classmethod
    def of_hashes(cls, hashes: Sequence[bytes], block_size: int, num_tokens: int) -> Self:
        """From the chained hash of each full block, as a trace has them."""
        words = b"".join([block_hash[:8] for block_hash in hashes[: num_tokens // block_size]])
        return cls(num_tokens, np.frombuffer(words, np.uint64), block_size)

    @classmethod
    def of_length(cls, num_tokens: int) -> Self:
        """A prompt that shares a prefix with no other."""
        return cls(num_tokens, _NO_KEYS)


def _word(text: str) -> np.uint64:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest))
