"""The host tier as a KV connector, which stands for vLLM's simple CPU offloading."""

from typing import TYPE_CHECKING, Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import simple_cpu_offload_connector as stock
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata

from kvtide.vllm._host.config import bytes_per_worker, num_host_blocks
from kvtide.vllm._host.worker import HostWorker

if TYPE_CHECKING:
    from kvtide.vllm._host.tier import Tier


class HostTierConnector(stock.SimpleCPUOffloadConnector):
    """With no `scheduler_manager`, the scheduler's methods that this inherits do nothing."""

    _tier: "Tier"

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self.scheduler_manager = self.worker_handler = None
        if role is KVConnectorRole.WORKER:
            self.worker_handler = HostWorker(
                vllm_config,
                kv_cache_config,
                bytes_per_worker(vllm_config),
                num_cpu_blocks=num_host_blocks(vllm_config, kv_cache_config),
            )

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """Whole blocks come back as this engine wrote them, so attention keeps its fast paths."""
        return True

    @property
    def has_unordered_loads(self) -> bool:
        """vLLM would tell this from the role, and the tier has none."""
        return True

    # The scheduler's side

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._tier = kv_cache_manager.host

    def on_new_request(self, request: Request) -> None:
        self._tier.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        """vLLM would go by what the client says. To vLLM, the tier loads for no request."""
        return False

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """None makes the scheduler pass the request over in this step."""
        return None if self._tier.is_loading(request, num_computed_tokens) else 0, False

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> SimpleCPUOffloadMetadata:
        return self._tier.start_transfers(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._tier.finish_transfers(connector_output)

    def has_pending_block_frees(self) -> bool:
        return self._tier.core.awaits_copies

    def has_pending_push_work(self) -> bool:
        return self._tier.has_work

    def reset_cache(self) -> bool:
        """The manager's reset has cleared the host too."""
        return True

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """The tier's figures are among kvtide's own metrics."""


# vLLM looks the class up here by the name in the config, which `config` explains.
SimpleCPUOffloadConnector = HostTierConnector


def wait_for_copies(worker: object, timeout_s: float) -> dict[int, bool]:
    """Runs in each worker, through `collective_rpc`."""
    return host_worker().wait_for_copies(timeout_s)


def host_worker() -> HostWorker:
    """This worker's side of the tier, which is the first of its connectors."""
    connector: Any = get_kv_transfer_group()
    handler: HostWorker = getattr(connector, "sub_connectors", [connector])[0].worker_handler
    return handler
