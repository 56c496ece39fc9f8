"""vLLM's layer, with its speculative rows taken out and given to the kernels."""

import functools
from dataclasses import asdict, replace
from typing import Any, cast

from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from kvtide import kernels


def find_layers(config: VllmConfig) -> list[QwenGatedDeltaNetAttention]:
    return list(get_layers_from_vllm_config(config, QwenGatedDeltaNetAttention).values())


def shape_of(layer: QwenGatedDeltaNetAttention) -> kernels.Shape:
    heads = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
    return kernels.Shape(*heads, layer.head_k_dim, layer.head_v_dim, layer.num_spec)


class ReplayingLayer(QwenGatedDeltaNetAttention):
    _shape: kernels.Shape
    _records: kernels.Records
    _number: int

    @staticmethod
    def install(
        stock: QwenGatedDeltaNetAttention, records: kernels.Records, number: int
    ) -> "ReplayingLayer":
        stock.__class__ = _in_front_of(type(stock))
        layer = cast(ReplayingLayer, stock)
        layer._shape, layer._records, layer._number = shape_of(stock), records, number
        return layer

    @property
    def states(self) -> kernels.States:
        conv, recurrent = self.kv_cache
        return kernels.States(conv.mT if is_conv_state_dim_first() else conv, recurrent)

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        stock = super().get_kv_cache_config(vllm_config)
        assert stock is not None
        params = asdict(stock.manager_config.params) | {"num_speculative_blocks": 0}
        return MambaManager.layer_config(stock.spec, **params)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        batches: Any = get_forward_context().attn_metadata
        batch = batches.get(self.prefix) if isinstance(batches, dict) else None
        if batch is None or not batch.num_spec_decodes:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
            return
        self._verify(batch, self._shape.split(mixed_qkv, a, b), core_attn_out)
        if batch.num_prefills:
            index = batch.non_spec_token_indx
            outputs = core_attn_out.new_empty(len(index), *core_attn_out.shape[1:])
            batches[self.prefix] = _only_prefills(batch)
            try:
                qkv, b, a = (tensor.index_select(0, index) for tensor in (mixed_qkv, b, a))
                super()._forward_core(qkv, b, a, outputs)
            finally:
                batches[self.prefix] = batch
            core_attn_out.index_copy_(0, index, outputs)

    def _forward_core_decode_spec_fused_norm(
        self,
        mixed_qkv: Tensor,
        b: Tensor,
        a: Tensor,
        output_gate: Tensor,
        core_attn_out: Tensor,
        attn_metadata: Any,
    ) -> None:
        """Verifies a batch of drafts alone, where vLLM would fuse the gated norm into its kernel.

        For any other batch, vLLM calls `_forward_core` and then its own kernel for the norm.
        """
        stock: Any = self.norm
        norm = kernels.GatedNorm(output_gate, stock.weight, stock.eps, stock.activation)
        self._verify(attn_metadata, self._shape.split(mixed_qkv, a, b), core_attn_out, norm)

    def _verify(
        self, batch: Any, tokens: kernels.Tokens, out: Tensor, norm: kernels.GatedNorm | None = None
    ) -> None:
        """Verifies the drafts in two launches, on views of vLLM's buffers for CUDA graphs."""
        num_rows, (conv_states, recurrent_states) = batch.num_spec_decodes, self.states
        rows = kernels.Rows(
            starts=batch.spec_query_start_loc[: num_rows + 1],
            slots=batch.spec_state_indices_tensor[:num_rows, 0],
            requests=batch.num_accepted_tokens[:num_rows],  # See ReplayingModelState.prepare_attn.
            tokens=batch.spec_token_indx if batch.num_prefills else None,
        )
        conv_weights = cast(Tensor, self.conv1d.weight).flatten(1)
        gates = kernels.Gates(self.A_log, self.dt_bias, self.beta_scale)
        kernels.convolve(tokens, conv_weights, conv_states, rows, self._records)
        kernels.recur(tokens, gates, recurrent_states, rows, self._records, self._number, out, norm)


@functools.cache
def _in_front_of(stock: type) -> type[ReplayingLayer]:
    return type(stock.__name__, (ReplayingLayer, stock), {})


def _only_prefills(batch: Any) -> Any:
    """A mixed batch's metadata without its drafts. vLLM counts all other rows as prefills."""
    return replace(
        batch,
        num_actual_tokens=batch.num_prefill_tokens,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        spec_query_start_loc=None,
        spec_sequence_masks=None,
        spec_token_indx=None,
        non_spec_token_indx=None,
    )
