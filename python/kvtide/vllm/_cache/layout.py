"""vLLM's description of a model's cache, put in the core's terms."""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as stock
from vllm.v1.core.kv_cache_utils import partial_hash_hits_enabled
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from kvtide._core import layout
from kvtide._core.layout import Group, LayerKind, Layout
from kvtide.vllm._compat import releases
from kvtide.vllm._config_checks import refuse, refuse_host
from kvtide.vllm._host.config import num_host_blocks
from kvtide.vllm._options import Options, is_interval_set


def _state(params: stock.MambaManager.Params) -> LayerKind:
    if not params.enable_prefix_caching:
        return layout.Fixed(num_blocks=1 + params.num_speculative_blocks)
    stride = params.num_prefill_checkpoint_blocks and params.prefill_checkpoint_alignment
    return layout.State(params.num_speculative_blocks, checkpoint_stride=stride or None)


def _sliding_window(params: stock.SlidingWindowManager.Params) -> LayerKind:
    return layout.SlidingWindow(params.sliding_window - 1, params.extra_retained_tokens)


def _draft_window(params: stock.DFlashSlidingWindowManager.Params) -> LayerKind:
    lookback = params.sliding_window - 1
    return layout.DraftWindow(lookback, params.extra_retained_tokens, params.tail_tokens)


# The kind of layer for each of vLLM's managers. A subclass of one has rules that we do not know.
_KINDS: dict[type, Callable[[Any], LayerKind]] = {
    stock.FullAttentionManager: lambda _: layout.FullAttention(),
    # A sink's keys are weights, and take no block.
    stock.SinkFullAttentionManager: lambda _: layout.FullAttention(),
    stock.RSWAManager: lambda params: layout.Rswa(params.rswa_window),
    stock.SlidingWindowManager: _sliding_window,
    stock.DFlashSlidingWindowManager: _draft_window,
    stock.ChunkedLocalAttentionManager: lambda it: layout.ChunkedLocal(it.attention_chunk_size),
    stock.CrossAttentionManager: lambda _: layout.CrossAttention(),
    stock.CircularBufferManager: lambda _: layout.Fixed(num_blocks=1),
    stock.MambaManager: _state,
}


def describe(config: VllmConfig, cache: KVCacheConfig, hash_block_size: int) -> Layout:
    stock_groups = cache.kv_cache_groups
    if cache.prefix_cache_retention_interval:
        _require_periodic_retention([group.manager_cls for group in stock_groups])
    # A decoder's keys depend on the encoder's input, which no hash covers.
    has_encoder = any(group.manager_cls is stock.CrossAttentionManager for group in stock_groups)
    is_caching = config.cache_config.enable_prefix_caching and not has_encoder
    groups = [_describe_group(config, cache, group, is_caching) for group in stock_groups]
    is_caching = any(group.is_cached for group in groups)
    partial_hash_hits = (
        is_caching
        and len(groups) > 1
        and partial_hash_hits_enabled(
            stock_groups,
            hash_block_size,
            config.parallel_config.decode_context_parallel_size,
            [group.manager_cls for group in stock_groups],
        )
    )
    # vLLM never ends an aligned prefill with one token, so a stop there would stall the request.
    is_aligned = any(
        releases.prefill_chunk_alignment(group.manager_config.params) > 1 for group in stock_groups
    )
    options = Options.of(config.additional_config)
    if options.host is not None and not is_caching:
        refuse_host("none of this model's layers can be cached")
    eviction = options.eviction
    # LRU would evict useful blocks to keep them.
    has_extra_checkpoints = eviction == "adaptive" and not is_interval_set(config.additional_config)
    return Layout(
        num_blocks=cache.num_blocks,
        groups=groups,
        hash_block_size=hash_block_size if is_caching else 1,
        hash_lookahead=config.num_hash_lookahead_tokens,
        partial_hash_hits=partial_hash_hits,
        shared_prefix_checkpoint=config.cache_config.enable_mamba_shared_prefix_checkpoint,
        retention_interval=cache.prefix_cache_retention_interval,
        extra_checkpoints=has_extra_checkpoints and may_add_checkpoints(config, cache),
        min_last_chunk=max(config.num_prefill_lookahead_tokens, 2 if is_aligned else 0),
        max_steps_in_flight=config.max_concurrent_batches,
        eviction=eviction,
        detached_checkpoints=releases.HAS_DETACHED_CHECKPOINTS,
        num_host_blocks=num_host_blocks(config, cache),
    )


def may_add_splits(config: VllmConfig) -> bool:
    """Whether kvtide may end a chunk where stock would not.

    Some models need each prompt whole. In a pruned video, vLLM's positions depend on the chunks.
    """
    media: Any = config.model_config.multimodal_config
    prunes_videos = media is not None and media.is_multimodal_pruning_enabled()
    return config.scheduler_config.enable_chunked_prefill and not prunes_videos


def may_add_checkpoints(config: VllmConfig, cache: KVCacheConfig) -> bool:
    """A recurrent state's checkpoint can end a chunk."""
    return may_add_splits(config) or not cache.has_mamba_layers


def _require_periodic_retention(managers: list[type]) -> None:
    has_states = any(issubclass(it, stock.MambaManager) for it in managers)
    if has_states and not releases.HAS_PERIODIC_STATE_RETENTION:
        raise ValueError(
            "This release of vLLM cannot keep recurrent states at an interval. "
            "Drop --prefix-cache-retention-interval."
        )
    if not has_states and not any(issubclass(it, stock.SlidingWindowManager) for it in managers):
        raise ValueError(
            "--prefix-cache-retention-interval has no effect on a model with no recurrent or "
            "sliding-window layers. Drop it."
        )


def _describe_group(
    config: VllmConfig, cache: KVCacheConfig, group: KVCacheGroup, is_caching: bool
) -> Group:
    manager, settings = group.manager_cls, group.manager_config
    if manager not in _KINDS:
        layer = next(iter(group.layer_names), "on another pipeline stage")
        name = manager.__name__.removesuffix("Manager")
        refuse(f"{name} layers ({layer})", "Serve the model without them")
    kind = _KINDS[manager](settings.params)
    if isinstance(kind, layout.State | layout.Fixed):
        max_blocks: int | None = manager.max_allocated_blocks_per_request(
            settings, group.block_size, group.dcp_sharded, config
        )
    else:
        max_blocks = manager.max_admission_blocks(
            settings,
            group.block_size,
            config.max_in_flight_tokens,
            config.model_config.max_model_len,
        )
    # Under context parallelism, one block id stands for a block on each rank.
    num_shards = config.parallel_config.decode_context_parallel_size if group.dcp_sharded else 1
    return Group(
        kind,
        block_size=group.block_size * num_shards,
        is_cached=is_caching and group.prefix_cacheable,
        is_zeroed=cache.needs_kv_cache_zeroing and manager.zeroes_new_blocks,
        max_blocks_per_request=max_blocks,
        same_step_hits=releases.same_step_hits(settings.params),
    )
