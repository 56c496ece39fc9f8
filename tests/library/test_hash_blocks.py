"""The function's own contract. `backend/test_hashing.py` compares its bytes with vLLM's."""

import sys
import threading
from array import array

import numpy as np
import pytest

from kvtide import InvalidArgumentError, hash_blocks

TOKENS = list(range(70_000, 70_050))


@pytest.mark.parametrize(
    "tokens",
    [
        tuple(TOKENS),
        array("i", TOKENS),
        np.array(TOKENS, np.int64),
        np.array(TOKENS, ">i4"),
        np.repeat(np.array(TOKENS, np.int32), 2)[::2],
    ],
    ids=["tuple", "array", "int64", "big-endian", "strided"],
)
def test_any_container_of_tokens_hashes_alike(tokens):
    assert hash_blocks(tokens, 16) == hash_blocks(TOKENS, 16)


def test_a_chain_continues_from_its_parent():
    first, *rest = hash_blocks(TOKENS, 16)
    assert len(rest) == 2
    assert hash_blocks(TOKENS[16:], 16, parent=first) == rest != hash_blocks(TOKENS[16:], 16)


def test_other_threads_run_while_a_long_prompt_is_hashed():
    tokens, go, ran = np.zeros(1_000_000, np.int32), threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    # Now the other thread gets the GIL only if this one gives it up.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(hash_blocks(tokens, 16) and ran.is_set() for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"block_size": 0}, "block_size must be from 1 to 13000"),
        ({"block_size": 13_001}, "block_size must be from 1 to 13000"),
        ({"lookahead": 2**62}, "lookahead must be below 13000"),
        ({"tokens": [2**31]}, "token id 2147483648 does not fit"),
        ({"parent": b"short"}, "parent must have 32 bytes"),
        ({"algorithm": "md5"}, 'unknown hash algorithm "md5"'),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        hash_blocks(**{"tokens": TOKENS, "block_size": 16} | arguments)
