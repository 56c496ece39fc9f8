"""vLLM's description of a model's cache, put in the core's terms."""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as stock
from vllm.v1.core.kv_cache_utils import partial_hash_hits_enabled
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from kvtide._layout import Group, Layout
from kvtide.vllm._compat import releases
from kvtide.vllm._options import Options
from kvtide.vllm._support import refuse

_Rule = tuple[str, tuple[int, ...]]


def _state_rule(params: stock.MambaManager.Params) -> _Rule:
    if not params.enable_prefix_caching:
        return "fixed", (1 + params.num_speculative_blocks,)
    stride = params.num_prefill_checkpoint_blocks and params.prefill_checkpoint_alignment
    return "state", (params.num_speculative_blocks, stride or 0)


def _window(params: stock.SlidingWindowManager.Params) -> tuple[int, int]:
    return params.sliding_window - 1, params.extra_retained_tokens


# By exact class: a subclass that is not here has rules that we do not know.
_RULES: dict[type, Callable[[Any], _Rule]] = {
    stock.FullAttentionManager: lambda _: ("full attention", ()),
    # The sink's keys are weights, and take no block.
    stock.SinkFullAttentionManager: lambda _: ("full attention", ()),
    stock.RSWAManager: lambda params: ("prompt and window", (params.rswa_window,)),
    stock.SlidingWindowManager: lambda params: ("sliding window", _window(params)),
    stock.DFlashSlidingWindowManager: lambda p: ("draft window", (*_window(p), p.tail_tokens)),
    stock.ChunkedLocalAttentionManager: lambda p: ("chunked local", (p.attention_chunk_size,)),
    stock.CrossAttentionManager: lambda _: ("cross attention", ()),
    stock.CircularBufferManager: lambda _: ("fixed", (1,)),
    stock.MambaManager: _state_rule,
}


def describe(config: VllmConfig, cache: KVCacheConfig, hash_size: int) -> Layout:
    stock_groups = cache.kv_cache_groups
    if cache.prefix_cache_retention_interval:
        _require_periodic_retention([group.manager_cls for group in stock_groups])
    # A decoder's keys depend on the encoder's input, which no hash covers.
    has_encoder = any(group.manager_cls is stock.CrossAttentionManager for group in stock_groups)
    is_caching = config.cache_config.enable_prefix_caching and not has_encoder
    groups = [_describe_group(config, cache, group, is_caching) for group in stock_groups]
    is_caching = any(group.is_cached for group in groups)
    hits_inside_blocks = (
        is_caching
        and len(groups) > 1
        and partial_hash_hits_enabled(
            stock_groups,
            hash_size,
            config.parallel_config.decode_context_parallel_size,
            [group.manager_cls for group in stock_groups],
        )
    )
    # vLLM never ends an aligned prefill with one token, so a stop there would stall the request.
    is_aligned = any(
        releases.prefill_chunk_alignment(group.manager_config.params) > 1 for group in stock_groups
    )
    return Layout(
        num_blocks=cache.num_blocks,
        groups=groups,
        hash_size=hash_size if is_caching else 1,
        hash_lookahead=config.num_hash_lookahead_tokens,
        hits_inside_blocks=hits_inside_blocks,
        junctions_inside_blocks=config.cache_config.enable_mamba_shared_prefix_checkpoint,
        retention_interval=cache.prefix_cache_retention_interval,
        min_last_chunk=max(config.num_prefill_lookahead_tokens, 2 if is_aligned else 0),
        max_steps_in_flight=config.max_concurrent_batches,
        eviction=Options.of(config.additional_config).eviction,
        detached_checkpoints=releases.HAS_DETACHED_CHECKPOINTS,
    )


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
    if manager not in _RULES:
        layer = next(iter(group.layer_names), "on another pipeline stage")
        name = manager.__name__.removesuffix("Manager")
        refuse(f"{name} layers ({layer})", "Serve the model without them")
    kind, sizes = _RULES[manager](settings.params)
    if kind in ("state", "fixed"):
        max_held: int | None = manager.max_allocated_blocks_per_request(
            settings, group.block_size, group.dcp_sharded, config
        )
    else:
        max_held = manager.max_admission_blocks(
            settings,
            group.block_size,
            config.max_in_flight_tokens,
            config.model_config.max_model_len,
        )
    # Under context parallelism, one block id stands for a block on each rank.
    num_shards = config.parallel_config.decode_context_parallel_size if group.dcp_sharded else 1
    return Group(
        kind,
        sizes,
        block_size=group.block_size * num_shards,
        is_cached=is_caching and group.prefix_cacheable,
        is_zeroed=cache.needs_kv_cache_zeroing and manager.zeroes_new_blocks,
        max_held=max_held,
        same_step_hits=releases.same_step_hits(settings.params),
    )
