"""Small configs of the models whose caches are not plain, with the blocks that vLLM gives them.

`make test-long` checks these against vLLM. They are for its default of 64 tokens in a block.
"""

from typing import Any, NamedTuple


class Sized(NamedTuple):
    config: dict[str, Any]
    block_bytes: int
    block_sizes: dict[int, int]
    """The number of groups with each block size."""


_SMALL = {
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 16,
    "vocab_size": 256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
_GROUPED = _SMALL | {"num_key_value_heads": 4, "head_dim": 128}
_LATENT = _SMALL | {
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 6,
}
_SPARSE = _LATENT | {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}
_GEMMA = _GROUPED | {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 512,
    "global_head_dim": 256,
    "hidden_size_per_layer_input": 0,
}
_FP8_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}


def _model(architecture: str, model_type: str, *parts: dict[str, Any]) -> dict[str, Any]:
    config = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return config | {key: value for part in parts for key, value in part.items()}


CONFIGS = {
    "a declared fp8 cache": Sized(
        _model(
            "DeepseekV3",
            "deepseek_v3",
            _LATENT,
            {
                "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}
                | _FP8_CACHE
            },
        ),
        64 * 6 * 576,
        {64: 1},
    ),
    "DeepSeek-V3.2": Sized(
        _model("DeepseekV32", "deepseek_v32", _SPARSE), 64 * 6 * (1152 + 132), {64: 1}
    ),
    "GLM-5 with shared indexers": Sized(
        _model("GlmMoeDsa", "glm_moe_dsa", _SPARSE, {"index_topk_freq": 4}),
        64 * (6 * 1152 + 3 * 132),
        {64: 1},
    ),
    "MiniMax-M2": Sized(
        _model(
            "MiniMaxM2",
            "minimax_m2",
            _GROUPED,
            {"attn_type_list": [1] * 6, "rotary_dim": 64, "scoring_func": "sigmoid"},
        ),
        64 * 6 * 2048,
        {64: 1},
    ),
    "MiniMax-M3": Sized(
        _model(
            "MiniMaxM3Sparse",
            "minimax_m3_vl_text",
            _GROUPED,
            {
                "moe_layer_freq": [0] * 6,
                "sparse_attention_config": {
                    "sparse_attention_freq": [0, 0, 1, 1, 1, 1],
                    "sparse_index_dim": 128,
                },
            },
        ),
        128 * (6 * 2048 + 4 * 256),
        {128: 1},
    ),
    "Gemma 4": Sized(
        _model(
            "Gemma4",
            "gemma4_text",
            _GEMMA,
            {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        ),
        64 * 2 * 2048,
        {64: 2, 128: 1},
    ),
    "Gemma 4 with shared layers": Sized(
        _model("Gemma4", "gemma4_text", _GEMMA, {"num_kv_shared_layers": 3}),
        64 * 4096,
        {64: 1, 128: 2},
    ),
}
