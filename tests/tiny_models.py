"""Random models, small enough to build in a test, with the kinds of layer that SmolLM2 lacks."""

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 32
WINDOW = 24

_WIDTH = 64
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


def save_gated_delta_net(folder, key_heads=2):
    """Qwen3.5 with three GDN layers, one of attention and an MTP head.

    A state takes more room than the keys and values of 16 tokens, so vLLM derives blocks of 32.
    """
    config = transformers.Qwen3_5TextConfig(
        **_SHAPE,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        linear_num_key_heads=key_heads,
        linear_num_value_heads=2 * key_heads,
        linear_key_head_dim=8,
        linear_value_head_dim=48 // key_heads,
        mtp_num_hidden_layers=1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    )
    model = _build(config)
    with torch.no_grad():
        # The last token then mostly decides the next, so drafts are often right, but not always.
        model.model.embed_tokens.weight *= 25
        # States then fade slowly, so a wrong one still shows many tokens later.
        for layer in model.model.layers[:3]:
            layer.linear_attn.A_log.fill_(-4)
    model.save_pretrained(folder)

    # transformers has no MTP head, so it is added to the saved weights.
    file = folder / "model.safetensors"
    save_file(load_file(file) | _draft_head(model.model.layers[3]), file, {"format": "pt"})
    return folder


def save_sliding_window(folder):
    """Gemma 3 with a window, which is no multiple of the block size, in every other layer."""
    config = transformers.Gemma3TextConfig(
        **_SHAPE,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        query_pre_attn_scalar=16,
    )
    _build(config).save_pretrained(folder)
    return folder


def save_dense(folder):
    """Its blocks are large, 128 KiB, so that a few prompts fill megabytes."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=4, head_dim=128, **sizes
    )
    _build(config).save_pretrained(folder)
    return folder


def _build(config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _draft_head(layer):
    """Guesses mainly from the last token's embedding, through a faint copy of `layer`."""
    weights = {f"layers.0.{name}": weight / 4 for name, weight in layer.state_dict().items()}
    weights["fc.weight"] = torch.hstack((torch.eye(_WIDTH), torch.eye(_WIDTH) / 8))
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights[f"{norm}.weight"] = torch.zeros(_WIDTH)  # Qwen3.5 scales by one plus this.
    return {f"mtp.{name}": weight for name, weight in weights.items()}
