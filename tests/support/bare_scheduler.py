"""vLLM's real scheduler, set up as the engine does, but with no model and no worker."""

import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SingleTypeKVCacheManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheStage,
    KVCacheTensor,
    MambaSpec,
)
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvtide.vllm._hashing import RequestHasher
from support.workloads import MAX_MODEL_LEN

VOCAB_SIZE = 150_000
BLOCK_BYTES = 4096


@functools.cache
def _model_folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="kvtide-model-")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": MAX_MODEL_LEN,
        "vocab_size": VOCAB_SIZE,
    }
    Path(folder.name, "config.json").write_text(json.dumps(config))
    return folder


def model_path() -> str:
    """A model that is only a config."""
    return _model_folder().name


def engine_config(backend: str, **engine_args: Any) -> VllmConfig:
    defaults: dict[str, Any] = {
        "model": model_path(),
        "skip_tokenizer_init": True,
        "block_size": 16,
        "async_scheduling": False,
        "additional_config": {"kv_cache_backend": backend},
    }
    return EngineArgs(**defaults | engine_args).create_engine_config()


def attention_group(
    block_size: int,
    dtype: torch.dtype = torch.float32,
    manager: type[SingleTypeKVCacheManager] = FullAttentionManager,
    **params: Any,
) -> KVCacheGroup:
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=dtype)
    return KVCacheGroup.from_layers({"attention": manager.layer_config(spec, **params)})


def state_group(
    block_size: int,
    num_drafts: int = 0,
    checkpoint_alignment: int | None = None,
    is_cached: bool = True,
    **params: Any,
) -> KVCacheGroup:
    layer = MambaManager.layer_config(
        MambaSpec(block_size=block_size, shapes=((1,),), dtypes=(torch.float32,)),
        enable_prefix_caching=is_cached,
        num_speculative_blocks=num_drafts,
        num_prefill_checkpoint_blocks=int(checkpoint_alignment is not None),
        prefill_checkpoint_alignment=checkpoint_alignment,
        **params,
    )
    return KVCacheGroup.from_layers({"state": layer})


def _cache_config(num_blocks: int, block_bytes: int, groups: list[KVCacheGroup]) -> KVCacheConfig:
    """A scheduler's cache config that says how large a block is, as its release does."""
    if not hasattr(KVCacheConfig, "max_stage_bytes_per_block"):
        tensor = KVCacheTensor(num_blocks * block_bytes, ["attention"], 0, block_bytes)
        return KVCacheConfig(num_blocks, [tensor], groups)
    sizes: list[Any] = [block_bytes, frozenset(name for it in groups for name in it.layer_names)]
    fields: dict[str, Any] = {"global_kv_cache_groups": tuple(groups)}
    return KVCacheConfig(num_blocks, [], groups, pipeline_stages=(KVCacheStage(*sizes),), **fields)


def build_scheduler(
    config: VllmConfig,
    num_blocks: int,
    groups: Sequence[KVCacheGroup] | None = None,
    block_bytes: int = BLOCK_BYTES,
) -> Scheduler:
    if groups is None:
        groups = [attention_group(config.cache_config.block_size)]
    config.cache_config.num_gpu_blocks = num_blocks
    cache = _cache_config(num_blocks, block_bytes, list(groups))
    # From 0.36 the engine's planning sets this, and the config no longer does.
    cache.needs_kv_cache_zeroing = cache.has_mamba_layers or cache.has_mixed_precision_kv_cache
    cache.prefix_cache_retention_interval = config.cache_config.prefix_cache_retention_interval
    block_size, hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
    scheduler = config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
        hash_block_size=hash_block_size,
        collect_stats=True,
    )
    assert isinstance(scheduler, Scheduler)
    return scheduler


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
