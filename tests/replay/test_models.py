"""From a config.json to blocks and bytes. `test_beside_vllm.py` has vLLM's own answers."""

import json
import sys
from collections import Counter

import pytest
from transformers import AutoConfig

from kvtide.replay._geometry import Geometry
from kvtide.replay._hub import load_model, parse_model
from kvtide.replay._sizing import Sizing
from support.model_configs import CONFIGS

KIB = 1024
GQA = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
MLA = GQA | {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
DELTA_NET = GQA | {
    "model_type": "qwen3_next",
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
NEMOTRON = GQA | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*EM-M*",
    "mamba_num_heads": 128,
    "mamba_head_dim": 80,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
MAMBA = {
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
WINDOWED = GQA | {"sliding_window": 4096}
FULL, WINDOW, CHUNKED, STATE = "full attention", "sliding window", "chunked local", "state"

# The config; then the block size, a token's bytes in one group, and the groups.
MODELS = {
    "gqa": (GQA, 16, 128 * KIB, {FULL: 1}),
    "mha": (GQA | {"num_key_value_heads": None}, 16, 512 * KIB, {FULL: 1}),
    "mqa": (GQA | {"multi_query": True}, 16, 16 * KIB, {FULL: 1}),
    "gpt-2": ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 16, 36 * KIB, {FULL: 1}),
    "own head size": (GQA | {"head_dim": 64}, 16, 64 * KIB, {FULL: 1}),
    "respelt": (GQA | {"hidden_size": "4096", "head_dim": 128.0}, 16, 128 * KIB, {FULL: 1}),
    "flags as text": (GQA | {"attn_type_list": ["1"] * 32}, 16, 128 * KIB, {FULL: 1}),
    "nested": ({"hidden_size": 1, "text_config": GQA}, 16, 128 * KIB, {FULL: 1}),
    "mla": (MLA, 16, 61 * 576 * 2, {FULL: 1}),
    "all windows": (WINDOWED, 16, 128 * KIB, {WINDOW: 1}),
    "window off": (WINDOWED | {"use_sliding_window": False}, 16, 128 * KIB, {FULL: 1}),
    "window too wide": (WINDOWED | {"max_position_embeddings": 4096}, 16, 128 * KIB, {FULL: 1}),
    "pattern": (WINDOWED | {"sliding_window_pattern": "LLLG"}, 16, 32 * KIB, {FULL: 1, WINDOW: 3}),
    "defaults left out": ({"text_config": GEMMA}, 16, 5 * 4 * KIB, {FULL: 1, WINDOW: 6}),
    "chunked": (GQA | {"attention_chunk_size": 8192}, 16, 32 * KIB, {FULL: 1, CHUNKED: 3}),
    "gdn": (DELTA_NET, 576, 24 * KIB, {FULL: 1, STATE: 3}),
    "gdn32": (DELTA_NET | {"mamba_ssm_dtype": "float32"}, 1088, 24 * KIB, {FULL: 1, STATE: 3}),
    "nemotron": (NEMOTRON, 1312, 8 * KIB, {FULL: 1, STATE: 2}),
    "granite": (
        GQA | MAMBA | {"layer_types": (["mamba"] * 9 + ["attention"]) * 4},
        528,
        16 * KIB,
        {FULL: 1, STATE: 9},
    ),
    "falcon": (GQA | MAMBA | {"model_type": "falcon_h1"}, 528, 128 * KIB, {FULL: 1, STATE: 1}),
}


def parse(config):
    return parse_model(json.dumps(config).encode(), "config.json")


@pytest.mark.parametrize("name", MODELS)
def test_a_models_blocks(name):
    config, block_size, token_bytes, groups = MODELS[name]
    geometry = Geometry.of(parse(config), 16, bytes_per_value=2)
    assert geometry.block_size == block_size
    assert geometry.block_bytes == block_size * token_bytes
    assert Counter(group.kind.name for group in geometry.groups) == groups


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_that_is_not_plain_has_the_blocks_that_vllm_gives_it(name):
    config, block_bytes, block_sizes = CONFIGS[name]
    geometry = Sizing(parse({"text_config": config}), "auto", 64).geometry(512)
    assert geometry.block_bytes == block_bytes
    assert Counter(group.block_size for group in geometry.groups) == block_sizes


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gpt_oss"])
def test_without_layer_types_the_layers_are_those_that_transformers_fills_in(model_type):
    config = AutoConfig.for_model(model_type).to_dict()
    assert parse(config | {"layer_types": None}).layers == parse(config).layers


def test_a_declared_cache_type_counts_unless_another_is_given(tmp_path):
    def token_bytes(dtype="auto"):
        sizing = Sizing(load_model(str(tmp_path)), dtype, 1)
        return sizing.geometry(1).block_bytes, sizing.assumptions(sizing.geometry(1))[0]

    def declare(algorithm):
        declared = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": algorithm}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))

    (tmp_path / "config.json").write_text(json.dumps(GQA))
    declare(None)
    assert token_bytes() == (128 * KIB, "A cached value has 16 bits, which is vLLM's default.")
    declare("FP8")
    assert token_bytes() == (64 * KIB, "A cached value has 8 bits, as the model declares.")
    declare("NVFP4")
    assert token_bytes("bfloat16")[0] == 128 * KIB
    with pytest.raises(ValueError, match="declares a cache of 4 bits"):
        token_bytes()


@pytest.mark.parametrize(
    ("config", "sentence"),
    [
        (MLA | {"model_type": "glm_moe_dsa", "index_head_dim": 128}, "is no Blackwell"),
        (GQA | {"sliding_window": 128}, "Every layer has a sliding window"),
    ],
)
def test_what_a_config_leaves_open_is_said(config, sentence):
    sizing = Sizing(parse(config), "auto", None)
    assert sentence in " ".join(sizing.assumptions(sizing.geometry(512)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "expected a JSON object"),
        ({}, "it has no num_hidden_layers"),
        ({"text_config": {"num_hidden_layers": 2}}, "it has no num_attention_heads"),
        (GQA | {"num_hidden_layers": 10**9}, "num_hidden_layers must be .* to 1,024"),
        (GQA | {"num_attention_heads": 0}, "num_attention_heads must be"),
        (GQA | {"num_key_value_heads": [8, 4]}, r"num_key_value_heads .* got \[8, 4\]"),
        (GQA | {"layer_types": ["conv"]}, "cannot size layers of the type 'conv'"),
        (GQA | {"layer_types": ["sliding_attention"]}, "it has no sliding_window"),
        (GQA | MAMBA | {"layer_types": ["mamba"]}, "no attention layers"),
        (GQA | MAMBA, "it has 'mamba_n_heads', but no layer_types"),
        (GQA | {"mamba_\x1b[2J": 1}, r"it has 'mamba_\\x1b\[2J'"),
        (GQA | {"v_head_dim": 64}, "it has a v_head_dim"),
        (MLA | {"model_type": "minicpm3"}, "expands minicpm3's latent"),
        (MLA | {"index_head_dim": 128}, "it has 'index_head_dim', and replay cannot size this"),
        (GQA | {"num_kv_shared_layers": 33}, "num_kv_shared_layers must be .* to 32"),
        (GQA | {"attn_type_list": [0, 1]}, "lightning attention"),
        (GQA | {"per_layer_config": {"0": {"head_dim": 8}}}, "it has a per_layer_config"),
        (GQA | {"layer_types": ["linear_attention", "attention"]}, "its recurrent layers"),
        (MLA | {"fp8_kv_cache": True}, "it has fp8_kv_cache"),
        (MLA | {"compress_ratios": [4]}, "it has compress_ratios"),
    ],
)
def test_what_cannot_be_sized_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=f"^'config.json': .*{message}"):
        parse(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_found_by_its_file_or_its_folder(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(GQA, indent=2), encoding, newline="\r\n")
    assert load_model(str(tmp_path)) == load_model(str(tmp_path / "config.json")) == parse(GQA)


def test_a_name_is_looked_up_on_the_hub():
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (model.layers, model.values_per_token) == ({FULL: 30}, 2 * 3 * 64)


def test_without_the_hubs_library_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        load_model("org/model")
    with pytest.raises(ValueError, match=r"the model's 'org/config\.json': No such file"):
        load_model("org/config.json")
