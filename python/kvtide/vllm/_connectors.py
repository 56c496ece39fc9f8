"""What each of vLLM's KV connectors does with blocks, and so what kvtide may do beside it.

Dedup and moves give a running request other blocks. That is safe if no transfer is using the old
ones, and if the connector will not name them later.

- NIXL and Mooncake use the blocks of a request only before it runs, or after it has ended.
- vLLM's two offloading connectors store those of running requests, from their own copy of the
  rows. `_cache.fence` waits for their stores, and corrects that copy.
- The Mooncake store takes a request's current rows for each store, and pins them. The core merges
  no block that is pinned.
- Any other may use any block at any time, for all that kvtide knows, so both are off.

A class is known only if it is vLLM's own. A subclass may do anything.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvtide.vllm._host import config as host

OFFLOADING = "OffloadingConnector"
SIMPLE_OFFLOADING = "SimpleCPUOffloadConnector"
_NIXL = ("NixlPullConnector", "NixlPushConnector")
_MOONCAKE = ("MooncakeConnector", "MooncakePullConnector")
# These only hand a request from an engine that prefills to one that decodes.
_HAND_OVER = (*_NIXL, *_MOONCAKE, "MoRIIOConnector")


class Connector(NamedTuple):
    """One of the user's connectors."""

    name: str
    kind: type[KVConnectorBase_V1]
    settings: KVTransferConfig

    def is_one_of(self, *classes: str) -> bool:
        """Whether it is exactly one of these classes of vLLM's."""
        return self.kind.__module__.startswith("vllm.") and self.kind.__name__ in classes

    def extends(self, *classes: str) -> bool:
        return any(base.__name__ in classes for base in self.kind.__mro__)

    def option(self, key: str, default: Any = None) -> Any:
        return self.settings.kv_connector_extra_config.get(key, default)

    @property
    def only_hands_over(self) -> bool:
        # Both ways, a conversation's next turn is loaded from the engine that decoded its last.
        return self.is_one_of(*_HAND_OVER) and not self.option("bidirectional_kv_xfer")

    @property
    def keeps_addresses(self) -> bool:
        """Whether it may reach the KV memory other than by copies that kvtide can wait for.

        Any connector that does not say otherwise claims `IN_PROCESS`, so it must be known too.
        """
        is_given_it = self.kind.register_kv_caches is not KVConnectorBase_V1.register_kv_caches
        if not is_given_it or self.extends("MultiConnector"):
            return False
        only_copies = self.is_one_of(OFFLOADING, SIMPLE_OFFLOADING)
        return not only_copies or bool(self.kind.kv_cache_access(self.settings))


class Connectors(NamedTuple):
    """What the user's connectors mean for kvtide. The host tier is not one of them."""

    names: tuple[str, ...]
    num_blocks_given_back: int | None
    """How many blocks of evicted contexts they keep and load again, or None if that is unknown or
    has no bound. vLLM's offloading counts its copies of what the device has, too."""
    why_no_dedup: str | None
    """The cause and the remedy, if dedup must be off."""
    why_no_moves: str | None
    """The cause and the remedy, if an elastic pool may move no block."""
    why_lru_order: str | None
    """The cause and the remedy, if any order of eviction but LRU's would cost hits."""
    why_misses_may_load: str | None
    """The cause and the remedy, if they may load for little what the device has lost. kvtide cannot
    see what they have, so it would hold or pass a request for a prefill that never comes."""


def describe_connectors(config: VllmConfig, kv_cache_config: KVCacheConfig) -> Connectors:
    connectors = list(users_connectors(config))
    sizes = [_num_blocks_given_back(connector, config, kv_cache_config) for connector in connectors]
    why_no_dedup = _first(map(_why_rows_must_stay, connectors))
    if connectors and _has_checksums(config):
        why_no_dedup = (
            "a merged block may differ from the one whose checksum a peer is sent. "
            'Drop "enable_kv_checksum" to have it'
        )
    names = tuple(connector.name for connector in connectors)
    # Each stores what the device computes, so the largest has all that the others have.
    size = None if None in sizes else max(filter(None, sizes), default=0)
    why_lru_order = why_misses_may_load = None
    # One that is no larger than the device has only copies of what that has.
    if size is None or size > kv_cache_config.num_blocks:
        who, remedy = " or ".join(names), 'Use the option "host" in its place'
        why_misses_may_load = f"{who} may give evicted contexts back. {remedy}"
        if size is not None:
            why_lru_order = (
                f"{who} holds more than the device, and loses hits unless both evict in the same "
                f"order. {remedy}"
            )
    return Connectors(
        names=names,
        num_blocks_given_back=size,
        why_no_dedup=why_no_dedup,
        why_no_moves=_first(map(_why_blocks_must_stay, connectors)),
        why_lru_order=why_lru_order,
        why_misses_may_load=why_misses_may_load,
    )


def is_prefilled_elsewhere(request: Request) -> bool:
    """Whether another engine has computed a request's prompt, and hands it over."""
    return bool(request.kv_transfer_params and request.kv_transfer_params.get("do_remote_prefill"))


def only_hands_over(connector: KVConnectorBase_V1) -> bool:
    """Whether a scheduler's connector keeps nothing from one request for another."""
    return Connector("", type(connector), connector._kv_transfer_config).only_hands_over


def users_connectors(config: VllmConfig) -> Iterator[Connector]:
    """The user's connectors, with each `MultiConnector` replaced by its children."""
    return _connectors_in(config.kv_transfer_config)


def users_settings(transfer: KVTransferConfig | None) -> Iterator[KVTransferConfig]:
    """The same connectors' settings. To read those imports no connector."""
    if transfer is None or transfer.kv_connector is None or host.is_tier(vars(transfer)):
        return
    if transfer.kv_connector == "MultiConnector" and not transfer.kv_connector_module_path:
        for child in _children(transfer):
            yield from users_settings(child)
    else:
        yield transfer


def _connectors_in(transfer: KVTransferConfig | None) -> Iterator[Connector]:
    for settings in users_settings(transfer):
        kind = KVConnectorFactory.get_connector_class(settings)
        yield (connector := Connector(str(settings.kv_connector), kind, settings))
        # A subclass is an unknown connector, and has children too.
        for child in _children(settings) if connector.extends("MultiConnector") else ():
            yield from _connectors_in(child)


def _children(transfer: KVTransferConfig) -> list[KVTransferConfig]:
    children = transfer.kv_connector_extra_config.get("connectors") or ()
    return [KVTransferConfig(**child) for child in children]


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _has_checksums(config: VllmConfig) -> bool:
    return getattr(config.kv_transfer_config, "enable_kv_checksum", False)


def _why_rows_must_stay(connector: Connector) -> str | None:
    name = connector.name
    if connector.is_one_of(*_NIXL):
        # On the CPU platform the KV memory is the buffer.
        if connector.settings.kv_buffer_device == "cpu" and not current_platform.is_cpu():
            return (
                f"{name} sends its host buffer, which has only the blocks that a request has "
                'computed itself. Drop "kv_buffer_device" to have it'
            )
    elif connector.is_one_of(*_MOONCAKE):
        if connector.option("transfer_mode") == "layerwise":
            return f'{name} sends blocks while their request runs. Drop "transfer_mode" to have it'
    elif not connector.is_one_of(OFFLOADING, SIMPLE_OFFLOADING, "MooncakeStoreConnector"):
        return (
            f'{name} may use a running request\'s blocks at any time. Use the option "host", '
            "vLLM's own offloading, NIXL or Mooncake to have it"
        )
    return None


def _why_blocks_must_stay(connector: Connector) -> str | None:
    if connector.is_one_of(OFFLOADING, SIMPLE_OFFLOADING):
        return None
    return (
        f'{connector.name} may use blocks that kvtide cannot see it use. Use the option "host" or '
        "vLLM's own offloading to have them"
    )


def _num_blocks_given_back(
    connector: Connector, config: VllmConfig, cache: KVCacheConfig
) -> int | None:
    if connector.only_hands_over:
        return 0
    if connector.is_one_of(OFFLOADING):
        return _size_of_offloading(connector, config, cache)
    if connector.is_one_of(SIMPLE_OFFLOADING):
        return _size_of_simple_offloading(connector, config, cache)
    return None


def _size_of_offloading(
    connector: Connector, config: VllmConfig, cache: KVCacheConfig
) -> int | None:
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
        build_offloading_config,
    )
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    spec_name = connector.option("spec_name", "CPUOffloadingSpec")
    is_in_memory = spec_name in ("CPUOffloadingSpec", "TieringOffloadingSpec")
    if not is_in_memory or connector.option("secondary_tiers"):
        return None
    own_config = copy.copy(config)
    own_config.kv_transfer_config = connector.settings
    spec = CPUOffloadingSpec(build_offloading_config(own_config, cache))
    is_round_trip = spec.access_mode.can_read and spec.access_mode.can_write
    return spec.num_chunks * spec.blocks_per_chunk if is_round_trip else 0


def _size_of_simple_offloading(
    connector: Connector, config: VllmConfig, cache: KVCacheConfig
) -> int:
    from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
        DEFAULT_CPU_CAPACITY_BYTES,
    )

    if not config.cache_config.enable_prefix_caching:
        return 0
    if num_blocks := connector.option("num_cpu_blocks"):
        return int(num_blocks)
    if connector.option("kv_offload_backend") == "disk":
        worker_bytes = connector.option("disk_capacity_bytes", 100 * 2**30)
    else:
        total = int(connector.option("cpu_bytes_to_use", DEFAULT_CPU_CAPACITY_BYTES))
        share = total // config.parallel_config.world_size
        worker_bytes = connector.option("cpu_bytes_to_use_per_rank", share)
    return int(worker_bytes) // host.block_bytes(cache)
