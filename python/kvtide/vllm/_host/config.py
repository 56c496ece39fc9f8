"""From the option `host` to a KV connector in vLLM's config, and to a number of blocks."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide._sizes import format_size
from kvtide.vllm._compat import releases
from kvtide.vllm._options import Options, has_host_tier

CONNECTOR = "HostTierConnector"
_OURS: dict[str, Any] = {
    "kv_connector": CONNECTOR,
    "kv_connector_module_path": "kvtide.vllm._host.connector",
    "kv_role": "kv_both",
}


def apply(config: VllmConfig) -> None:
    """Gives a config the tier's connector if it asks for `host`, and takes it out otherwise.

    vLLM completes a config again whenever it copies one, so this may see its own work.
    """
    chosen, transfer = config.additional_config, config.kv_transfer_config
    is_wanted = has_host_tier(chosen)
    if is_wanted and (size := config.cache_config.kv_offloading_size) is not None:
        raise ValueError(
            f'kvtide\'s "host" of {format_size(Options.of(chosen).host_bytes)} and '
            f"--kv-offloading-size of {size:g} GiB would keep the same blocks twice. Drop "
            '--kv-offloading-size, and give its memory to "host".'
        )
    others = users_connectors(config)
    if is_wanted != (_OURS in _children(transfer)):
        # The tier is asked first, so that the others see a hit that includes what it has loaded.
        config.kv_transfer_config = _join([_OURS, *others] if is_wanted else others, transfer)


def users_connectors(config: VllmConfig) -> list[dict[str, Any]]:
    """The settings of each connector that the user has configured."""
    return [it for it in _children(config.kv_transfer_config) if it != _OURS]


def users_transfer_config(config: VllmConfig) -> KVTransferConfig | None:
    """The config of the connectors, as it would be without the tier."""
    transfer = config.kv_transfer_config
    return _join(users_connectors(config), transfer) if _OURS in _children(transfer) else transfer


def _children(transfer: KVTransferConfig | None) -> Iterator[dict[str, Any]]:
    if transfer is None or transfer.kv_connector is None:
        return
    if transfer.kv_connector == CONNECTOR:
        yield _OURS
    elif transfer.kv_connector == "MultiConnector":
        yield from transfer.kv_connector_extra_config.get("connectors") or ()
    else:
        # A `MultiConnector` gives each child its own engine id.
        yield {key: it for key, it in dataclasses.asdict(transfer).items() if key != "engine_id"}


def _join(children: list[dict[str, Any]], old: KVTransferConfig | None) -> KVTransferConfig | None:
    if not children:
        return None
    if old is None or children == [_OURS]:
        return KVTransferConfig(**_OURS)
    return dataclasses.replace(
        old,
        kv_connector="MultiConnector",
        kv_connector_module_path=None,
        kv_connector_extra_config=old.kv_connector_extra_config | {"connectors": children},
    )


def bytes_per_worker(config: VllmConfig) -> int:
    return Options.of(config.additional_config).host_bytes // config.parallel_config.world_size


def block_bytes(cache: KVCacheConfig) -> int:
    """The size of a block on a worker of the pipeline stage that has the largest."""
    sizes = (stage.bytes_per_block for stage in cache.pipeline_stages)
    return max(sizes, default=releases.pool_bytes(cache) // cache.num_blocks)


def num_host_blocks(config: VllmConfig, cache: KVCacheConfig) -> int:
    """The tier's size in blocks, on which the scheduler and every worker agree, or 0."""
    if not (size := Options.of(config.additional_config).host_bytes):
        return 0
    if not (num_blocks := bytes_per_worker(config) // block_bytes(cache)):
        needed = format_size(block_bytes(cache) * config.parallel_config.world_size)
        raise ValueError(
            f'kvtide\'s "host" of {format_size(size)} is less than one block of {needed}. '
            'Give it a unit, as in "150GiB".'
        )
    return num_blocks
