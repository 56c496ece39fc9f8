"""What a model keeps in the cache, worked out from its config.json."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kvtide.replay._fields import first_key, show, whole_number

FULL, WINDOW, CHUNKED, STATE = "full attention", "sliding window", "chunked local", "state"

_MAX_LAYERS, _MAX_DIMENSION = 1 << 10, 1 << 24
_NESTINGS = ("text_config", "llm_config", "language_config", "thinker_config")
_LAYER_TYPES = {
    **dict.fromkeys(["full_attention", "attention", "*", "G"], (FULL,)),
    **dict.fromkeys(["sliding_attention", "L"], (WINDOW,)),
    **dict.fromkeys(["linear_attention", "mamba", "M"], (STATE,)),
    **dict.fromkeys(["mlp", "moe", "-", "E"], ()),
    "chunked_attention": (CHUNKED,),
}
# A config.json may leave out what equals the default of its class in transformers.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS: dict[str, dict[str, object]] = {
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "qwen3_next": {"full_attention_interval": 4},
}
# These keys mark layers whose size is unknown here. They are refused, as a guess would not show.
_UNKNOWN_CACHES = re.compile(
    r"attn_layer_period|block_configs|compress_ratios?|cross_attention_layers|global_head_dim"
    r"|hybrid_layer_pattern|index_head_dim|is_encoder_decoder|linear_attn_config"
    r"|num_kv_shared_layers|per_layer_config|swa_head_dim"
)
_RECURRENT = re.compile(r"(mamba|ssm|linear|conv)_.*|attn_type_list|layer_group_size|state_size")


@dataclass(frozen=True)
class Model:
    layers: Mapping[str, int]
    """The number of layers of each kind."""
    values_per_token: int
    """The values that one attention layer caches for a token."""
    window: int = 0
    chunk: int = 0
    state_bytes: int = 0
    """The size of one recurrent layer's state."""
    state_alignment: int = 1
    """The tokens that the recurrent kernels take at a time on CUDA. It divides the block size."""

    @classmethod
    def from_config(cls, config: object) -> Self:
        fields = _Config(config)
        for key in filter(_UNKNOWN_CACHES.fullmatch, fields.keys):
            raise ValueError(f"it has {key}, and replay cannot size such layers")
        layers = Counter(_layer_kinds(fields))
        if not layers.keys() - {STATE}:
            raise ValueError("it has no attention layers, so its pool has no size in tokens")
        is_delta_net = fields.has("linear_num_value_heads")
        return cls(
            layers=dict(sorted(layers.items())),
            values_per_token=_values_per_token(fields),
            window=fields.size("sliding_window") if WINDOW in layers else 0,
            chunk=fields.size("attention_chunk_size") if CHUNKED in layers else 0,
            state_bytes=_state_bytes(fields) if STATE in layers else 0,
            state_alignment=64 if is_delta_net else 1,
        )


class _Config:
    """The language model's part of a config."""

    def __init__(self, config: object) -> None:
        while isinstance(config, dict) and (key := first_key(config, *_NESTINGS)):
            config = config[key]
        if not isinstance(config, dict):
            raise ValueError(f"expected a JSON object, got {show(config)}")
        self._fields: dict[str, Any] = _DEFAULTS.get(str(config.get("model_type")), {}) | config
        self.keys = [key for key, value in self._fields.items() if value]

    def get(self, *keys: str) -> Any:
        return self._fields.get(first_key(self._fields, *keys) or "")

    def has(self, *keys: str) -> bool:
        return bool(self.get(*keys))

    def size(self, *keys: str, default: int | None = None, most: int = _MAX_DIMENSION) -> int:
        """The value under the first of these names that has one."""
        if (key := first_key(self._fields, *keys)) is not None:
            return whole_number(key, self._fields[key], 1, most)
        if default is None:
            raise ValueError(f"it has no {keys[0]}")
        return default


def _layer_kinds(config: _Config) -> list[str]:
    listed = config.get("layer_types", "layers_block_type", "hybrid_override_pattern")
    kinds = _implied_kinds(config) if listed is None else _listed_kinds(listed)
    if STATE not in kinds and listed is None:
        for key in filter(_RECURRENT.fullmatch, config.keys):
            raise ValueError(f"it has {show(key)}, but no layer_types to place recurrent layers")
    return kinds


def _listed_kinds(names: object) -> list[str]:
    if not isinstance(names, list | str) or len(names) > _MAX_LAYERS:
        raise ValueError(f"layer_types must list up to {_MAX_LAYERS} layers, got {show(names)}")
    for name in names:
        if not isinstance(name, str) or name not in _LAYER_TYPES:
            raise ValueError(f"replay cannot size layers of the type {show(name)}")
    return [kind for name in names for kind in _LAYER_TYPES[name]]


def _implied_kinds(config: _Config) -> list[str]:
    count = config.size("num_hidden_layers", "n_layer", "n_layers", "num_layers", most=_MAX_LAYERS)

    def full_every(period: int, otherwise: str) -> list[str]:
        return [otherwise if number % period else FULL for number in range(1, count + 1)]

    if config.get("model_type") == "falcon_h1":
        return [FULL, STATE] * count
    if config.has("full_attention_interval"):
        return full_every(config.size("full_attention_interval"), STATE)
    if config.has("attention_chunk_size"):
        return full_every(config.size("no_rope_layer_interval", default=4), CHUNKED)
    if not config.has("sliding_window") or config.get("use_sliding_window") is False:
        return [FULL] * count
    if isinstance(pattern := config.get("sliding_window_pattern"), str) and pattern.isalpha():
        return _listed_kinds((pattern[:count] * count)[:count])
    if pattern:
        return full_every(config.size("sliding_window_pattern"), WINDOW)
    window = config.size("sliding_window")
    if window >= config.size("max_position_embeddings", default=window + 1, most=2**63):
        return [FULL] * count
    if config.has("use_sliding_window") and config.has("max_window_layers"):
        first = config.size("max_window_layers")
        return [FULL if layer < first else WINDOW for layer in range(count)]
    return [WINDOW] * count


def _values_per_token(config: _Config) -> int:
    if config.get("model_type") == "minicpm3":
        raise ValueError("vLLM expands minicpm3's latent vectors, and replay cannot size that")
    if config.has("kv_lora_rank"):
        # Latent attention keeps one vector, which all heads expand into keys and values.
        return config.size("kv_lora_rank") + config.size("qk_rope_head_dim")
    num_heads = config.size("num_attention_heads", "n_head", "n_heads")
    if config.has("head_dim", "attention_head_dim", "kv_channels"):
        key_size = config.size("head_dim", "attention_head_dim", "kv_channels")
    else:
        key_size = max(config.size("hidden_size", "n_embd", "d_model") // num_heads, 1)
    if config.size("v_head_dim", default=key_size) != key_size:
        raise ValueError("it has a v_head_dim of its own, and replay cannot size such layers")
    names = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
    num_kv_heads = config.size(*names, "num_attention_groups", default=num_heads)
    if config.has("multi_query") and not config.has("new_decoder_architecture"):
        num_kv_heads = 1
    return 2 * num_kv_heads * key_size


def _state_bytes(config: _Config) -> int:
    """The inputs that the convolution still needs, in 16 bits, and a matrix for each head."""
    if config.has("linear_num_value_heads"):
        key_size = config.size("linear_key_head_dim")
        width = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
        num_groups = config.size("linear_num_key_heads")
        kernel = config.size("linear_conv_kernel_dim")
    else:
        key_size = config.size("mamba_d_state", "ssm_state_size")
        num_heads = config.size("mamba_n_heads", "mamba_num_heads")
        width = num_heads * config.size("mamba_d_head", "mamba_head_dim")
        num_groups = config.size("mamba_n_groups", "n_groups")
        kernel = config.size("mamba_d_conv", "conv_kernel")
    is_float32 = config.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    convolution = (kernel - 1) * (width + 2 * num_groups * key_size)
    return 2 * convolution + (4 if is_float32 else 2) * width * key_size
