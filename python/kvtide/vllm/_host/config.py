"""From the option `host` to a KV connector in vLLM's config, and to a number of blocks.

vLLM opens a server to what a prefill engine would send, such as token ids in place of a chat's
messages, embeddings, or shifted positions, if its connector may be one of a pair. It tells so by
the connector's name or by its role. So the tier has the name of the vLLM connector that it is most
like, which puts it on each list of those that only offload. And it has no role.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtide._sizes import format_size
from kvtide.vllm._compat import releases
from kvtide.vllm._options import Options, has_host_tier

_MODULE = "kvtide.vllm._host.connector"


class TransferConfig(KVTransferConfig):
    """A config with the tier, which produces or consumes KV only if a user's connector does."""

    def _connector_roles(self) -> list[str | None]:
        return [child.get("kv_role") for child in _children(self) if not is_tier(child)]


def apply(config: VllmConfig) -> None:
    """Gives a config the tier's connector if it asks for `host`, and takes it out otherwise.

    vLLM completes a config again whenever it copies one, so this may see its own work.
    """
    chosen, transfer = config.additional_config, config.kv_transfer_config
    # The tier is asked first, so that the others see a hit that includes what it has loaded.
    tier = [_tier_settings(Options.of(chosen).host_bytes)] if has_host_tier(chosen) else []
    if tier and (size := config.cache_config.kv_offloading_size) is not None:
        raise ValueError(
            f'kvtide\'s "host" of {format_size(Options.of(chosen).host_bytes)} and '
            f"--kv-offloading-size of {size:g} GiB would keep the same blocks twice. Drop "
            '--kv-offloading-size, and give its memory to "host".'
        )
    kind = TransferConfig if tier else KVTransferConfig
    has_tier = tier == list(filter(is_tier, _children(transfer)))
    # A config that was rebuilt from its fields has the tier's settings, but not its type.
    if not has_tier or (tier and not isinstance(transfer, kind)):
        config.kv_transfer_config = _join(kind, [*tier, *users_connectors(config)], transfer)


def is_tier(settings: Mapping[str, Any]) -> bool:
    return settings.get("kv_connector_module_path") == _MODULE


def users_connectors(config: VllmConfig) -> list[dict[str, Any]]:
    """The settings of each connector that the user has configured."""
    return [child for child in _children(config.kv_transfer_config) if not is_tier(child)]


def _tier_settings(num_bytes: int) -> dict[str, Any]:
    return {
        "kv_connector": "SimpleCPUOffloadConnector",
        "kv_connector_module_path": _MODULE,
        # vLLM refuses a connector that names none.
        "kv_role": "kv_both",
        # vLLM sizes its store of routed experts by this.
        "kv_connector_extra_config": {"cpu_bytes_to_use": num_bytes},
    }


def _children(transfer: KVTransferConfig | None) -> Iterator[dict[str, Any]]:
    if transfer is None or transfer.kv_connector is None:
        return
    if is_tier(vars(transfer)):
        yield _tier_settings(transfer.kv_connector_extra_config["cpu_bytes_to_use"])
    elif transfer.kv_connector == "MultiConnector":
        yield from transfer.kv_connector_extra_config.get("connectors") or ()
    else:
        # A `MultiConnector` gives each child its own engine id.
        fields = dataclasses.asdict(transfer)
        yield {key: value for key, value in fields.items() if key != "engine_id"}


def _join(
    kind: type[KVTransferConfig], children: list[dict[str, Any]], old: KVTransferConfig | None
) -> KVTransferConfig | None:
    if not children:
        return None
    if old is None or all(map(is_tier, children)):
        return kind(**children[0])
    fields = dataclasses.asdict(old)
    fields["kv_connector_extra_config"]["connectors"] = children
    fields.update(kv_connector="MultiConnector", kv_connector_module_path=None)
    return kind(**fields)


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


def num_disk_blocks(config: VllmConfig, cache: KVCacheConfig) -> int:
    """The size of the disk tier behind the host in blocks, each with every worker's part, or 0."""
    if not (size := Options.of(config.additional_config).disk_bytes):
        return 0
    needed = block_bytes(cache) * config.parallel_config.world_size
    if size < needed:
        raise ValueError(
            f'kvtide\'s "disk" of {format_size(size)} is less than one block of '
            f'{format_size(needed)}. Give it a unit, as in "2TiB".'
        )
    return size // needed
