"""Routers and external stores compare block hashes, so ours must be vLLM's, byte for byte."""

import random

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

import kvtide
from kvtide._native import MAX_HASHED_TOKENS
from kvtide.vllm import _hashing
from kvtide.vllm._hashing import hash_in_rust
from support.bare_scheduler import new_request, stock_hasher

pytestmark = pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor"])


def image(name, offset, length):
    return MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length))


KEYS = {
    "plain": {},
    "salt": {"cache_salt": "tenant é"},
    "lora": {"lora_request": LoRARequest("adapter", 1, "/adapter")},
    "images": {"mm_features": [image("cat", 5, 20), image("dog", 32, 16)]},
    "image after a block": {"mm_features": [image("cat", 16, 1)]},
    "late image and salt": {"mm_features": [image("cat", 60, 10)], "cache_salt": "cat"},
    "embeddings": {"prompt_embeds": torch.arange(140.0).view(70, 2)},
}


def tokens_of_every_width(count):
    rng = random.Random(count)
    return [rng.getrandbits(rng.choice([4, 5, 8, 9, 16, 17, 31])) for _ in range(count)]


def rust_hasher(block_size, algorithm, lookahead=0):
    stock = stock_hasher(block_size, algorithm, lookahead)
    ours = hash_in_rust(stock, algorithm, block_size, lookahead)
    assert ours is not stock
    return ours


@pytest.mark.parametrize("lookahead", [0, 1, 2, 3])
@pytest.mark.parametrize("keys", KEYS)
def test_prompts_and_answers_with_each_kind_of_key(algorithm, keys, lookahead):
    hashers = stock_hasher(16, algorithm, lookahead), rust_hasher(16, algorithm, lookahead)
    prompt = tokens_of_every_width(70)
    stock, ours = (new_request("", list(prompt), 99, hasher, **KEYS[keys]) for hasher in hashers)
    for token in tokens_of_every_width(45):
        assert ours.block_hashes == stock.block_hashes
        stock.append_output_token_ids(token)
        ours.append_output_token_ids(token)
    assert len(ours.block_hashes) == 7


@pytest.mark.parametrize("block_size", [1, 2, 3, 4, 23, 24, 255, 256, 1001, MAX_HASHED_TOKENS])
def test_each_size_where_an_encoding_changes(algorithm, block_size):
    # A block of the widest tokens comes nearest to pickle's frame limit.
    tokens = [2**31 - 1] * block_size + [-1, -24, -25, -(2**31)] + tokens_of_every_width(block_size)
    expected = new_request("", tokens, 1, stock_hasher(block_size, algorithm)).block_hashes
    assert kvtide.hash_blocks(tokens, block_size, algorithm=algorithm) == expected


def test_the_chain_starts_from_the_users_seed(algorithm, monkeypatch):
    tokens = tokens_of_every_width(32)
    monkeypatch.setenv("PYTHONHASHSEED", "42")
    stock, ours = (
        new_request("", tokens, 1, hasher).block_hashes
        for hasher in (stock_hasher(16, algorithm), rust_hasher(16, algorithm))
    )
    assert ours == stock != kvtide.hash_blocks(tokens, 16, algorithm=algorithm)


def test_other_algorithms_and_very_large_blocks_are_left_to_vllm(algorithm):
    for name, size in ((algorithm.replace("sha256", "xxhash"), 16), (algorithm, 20_000)):
        stock = stock_hasher(size, name)
        assert hash_in_rust(stock, name, size, 0) is stock


def test_disagreement_at_start_up_keeps_vllms_hasher_and_says_so(algorithm, monkeypatch, vllm_log):
    def off_by_one(tokens, *args, **kwargs):
        return kvtide.hash_blocks([token ^ 1 for token in tokens], *args, **kwargs)

    monkeypatch.setattr(_hashing, "hash_blocks", off_by_one)
    stock = stock_hasher(16, algorithm)
    assert hash_in_rust(stock, algorithm, 16, 0) is stock
    assert f"{algorithm} block hashes differ from vLLM's" in vllm_log.text
