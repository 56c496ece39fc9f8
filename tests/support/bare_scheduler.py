"""Requests for a scheduler with no model and no worker, and the simulator's ways to build one."""

from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kvtide.simulate._scheduler import (
    BLOCK_BYTES,
    VOCAB_SIZE,
    attention_group,
    build_scheduler,
    engine_config,
    model_path,
    state_group,
)
from kvtide.vllm._hashing import RequestHasher

__all__ = [
    "BLOCK_BYTES",
    "VOCAB_SIZE",
    "attention_group",
    "build_scheduler",
    "engine_config",
    "model_path",
    "new_request",
    "state_group",
    "stock_hasher",
]


def stock_hasher(block_size: int, algorithm: str = "sha256", lookahead: int = 0) -> RequestHasher:
    function = get_hash_fn_by_name(algorithm)
    kv_cache_utils.init_none_hash(function)
    return kv_cache_utils.get_request_block_hasher(block_size, function, lookahead)  # type: ignore[return-value]


def new_request(
    name: str,
    prompt: Any,
    max_tokens: int,
    hasher: RequestHasher | None,
    xargs: dict[str, Any] | None = None,
    **fields: Any,
) -> Request:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=xargs)
    return Request(name, prompt, params, None, block_hasher=hasher, **fields)  # type: ignore[arg-type]
