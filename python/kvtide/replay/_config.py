"""Values in a model's config.json, under whichever names its maker chose."""

from collections.abc import Mapping
from typing import Any

from kvtide.replay._fields import first_key, show, whole_number

MAX_LAYERS = 1 << 10

_MAX_DIMENSION = 1 << 24
_NESTINGS = ("text_config", "llm_config", "language_config", "thinker_config")
# A config.json may leave out what equals the default of its class in transformers.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS: dict[str, dict[str, object]] = {
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "gemma3n_text": _GEMMA
    | {"num_key_value_heads": 2, "num_kv_shared_layers": 15, "sliding_window_pattern": 5},
    "gemma4_text": _GEMMA
    | {"global_head_dim": 512, "sliding_window": 512, "sliding_window_pattern": 6},
    "gpt_oss": {"sliding_window_pattern": 2},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "qwen3_next": {"full_attention_interval": 4},
}


class Config:
    """The language model's part of a config."""

    def __init__(self, config: object) -> None:
        self.quantization: object = None
        """The outermost `quantization_config`, which is for the whole checkpoint."""
        while isinstance(config, dict):
            self.quantization = self.quantization or config.get("quantization_config")
            if (key := first_key(config, *_NESTINGS)) is None:
                break
            config = config[key]
        if not isinstance(config, dict):
            raise ValueError(f"expected a JSON object, got {show(config)}")
        self.fields: dict[str, Any] = _DEFAULTS.get(str(config.get("model_type")), {}) | config
        self.keys = [key for key, value in self.fields.items() if value]

    def with_values(self, values: Mapping[str, object]) -> "Config":
        """A copy in which these keys have other values, where they have any."""
        return Config(self.fields | {key: it for key, it in values.items() if it is not None})

    def get(self, *keys: str) -> Any:
        return self.fields.get(first_key(self.fields, *keys) or "")

    def has(self, *keys: str) -> bool:
        return bool(self.get(*keys))

    def size(self, *keys: str, default: int | None = None, most: int = _MAX_DIMENSION) -> int:
        """The value under the first of these names that has one."""
        if (key := first_key(self.fields, *keys)) is not None:
            return whole_number(key, self.fields[key], 1, most)
        if default is None:
            raise ValueError(f"it has no {keys[0]}")
        return default

    def per_layer(self, key: str) -> list[Any]:
        """A list, or a text with a letter for each layer."""
        if not isinstance(items := self.get(key), list | str) or len(items) > MAX_LAYERS:
            raise ValueError(f"{key} must list up to {MAX_LAYERS} layers, got {show(items)}")
        return list(items)

    def flags(self, key: str) -> list[int]:
        """A 0 or a 1 for each layer."""
        return [whole_number(f"an item of {key}", it, 0, 1) for it in self.per_layer(key)]
