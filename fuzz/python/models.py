"""A config.json is refused with a reason, or else it gives a layout that the core accepts."""

import inspect
import json
import re

import atheris
from mutations import damaged, edited, fuzz, require_explained

with atheris.instrument_imports(include=["kvtide"]):
    from kvtide._native import Manager
    from kvtide.replay import _config, _model
    from kvtide.replay._geometry import Geometry
    from kvtide.replay._hub import parse_model

# Every key and value that the parser knows.
WORDS = sorted(set(re.findall(r'"(\w+)"', inspect.getsource(_model) + inspect.getsource(_config))))
DENSE = {"num_hidden_layers": 8, "hidden_size": 64, "num_attention_heads": 4}
SEEDS = [
    DENSE,
    DENSE | {"sliding_window": 32, "use_sliding_window": True},
    DENSE | {"kv_lora_rank": 16, "qk_rope_head_dim": 4},
    DENSE
    | {
        "model_type": "deepseek_v32",
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "index_head_dim": 8,
    },
    DENSE | {"model_type": "minimax_m3", "sparse_attention_config": {"sparse_attention_freq": [1]}},
    DENSE | {"model_type": "gemma4_text", "quantization_config": {"kv_cache_quant_algo": "FP8"}},
    DENSE | {"model_type": "qwen3_next"} | {key: 4 for key in WORDS if key.startswith("linear_")},
    DENSE | {"hybrid_override_pattern": "M*-M"} | {key: 4 for key in WORDS if "mamba_" in key},
]


def check(source):
    config = edited(source, source.PickValueInList(SEEDS), WORDS)
    if source.ConsumeBool():
        config = edited(source, {"text_config": config}, WORDS)
    try:
        model = parse_model(damaged(source, json.dumps(config).encode()), "config.json")
        geometry = Geometry.of(model, 16, source.PickValueInList([1, 2]))
    except ValueError as error:
        require_explained(error)
        return
    assert geometry.block_bytes > 0
    Manager(geometry.layout(2, "lru"))


if __name__ == "__main__":
    fuzz(check)
