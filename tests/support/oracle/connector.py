"""A KV connector that uses only block ids. The checked worker does its loading."""

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


def transfer_config(on_failure="recompute"):
    return KVTransferConfig(
        kv_connector="CheckedConnector",
        kv_connector_module_path=__name__,
        kv_role="kv_consumer",
        kv_load_failure_policy=on_failure,
    )


class CheckedConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.offers = {}
        """For each request, how far the store can take it and whether it loads asynchronously."""
        self.loads = []
        self.unhashed = {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        end, is_async = self.offers.get(request.request_id, (0, False))
        return max(end - num_computed_tokens, 0), is_async and end > num_computed_tokens

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            end, is_async = self.offers.pop(request.request_id)
            start = end - num_external_tokens
            self.loads.append((request, blocks.get_block_ids(), start, end, is_async))
            self.unhashed[request.request_id] = blocks.get_unhashed_block_ids_all_groups()

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        self.offers.pop(request.request_id, None)
        self.unhashed.pop(request.request_id, None)
        return False, None

    def _on_the_worker(self, *args, **kwargs):
        raise AssertionError("only the scheduler's side runs here")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _on_the_worker
