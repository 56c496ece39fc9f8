"""What a model gives a GPU to compute and to read, worked out from its config.json."""

import math
import re
from typing import Any

from kvtide.replay._config import Config
from kvtide.replay._fields import first_line
from kvtide.replay._model import CHUNKED, STATE, WINDOW, Model
from kvtide.simulate._gpus import AttentionShape, Shape

_FOUR_BITS = re.compile(r"fp4|int4|w4a|awq|bits'?: 4|load_in_4bit'?: true", re.IGNORECASE)
_NUM_CHOSEN = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk")
_NUM_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")


def declared_weight_bits(quantization: object) -> int:
    """Checkpoints describe their quantization in many ways. All but a few mean 4 bits or 8."""
    if not quantization:
        return 16
    return 4 if _FOUR_BITS.search(str(quantization)) else 8


def shape_of(config: Config, model: Model, weight_bits: int, kv_bits: int) -> Shape:
    num_dense, num_routed, num_embedded = _count_parameters(config)
    routed_share = 0.0
    if num_routed:
        routed_share = min(config.size(*_NUM_CHOSEN) / config.size(*_NUM_EXPERTS), 1)
    # A chunk's tokens look back half a chunk on average.
    windows = {WINDOW: model.window, CHUNKED: model.chunk / 2}
    return Shape(
        flops_per_token=2 * (num_dense + routed_share * num_routed),
        weight_bytes=(num_dense + num_routed + num_embedded) * weight_bits / 8,
        attention=[
            AttentionShape(
                num_layers * _flops_per_pair(config),
                num_layers * model.token_bytes(kind, kv_bits // 8),
                windows.get(kind, math.inf),
            )
            for kind, num_layers in model.layers.items()
            if kind != STATE
        ],
        computes_in_8_bits=weight_bits == 8,
        expert_bytes=num_routed * weight_bits / 8,
        routed_share=routed_share,
        state_bytes=model.layers.get(STATE, 0) * model.state_bytes,
        num_kv_heads=_num_kv_heads(config),
        has_sparse_attention=model.index_bytes > 0,
    )


def _num_kv_heads(config: Config) -> int:
    if config.has("kv_lora_rank"):
        return 1
    return config.size("num_key_value_heads", "num_attention_heads", "n_head", "n_heads")


def _flops_per_pair(config: Config) -> int:
    num_heads = config.size("num_attention_heads", "n_head", "n_heads")
    if config.has("kv_lora_rank"):
        key_size = config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim")
        return 2 * num_heads * (key_size + config.size("v_head_dim"))
    if config.has("head_dim"):
        return 4 * num_heads * config.size("head_dim")
    return 4 * config.size("hidden_size", "n_embd", "d_model")


def _count_parameters(config: Config) -> tuple[int, int, int]:
    """Those that every token meets, the routed experts', and the embeddings' in both directions."""
    import torch
    import transformers

    auto: Any = transformers.AutoModel
    try:
        described = transformers.AutoConfig.for_model(**config.fields)
        # Tensors on this device have shapes and no memory.
        with torch.device("meta"):
            built = auto.from_config(described, trust_remote_code=False)
    except Exception as error:  # Each of its models refuses a config in its own way.
        raise ValueError(
            f"transformers cannot count this model's parameters ({first_line(error)[:100]}). "
            "Simulate a server's recording, which has its own step costs"
        ) from None
    sizes = {name: parameter.numel() for name, parameter in built.named_parameters()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    embedded = sum(size for name, size in sizes.items() if "embed" in name)
    # `AutoModel` has no output layer.
    output = 0 if getattr(described, "tie_word_embeddings", False) else embedded
    return sum(sizes.values()) - routed - embedded, routed, embedded + output
