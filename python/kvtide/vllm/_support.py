"""What the backend refuses at start-up, each with its remedy."""

from typing import NoReturn

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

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
    Options.of(config.additional_config)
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
