"""What the backend refuses at start-up, each with its remedy."""

from typing import NoReturn

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide.vllm._options import Options


def require_supported_config(config: VllmConfig) -> None:
    """The checks that need no model, so that they can fail before one loads."""
    Options.of(config.additional_config)
    if config.cache_config.kv_offloading_size is not None:
        _refuse("KV offloading", "Drop --kv-offloading-size")
    if (transfer := config.kv_transfer_config) is not None:
        _refuse(f"KV connectors ({transfer.kv_connector!r})", "Drop --kv-transfer-config")
    if (events := config.kv_events_config) is not None and events.enable_kv_cache_events:
        _refuse("KV events", "Drop --kv-events-config")
    if config.aux_output_config.enabled:
        _refuse("auxiliary output (routed experts)", "Drop --enable-return-routed-experts")
    if config.observability_config.kv_cache_metrics:
        _refuse("block residency metrics", "Drop --kv-cache-metrics")


def require_supported_layers(config: KVCacheConfig) -> None:
    for group in config.kv_cache_groups:
        # Its subclasses are other kinds.
        if group.manager_cls is not FullAttentionManager:
            kind = group.manager_cls.__name__.removesuffix("Manager")
            layer = next(iter(group.layer_names), "on another pipeline stage")
            _refuse(f"{kind} layers ({layer})", "Serve a model with full attention only")
    if config.prefix_cache_retention_interval:
        raise ValueError(
            "--prefix-cache-retention-interval has no effect on a model with full attention "
            "only. Drop it."
        )


def _refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"kvtide does not support {feature} yet. {remedy}, or run without "
        "`--kv-cache-backend kvtide`."
    )
