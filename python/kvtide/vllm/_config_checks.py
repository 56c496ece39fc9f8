"""What the backend refuses at start-up, each with its remedy."""

from typing import NoReturn

from vllm.config import CacheConfig, KVTransferConfig, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvtide.vllm._connectors import (
    OFFLOADING,
    SIMPLE_OFFLOADING,
    Connector,
    users_connectors,
    users_settings,
)
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

_CAN_BE_LAZY = (SIMPLE_OFFLOADING, "UMBPStoreConnector")
_LOAD_IN_THE_BACKGROUND = (OFFLOADING, SIMPLE_OFFLOADING, "NixlBaseConnector")


def require_supported_config(config: VllmConfig) -> None:
    """The checks that need no model, so that they can fail before one loads."""
    for settings in users_settings(config.kv_transfer_config):
        # LMCache's own package may bring the class, so its setting is known by the key alone.
        _refuse_if_lazy(settings, "lmcache.mp.lazy_offload")
    if Options.of(config.additional_config).is_elastic and (reason := _why_not_elastic(config)):
        refuse_elastic(reason)
    if Options.of(config.additional_config).sleep_after_s is not None:
        _require_sleep_mode(config)
    if Options.of(config.additional_config).host is not None:
        _require_host_tier_can_serve(config)
    if config.kv_transfer_config is not None:
        _require_supported_connectors(config, config.kv_transfer_config)
    if config.observability_config.kv_cache_metrics:
        refuse("block residency metrics", "Drop --kv-cache-metrics")


def _require_sleep_mode(config: VllmConfig) -> None:
    model, problem = config.model_config, None
    if config.parallel_config.data_parallel_size > 1 and model.is_moe:
        problem = "data-parallel experts step together, and cannot sleep one by one. Drop it"
    elif current_platform.is_cuda() and not model.enable_sleep_mode:
        problem = "it needs vLLM's sleep mode. Add --enable-sleep-mode"
    elif model.sleep_mode_backend != "cumem":
        problem = 'it knows only what the sleep backend "cumem" frees. Drop --sleep-mode-backend'
    if problem:
        raise ValueError(f'kvtide cannot use "sleep_after_s": {problem}.')


def _require_host_tier_can_serve(config: VllmConfig) -> None:
    if config.model_config.is_encoder_decoder:
        refuse_host("an encoder-decoder model has no prefix cache")
    if not config.cache_config.enable_prefix_caching:
        refuse_host("prefix caching is off")
    for connector in users_connectors(config):
        # `OffloadingConnector` would not know that a load reuses a block which it is storing.
        if connector.extends(OFFLOADING, SIMPLE_OFFLOADING):
            refuse_host(f"{connector.name} offloads the same blocks, and only one of them can")
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        refuse_host("under external_launcher each rank has a scheduler, and they would disagree")
    if config.parallel_config.enable_fault_tolerance:
        refuse_host("under --enable-fault-tolerance a failed step can lose copies that it carries")
    if not (current_platform.is_cuda_alike() or current_platform.is_cpu()):
        refuse_host(f"vLLM's copies need CUDA, and this platform is {current_platform.device_name}")


def refuse_host(reason: str) -> NoReturn:
    raise ValueError(f'kvtide cannot have a host tier: {reason}. Drop the option "host".')


def _why_not_elastic(config: VllmConfig) -> str | None:
    parallel = config.parallel_config
    for connector in users_connectors(config):
        if connector.keeps_addresses:
            return f"{connector.name} registers the KV memory, which must then stay mapped"
    if parallel.enable_elastic_ep:
        return "under --enable-elastic-ep, ranks that join later do not measure their devices"
    if parallel.enable_fault_tolerance:
        return "under --enable-fault-tolerance an engine outlives commands that were not answered"
    is_in_lockstep = parallel.data_parallel_size > 1 and config.model_config.is_moe
    if is_in_lockstep and config.model_config.enable_nccl_comm_suspend:
        return (
            "under --enable-nccl-comm-suspend, data-parallel experts could deadlock as they sleep"
        )
    if (executor := parallel.distributed_executor_backend) == "external_launcher":
        return "under external_launcher each rank has a scheduler, and their pools would differ"
    if executor not in ("uni", "mp", "ray"):
        return f'it knows the executors "uni", "mp" and "ray", and not {executor!r}'
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        return "adaptive verification profiles itself on the whole pool"
    # vLLM hides a window's freed blocks from the kernels, which load whole tiles, except here.
    model, is_sharded = config.model_config, parallel.decode_context_parallel_size > 1
    if model.rswa_window is not None or (is_sharded and model.get_sliding_window() is not None):
        return "this model's attention kernels may load blocks that have left their window"
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return f"it needs CUDA, and this platform is {current_platform.device_name}"
    if config.is_mm_encoder_only:
        return "under --mm-encoder-only there is no KV cache"
    if current_platform.is_cuda() and not config.cache_config.enable_extensible_kv_cache:
        return _why_not_extensible(config.cache_config)
    return None


def _why_not_extensible(cache: CacheConfig) -> str:
    needs = "it needs vLLM's extensible KV cache"
    if cache.kv_cache_memory_bytes is not None:
        return f'{needs}, which --kv-cache-memory-bytes turns off (give the size as "max" instead)'
    if cache.num_gpu_blocks_override is not None:
        return f'{needs}, which --num-gpu-blocks-override turns off (give a size as "max" instead)'
    return f"{needs}, which --no-enable-extensible-kv-cache, the model or a connector turned off"


def refuse_elastic(reason: str) -> NoReturn:
    raise ValueError(
        f"kvtide's memory cannot be elastic: {reason}. Run without the options "
        '"memory", "pool", "budget", "min", "max" and "sleep_after_s".'
    )


def _require_supported_connectors(config: VllmConfig, transfer: KVTransferConfig) -> None:
    connectors = list(users_connectors(config))
    for connector in connectors:
        _require_supported_connector(connector)
    # That connector stores blocks in the step that loads them, and fails if they lose their hashes.
    has_simple = any(connector.extends(SIMPLE_OFFLOADING) for connector in connectors)
    others = [other.name for other in connectors if not other.extends(*_LOAD_IN_THE_BACKGROUND)]
    if has_simple and others and transfer.kv_load_failure_policy == "recompute":
        feature = f"recomputing {others[0]}'s failed loads beside SimpleCPUOffloadConnector"
        refuse(feature, "Use OffloadingConnector instead")


def _require_supported_connector(connector: Connector) -> None:
    if connector.extends("HiSparseConnector"):
        refuse(f"{connector.name}, which manages blocks of its own,", "Drop --kv-transfer-config")
    if connector.extends(*_CAN_BE_LAZY):
        _refuse_if_lazy(connector.settings, "lazy_offload")
    hooks = (connector.kind.bind_kv_cache_manager, connector.kind.bind_gpu_block_pool)
    if not all(hook.__module__.startswith("vllm.") for hook in hooks):
        logger.warning_once(
            "%s binds the block pool, of which kvtide gives only what vLLM's own connectors use. "
            "Anything else will raise an AttributeError. See kvtide's docs/connectors.md.",
            connector.name,
        )


def _refuse_if_lazy(settings: KVTransferConfig, key: str) -> None:
    if settings.kv_connector_extra_config.get(key):
        feature = f"lazy offloading in {settings.kv_connector}, which reads vLLM's LRU queue,"
        refuse(feature, f'Drop "{key}"')


def refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"kvtide does not support {feature} yet. {remedy}, or run without "
        "`--kv-cache-backend kvtide`."
    )
