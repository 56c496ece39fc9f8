"""The host tier as a KV connector. Its workers' side is that of vLLM's simple CPU offloading."""

import time
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata
from vllm.v1.simple_kv_offload.worker import SimpleCPUOffloadWorker

from kvtide.vllm._host.config import bytes_per_worker, num_host_blocks

if TYPE_CHECKING:
    from kvtide.vllm._host.tier import Tier

_POLL_SECONDS = 0.001


class HostTierConnector(SimpleCPUOffloadConnector):
    """With no `scheduler_manager`, the scheduler's methods that this inherits do nothing."""

    _tier: "Tier"

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self.scheduler_manager = self.worker_handler = None
        if role is KVConnectorRole.WORKER:
            self.worker_handler = SimpleCPUOffloadWorker(
                vllm_config,
                kv_cache_config,
                bytes_per_worker(vllm_config),
                num_cpu_blocks=num_host_blocks(vllm_config, kv_cache_config),
            )

    # The workers' side

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        """Orders the step's loads after all that the device has been given so far.

        A block that is free can still be written: by a move, or by a drafter that runs after its
        step has been answered. vLLM calls this just before the forward pass, which the loads thus
        still overlap.
        """
        super().bind_connector_metadata(connector_metadata)
        assert self.worker_handler is not None
        if connector_metadata.load_gpu_blocks and (stream := self.worker_handler.load_stream):
            stream.wait_stream(torch.cuda.current_stream())

    def wait_for_copies(self) -> None:
        """A wait for the device would miss the copies that are still in their thread's queue."""
        handler = self.worker_handler
        assert handler is not None
        stores, loads = handler._pending_store_event_indices, handler._pending_load_event_indices
        for is_store, pending in ((True, stores), (False, loads)):
            while pending and handler._poll_stream_events(is_store) < max(pending):
                time.sleep(_POLL_SECONDS)

    # The scheduler's side

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._tier = kv_cache_manager.host

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """None makes the scheduler pass the request over in this step."""
        return None if self._tier.is_loading(request) else 0, False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> SimpleCPUOffloadMetadata:
        return self._tier.start_transfers(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._tier.finish_transfers(connector_output)

    def has_pending_block_frees(self) -> bool:
        return self._tier.core.awaits_copies

    def has_pending_push_work(self) -> bool:
        return self._tier.core.has_work

    def reset_cache(self) -> bool:
        """The manager's reset has cleared the host too."""
        return True

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """The tier's figures are among kvtide's own metrics."""


def wait_for_copies(worker: object) -> None:
    """Runs in each worker, through `collective_rpc`. The tier is the first of its connectors."""
    connector: Any = get_kv_transfer_group()
    getattr(connector, "sub_connectors", [connector])[0].wait_for_copies()
