"""The upkeep of the draft log and the checkpoints between steps.

vLLM is left to believe that no draft is ever accepted. So when a request changes column, it copies
the block as it is, and the pending log entries, which belong to the request, apply to the copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from kvtide import kernels
from kvtide.vllm import _patches
from kvtide.vllm._gdn.boundaries import Boundaries
from kvtide.vllm._gdn.layer import ReplayingLayer
from kvtide.vllm._host.config import users_connectors


class ReplayingModelState(MambaHybridModelState):
    _runner: Any
    _records: kernels.Records
    _layers: Sequence[ReplayingLayer]
    _has_connector: bool
    _request_numbers: Tensor
    _committer: kernels.Committer | None

    @classmethod
    def install(
        cls, runner: Any, records: kernels.Records, layers: Sequence[ReplayingLayer]
    ) -> None:
        state = runner.model_state
        state.__class__ = cls
        state._runner, state._records, state._layers = runner, records, layers
        state._has_connector = bool(users_connectors(state.vllm_config))
        state._request_numbers = torch.arange(
            state.max_num_reqs, dtype=torch.int32, device=state.device
        )

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, block_tables: BlockTables
    ) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        groups = enumerate(kv_cache_config.kv_cache_groups)
        group_of = {name: number for number, group in groups for name in group.layer_names}
        numbers = sorted({group_of[layer.prefix] for layer in self._layers})
        for number in numbers:
            for group in self._runner.attn_groups[number]:
                group.get_metadata_builder(0).num_speculative_blocks = 0
        self._groups = [numbers.index(group_of[layer.prefix]) for layer in self._layers]
        self._boundaries = Boundaries(
            [block_tables.block_tables[number].gpu for number in numbers],
            self._mamba_state_idx_gpu if self.prefix_caching else None,
            kv_cache_config.kv_cache_groups[numbers[0]].block_size,
        )
        # The committer is made at the first step, or it would keep a profiling run's cache alive.
        self._committer = None

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        self._records.forget(req_index)

    def preprocess_state(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> None:
        super().preprocess_state(input_batch, *args, **kwargs)
        self._starts = input_batch.query_start_loc[: input_batch.num_reqs + 1]

    def prepare_attn(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Builds the attention metadata, with request numbers in place of the accepted counts.

        vLLM brings each row's count to the layers in a buffer that CUDA graphs can read. The draft
        log knows the counts already, and the layers need the request numbers to index it.
        """
        with _patches.patched(self, "num_accepted_tokens_gpu", self._request_numbers):
            return super().prepare_attn(*args, **kwargs)

    def postprocess_state(
        self,
        idx_mapping: Tensor,
        num_sampled: Tensor | int,
        num_computed_tokens: Tensor | None = None,
    ) -> None:
        # Only pipeline parallelism passes anything else.
        assert isinstance(num_sampled, Tensor)
        assert num_computed_tokens is not None
        self._records.accept(self._starts, idx_mapping, num_sampled)
        if not (self.prefix_caching or self._has_connector):
            return
        if self._committer is None:
            states = [layer.states for layer in self._layers]
            self._committer = kernels.Committer(self._records, states, self._groups)
        running, checkpoints, counts = self._boundaries.find(
            idx_mapping, num_sampled, num_computed_tokens
        )
        self._committer.commit(idx_mapping, running, checkpoints, counts)
        if self._has_connector:  # A user's connector may read a running state at any time.
            self._committer.flush(idx_mapping, running)
