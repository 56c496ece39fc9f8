"""What the backend refuses at start-up, each with its remedy."""

from typing import NoReturn

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

_CAN_BE_LAZY = ("SimpleCPUOffloadConnector", "UMBPStoreConnector")


def require_supported_config(config: VllmConfig) -> None:
    """The checks that need no model, so that they can fail before one loads."""
    if Options.of(config.additional_config).is_elastic and (reason := _why_not_elastic(config)):
        refuse_elastic(reason)
    if config.kv_transfer_config is not None:
        _require_supported_connector(config.kv_transfer_config)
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


def _require_supported_connector(transfer: KVTransferConfig) -> None:
    name, extra = transfer.kv_connector, transfer.kv_connector_extra_config
    if name is None:
        return
    connector = KVConnectorFactory.get_connector_class(transfer)
    lineage = {base.__name__ for base in connector.__mro__}
    if "MultiConnector" in lineage:
        for child in extra.get("connectors") or ():
            _require_supported_connector(KVTransferConfig(**child))
    if "HiSparseConnector" in lineage:
        refuse(f"{name}, which manages blocks of its own,", "Drop --kv-transfer-config")
    if extra.get("lazy_offload") and lineage.intersection(_CAN_BE_LAZY):
        refuse(f"lazy offloading in {name}, which reads vLLM's LRU queue,", 'Drop "lazy_offload"')
    hooks = (connector.bind_kv_cache_manager, connector.bind_gpu_block_pool)
    if not all(hook.__module__.startswith("vllm.") for hook in hooks):
        logger.warning_once(
            "%s binds the block pool, of which kvtide gives only what vLLM's own connectors use. "
            "Anything else will raise an AttributeError. See kvtide's docs/connectors.md.",
            name,
        )


def refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"kvtide does not support {feature} yet. {remedy}, or run without "
        "`--kv-cache-backend kvtide`."
    )
