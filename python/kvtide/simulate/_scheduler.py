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
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheStage,
    KVCacheTensor,
    MambaSpec,
)
from vllm.v1.structured_output import StructuredOutputManager

from kvtide._core import layout
from kvtide.simulate._engine import MAX_MODEL_LEN, Engine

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
    names = frozenset(name for group in groups for name in group.layer_names)
    sizes: list[Any] = [block_bytes, names]
    fields: dict[str, Any] = {"global_kv_cache_groups": tuple(groups)}
    return KVCacheConfig(num_blocks, [], groups, pipeline_stages=(KVCacheStage(*sizes),), **fields)


def build_scheduler(
    config: VllmConfig,
    num_blocks: int,
    groups: Sequence[KVCacheGroup] | None = None,
    block_bytes: int = BLOCK_BYTES,
    collect_stats: bool = True,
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
        collect_stats=collect_stats,
    )
    assert isinstance(scheduler, Scheduler)
    return scheduler


def scheduler_for(engine: Engine, backend: str, **engine_args: Any) -> Scheduler:
    groups = engine.geometry.groups
    sizes = {
        "block_size": min(group.block_size for group in groups),
        "max_num_batched_tokens": engine.geometry.step_tokens,
        "max_num_seqs": engine.max_num_seqs,
        "hf_overrides": {"max_position_embeddings": engine.max_model_len},
    }
    if engine.geometry.template.partial_hash_hits:
        sizes["prefix_match_unit"] = engine.geometry.hash_size
    config = engine_config(backend, **sizes | engine_args)
    if (backend == "kvtide") != type(config.scheduler_config).__module__.startswith("kvtide"):
        raise ValueError("vLLM has not loaded kvtide's plug-in. Run `kvtide doctor` to see why")
    stock_groups = [_stock_group(group) for group in groups]
    return build_scheduler(
        config, engine.num_blocks, stock_groups, engine.block_bytes, collect_stats=False
    )


def _stock_group(group: layout.Group) -> KVCacheGroup:
    if not group.is_cached:
        raise ValueError("layers with no prefix caching cannot be simulated")
    size = group.block_size
    match group.kind:
        case layout.FullAttention():
            return attention_group(size)
        case layout.SlidingWindow(lookback):
            return attention_group(size, manager=SlidingWindowManager, sliding_window=lookback + 1)
        case layout.ChunkedLocal(chunk):
            manager = ChunkedLocalAttentionManager
            return attention_group(size, manager=manager, attention_chunk_size=chunk)
        case layout.State(checkpoint_stride=stride):
            return state_group(size, checkpoint_alignment=stride)
    raise ValueError(f"layers of the kind {group.kind.name!r} cannot be simulated")
