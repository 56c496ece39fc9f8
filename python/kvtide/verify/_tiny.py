"""Tiny random models. They need no network, and their heads have sizes that GPU kernels take.

Each function's keywords replace fields of the model's config.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 32
# The window is no multiple of any block size.
WINDOW = 24

_WIDTH = 64
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


def save_dense(folder: Path, **fields: Any) -> Path:
    """Llama with two layers."""
    _build(transformers.LlamaConfig, {"num_hidden_layers": 2} | fields).save_pretrained(folder)
    return folder


def save_window(folder: Path, **fields: Any) -> Path:
    """Gemma 3 with a sliding window in every other layer."""
    own = {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": fields.get("head_dim", _SHAPE["head_dim"]),
    }
    _build(transformers.Gemma3TextConfig, own | fields).save_pretrained(folder)
    return folder


def save_hybrid(folder: Path, **fields: Any) -> Path:
    """Qwen3.5 with three Gated DeltaNet layers, one of attention and an MTP head."""
    own = {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
        },
    }
    model = _build(transformers.Qwen3_5TextConfig, own | fields)
    with torch.no_grad():
        # Large embeddings let the last token mostly decide the next, so drafts are often right.
        model.model.embed_tokens.weight *= 25
        # A slow decay keeps a wrong state visible many tokens later.
        for layer in model.model.layers[:3]:
            layer.linear_attn.A_log.fill_(-4)
    model.save_pretrained(folder)

    # The MTP head is added to the saved weights, since transformers has none.
    file = folder / "model.safetensors"
    save_file(load_file(file) | _draft_head(model.model.layers[3]), file, {"format": "pt"})
    return folder


def save(name: str, folder: Path, is_for_cpu: bool) -> Path:
    """Saves a tiny model by name. A CPU gets smaller states, and so shorter blocks and prompts."""
    if name == "hybrid" and is_for_cpu:
        return save_hybrid(folder, linear_key_head_dim=64, linear_value_head_dim=64)
    return {"dense": save_dense, "window": save_window, "hybrid": save_hybrid}[name](folder)


def _build(config_class: Any, fields: dict[str, Any]) -> Any:
    factory: Any = transformers.AutoModelForCausalLM
    # With no devices, saving the generator's state does not start CUDA.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return factory.from_config(config_class(**_SHAPE | fields), dtype=torch.float32)


def _draft_head(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The head guesses mainly from the last token's embedding, through a faint copy of `layer`."""
    weights = {f"layers.0.{name}": weight / 4 for name, weight in layer.state_dict().items()}
    weights["fc.weight"] = torch.hstack((torch.eye(_WIDTH), torch.eye(_WIDTH) / 8))
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights[f"{norm}.weight"] = torch.zeros(_WIDTH)  # Qwen3.5 scales by one plus this.
    return {f"mtp.{name}": weight for name, weight in weights.items()}
