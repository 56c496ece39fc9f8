"""`kvtide verify`'s random models, in the shapes that the tests count on."""

from kvtide.verify import _tiny

VOCABULARY = _tiny.VOCABULARY
WINDOW = _tiny.WINDOW

_SMALL = {"head_dim": 16, "max_position_embeddings": 512}


def save_gated_delta_net(folder, key_heads=2):
    """A state takes more room than the keys and values of 16 tokens, so blocks have 32."""
    return _tiny.save_hybrid(
        folder,
        **_SMALL,
        linear_num_key_heads=key_heads,
        linear_num_value_heads=2 * key_heads,
        linear_key_head_dim=8,
        linear_value_head_dim=48 // key_heads,
    )


def save_sliding_window(folder):
    return _tiny.save_window(folder, **_SMALL)


def save_dense(folder):
    """Its blocks are large, 128 KiB, so that a few prompts fill megabytes."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 4}
    return _tiny.save_dense(folder, **sizes, initializer_range=0.02)
