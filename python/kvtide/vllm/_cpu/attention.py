"""Paged attention in plain torch, over the block tables and slots that a GPU kernel would read."""

from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)


class TorchAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[Any]] = ["auto"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["_TorchAttention"]:
        return _TorchAttention

    @staticmethod
    def get_builder_cls() -> type["_PassThroughBuilder"]:
        return _PassThroughBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        # Blocks are small, so that short prompts hit. vLLM enlarges them to hold a state.
        return 16

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class _PassThroughBuilder(AttentionMetadataBuilder[CommonAttentionMetadata]):
    # This method is abstract in the base class, though it is complete there.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        if common_attn_metadata.causal is not True:
            raise ValueError("KVTIDE_CPU=1 cannot run attention that is not causal. Use a GPU.")
        return common_attn_metadata


class _TorchAttention(AttentionImpl[Any]):
    """A layer's cache is `[block, kv_head, offset, key and value]`."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        extras.update(alibi_slopes=alibi_slopes, logits_soft_cap=logits_soft_cap or None)
        if unsupported := [name for name, value in extras.items() if value is not None]:
            raise ValueError(
                f"KVTIDE_CPU=1 cannot run attention with {' or '.join(unsupported)}. Use a GPU."
            )
        # vLLM prints these with the model.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = scale
        self._window = sliding_window

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        # Padding has a negative slot.
        (tokens,) = torch.where(slot_mapping >= 0)
        slots, block_size = slot_mapping[tokens], kv_cache.shape[2]
        entries = torch.cat((key[tokens], value[tokens]), dim=-1)
        kv_cache[slots // block_size, :, slots % block_size] = entries

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # This is a profiling run, before there is a cache.
            return output.zero_()
        spans = pairwise(attn_metadata.query_start_loc.tolist())
        lengths, tables = attn_metadata.seq_lens.tolist(), attn_metadata.block_table_tensor
        for (start, stop), length, table in zip(spans, lengths, tables, strict=False):
            if start < stop:
                output[start:stop] = self._attend(query[start:stop], kv_cache, table, length)
        return output

    def _attend(
        self, query: torch.Tensor, kv_cache: torch.Tensor, table: torch.Tensor, length: int
    ) -> torch.Tensor:
        """Attention for one request, whose queries are the last of its `length` tokens."""
        window = self._window or length
        # A block behind the first query's window may be another request's by now.
        oldest = max(0, length - len(query) - window + 1)
        positions, block_size = torch.arange(oldest, length), kv_cache.shape[2]
        distances = positions[-len(query) :, None] - positions
        entries = kv_cache[table[positions // block_size].long(), :, positions % block_size]
        keys, values = entries.transpose(0, 1).unsqueeze(0).chunk(2, dim=-1)
        attended = scaled_dot_product_attention(
            query.transpose(0, 1).unsqueeze(0),
            keys,
            values,
            attn_mask=(distances >= 0) & (distances < window),
            scale=self.scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1)
