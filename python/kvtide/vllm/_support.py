"""What the backend refuses at start-up, each with its remedy."""

from typing import NoReturn

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.platforms import current_platform

from kvtide.vllm._options import Options

# A connector that overrides one of these wants more of the pool than block ids.
_HOOKS_INTO_THE_POOL = (
    "bind_kv_cache_manager",
    "bind_gpu_block_pool",
    "register_finished_partial_tail",
)
_READERS_OF_BLOCK_OBJECTS = {"OffloadingConnector", "DecodeBenchConnector"}


def require_supported_config(config: VllmConfig) -> None:
    """The checks that need no model, so that they can fail before one loads."""
    if Options.of(config.additional_config).is_elastic and (reason := _why_not_elastic(config)):
        refuse_elastic(reason)
    if config.cache_config.kv_offloading_size is not None:
        refuse("KV offloading", "Drop --kv-offloading-size")
    if (transfer := config.kv_transfer_config) is not None and _needs_more_than_ids(transfer):
        feature = f"{transfer.kv_connector}, which needs more than block ids,"
        refuse(feature, "Drop --kv-transfer-config")
    if (events := config.kv_events_config) is not None and events.enable_kv_cache_events:
        refuse("KV events", "Drop --kv-events-config")
    if config.aux_output_config.enabled:
        refuse("auxiliary output (routed experts)", "Drop --enable-return-routed-experts")
    if config.observability_config.kv_cache_metrics:
        refuse("block residency metrics", "Drop --kv-cache-metrics")


def _why_not_elastic(config: VllmConfig) -> str | None:
    parallel = config.parallel_config
    if (transfer := config.kv_transfer_config) is not None:
        connector = KVConnectorFactory.get_connector_class(transfer)
        if connector.register_kv_caches is not KVConnectorBase_V1.register_kv_caches:
            return f"{transfer.kv_connector} registers the KV memory, which must then stay mapped"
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
    return None


def refuse_elastic(reason: str) -> NoReturn:
    raise ValueError(
        f"kvtide's memory cannot be elastic: {reason}. Run without the options "
        '"memory", "pool", "budget", "min" and "max".'
    )


def _needs_more_than_ids(transfer: KVTransferConfig) -> bool:
    connector = KVConnectorFactory.get_connector_class(transfer)
    return any(base.__name__ in _READERS_OF_BLOCK_OBJECTS for base in connector.__mro__) or any(
        getattr(connector, hook) is not getattr(KVConnectorBase_V1, hook)
        for hook in _HOOKS_INTO_THE_POOL
    )


def refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"kvtide does not support {feature} yet. {remedy}, or run without "
        "`--kv-cache-backend kvtide`."
    )
