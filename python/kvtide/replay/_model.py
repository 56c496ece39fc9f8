"""What a model keeps in the cache, worked out from its config.json."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvtide.replay._config import MAX_LAYERS, Config
from kvtide.replay._fields import first_key, show, whole_number

FULL, WINDOW, CHUNKED, STATE = "full attention", "sliding window", "chunked local", "state"

_SPARSE_TYPES = ("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse")
_LAYER_TYPES = {
    **dict.fromkeys(["full_attention", "attention", "*", "G", *_SPARSE_TYPES], (FULL,)),
    **dict.fromkeys(["sliding_attention", "L"], (WINDOW,)),
    **dict.fromkeys(["linear_attention", "mamba", "M"], (STATE,)),
    **dict.fromkeys(["mlp", "moe", "-", "E"], ()),
    "chunked_attention": (CHUNKED,),
}
# These keys mark layers whose size is unknown here. A wrong guess would go unnoticed, so
# they are refused.
_UNKNOWN_CACHES = re.compile(
    r"attn_layer_period|block_configs|compress_ratios?|cross_attention_layers|hybrid_layer_pattern"
    r"|dsa_config|fp8_kv_cache|index_kpool|is_encoder_decoder|linear_attn_config|swa_head_dim"
)
_RECURRENT = re.compile(r"(mamba|ssm|linear|conv)_.*|layer_group_size|state_size")
_INDEXER = re.compile(r"index(er)?_.*|sparse_attention_config")
# An fp8 row of sparse latent attention has a 32-bit scale for each run of this many values.
_VALUES_PER_SCALE = 128


class _Indexer(NamedTuple):
    """The side cache from which sparse attention chooses its keys."""

    token_bytes: int = 0
    block_multiple: int = 1
    fp8_extra_bytes: int = 0


@dataclass(frozen=True)
class Model:
    layers: Mapping[str, int]
    """The number of layers of each kind that have a cache of their own."""
    values_per_token: int
    """The values that one attention layer caches for a token."""
    full_values_per_token: int = 0
    """The same for a layer of full attention, where that differs."""
    fp8_extra_bytes: int = 0
    """What a token takes in an fp8 layer besides a byte for each value."""
    index_bytes: int = 0
    """What a token takes in the indexers of all sparse layers together."""
    window: int = 0
    chunk: int = 0
    state_bytes: int = 0
    """The size of one recurrent layer's state."""
    block_multiple: int = 1
    """The tokens that the model's kernels take at a time on CUDA. It divides the block size."""
    declared_bits: int | None = None
    """The bits for a cached value, if vLLM takes them from the checkpoint's quantization."""
    has_fp8_on_blackwell: bool = False
    """Whether vLLM's default is an fp8 cache on GPUs of compute capability 10."""

    @classmethod
    def from_config(cls, given: object, quantization: object = None) -> Self:
        """`quantization` is the model's hf_quant_config.json, if it has one."""
        config = Config(given)
        for key in filter(_UNKNOWN_CACHES.fullmatch, config.keys):
            raise ValueError(f"it has {key}, and replay cannot size such layers")
        kinds = _layer_kinds(config)
        # The last layers of some models read the keys and values of earlier ones.
        shared = config.get("num_kv_shared_layers") or 0
        num_own = len(kinds) - whole_number("num_kv_shared_layers", shared, 0, len(kinds))
        layers = Counter(kinds[:num_own])
        if not layers.keys() - {STATE}:
            raise ValueError("it has no attention layers, so its pool has no size in tokens")
        indexer = _indexer(config, kinds)
        return cls(
            layers=dict(sorted(layers.items())),
            values_per_token=_values_per_token(config, {}),
            full_values_per_token=_values_per_token(config, _of_full_layers(config, kinds)),
            fp8_extra_bytes=indexer.fp8_extra_bytes,
            index_bytes=indexer.token_bytes,
            window=config.size("sliding_window") if WINDOW in layers else 0,
            chunk=config.size("attention_chunk_size") if CHUNKED in layers else 0,
            state_bytes=_state_bytes(config) if STATE in layers else 0,
            block_multiple=64 if config.has("linear_num_value_heads") else indexer.block_multiple,
            declared_bits=_declared_bits(config, config.quantization or quantization),
            has_fp8_on_blackwell=config.get("model_type") == "glm_moe_dsa",
        )

    def token_bytes(self, kind: str, bytes_per_value: int) -> int:
        """What a token takes in one attention layer of this kind."""
        num_values = (kind == FULL and self.full_values_per_token) or self.values_per_token
        return num_values * bytes_per_value + (self.fp8_extra_bytes if bytes_per_value == 1 else 0)


def _layer_kinds(config: Config) -> list[str]:
    keys = ("layer_types", "layers_block_type", "hybrid_override_pattern")
    if listed := next((key for key in keys if config.get(key) is not None), None):
        return _listed_kinds(config.per_layer(listed))
    # MiniMax has a 1 for each layer of plain attention.
    if config.has("attn_type_list") and not all(config.flags("attn_type_list")):
        raise ValueError("its attn_type_list has lightning attention, which replay cannot size")
    if STATE not in (kinds := _implied_kinds(config)):
        for key in filter(_RECURRENT.fullmatch, config.keys):
            raise ValueError(f"it has {show(key)}, but no layer_types to place recurrent layers")
    return kinds


def _listed_kinds(names: Sequence[object]) -> list[str]:
    for name in names:
        if not isinstance(name, str) or name not in _LAYER_TYPES:
            raise ValueError(f"replay cannot size layers of the type {show(name)}")
    return [kind for name in names for kind in _LAYER_TYPES[str(name)]]


def _implied_kinds(config: Config) -> list[str]:
    count = config.size("num_hidden_layers", "n_layer", "n_layers", "num_layers", most=MAX_LAYERS)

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


def _of_full_layers(config: Config, kinds: list[str]) -> dict[str, object]:
    """The sizes that Gemma 4's full attention has in place of those of its windows."""
    if not config.has("per_layer_config"):
        sizes = {"head_dim": config.get("global_head_dim")}
        if config.has("attention_k_eq_v"):
            sizes["num_key_value_heads"] = config.get("num_global_key_value_heads")
        return sizes
    given = config.get("per_layer_config")
    if isinstance(given, dict) and all(isinstance(it, dict) for it in given.values()):
        numbers = {whole_number("a layer's number", it, 0, MAX_LAYERS) for it in given}
        first, *others = given.values()
        is_alike = all(it == first for it in others)
        if is_alike and numbers == {number for number, it in enumerate(kinds) if it == FULL}:
            return {key: first.get(key) for key in ("head_dim", "num_key_value_heads")}
    raise ValueError("it has a per_layer_config, and replay cannot size such layers")


def _values_per_token(config: Config, own_sizes: Mapping[str, object]) -> int:
    config = config.with_values(own_sizes)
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


def _state_bytes(config: Config) -> int:
    """The inputs that the convolution still needs, in 16 bits, and a matrix for each head."""
    if config.has("linear_num_value_heads"):
        key_size = config.size("linear_key_head_dim")
        width = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
        num_groups = config.size("linear_num_key_heads")
        kernel = config.size("linear_conv_kernel_dim")
    elif not config.has("mamba_d_state", "ssm_state_size"):
        raise ValueError("replay cannot size its recurrent layers: not Gated DeltaNet or Mamba-2")
    else:
        key_size = config.size("mamba_d_state", "ssm_state_size")
        num_heads = config.size("mamba_n_heads", "mamba_num_heads")
        width = num_heads * config.size("mamba_d_head", "mamba_head_dim")
        num_groups = config.size("mamba_n_groups", "n_groups")
        kernel = config.size("mamba_d_conv", "conv_kernel")
    is_float32 = config.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    convolution = (kernel - 1) * (width + 2 * num_groups * key_size)
    return 2 * convolution + (4 if is_float32 else 2) * width * key_size


def _indexer(config: Config, kinds: list[str]) -> _Indexer:
    if (key := next(filter(_INDEXER.fullmatch, config.keys), None)) is None:
        return _Indexer()
    if set(kinds) == {FULL} and config.get("model_type") in ("deepseek_v32", "glm_moe_dsa"):
        # Its keys are always fp8. An fp8 latent has scales, and a rotary part of 16 bits.
        size, rank = config.size("index_head_dim"), config.size("kv_lora_rank")
        return _Indexer(
            _num_own_indexers(config, len(kinds)) * (size + 4 * (size // _VALUES_PER_SCALE)),
            block_multiple=64,
            fp8_extra_bytes=4 * (rank // _VALUES_PER_SCALE) + config.size("qk_rope_head_dim"),
        )
    if set(kinds) == {FULL} and str(config.get("model_type")).startswith("minimax_m3"):
        # A sparse layer has one index key of 16 bits for each token.
        sparse = Config(config.get("sparse_attention_config") or {})
        if config.has("layer_types"):
            count = config.per_layer("layer_types").count("minimax_m3_sparse")
        else:
            count = sum(sparse.flags("sparse_attention_freq"))
        size = sparse.size("sparse_index_dim", default=config.size("index_head_dim", default=128))
        return _Indexer(count * 2 * size, block_multiple=128)
    raise ValueError(f"it has {show(key)}, and replay cannot size this model's indexer")


def _num_own_indexers(config: Config, num_layers: int) -> int:
    """The number of layers with an indexer. The others use the choice of the layer before."""
    if config.has("indexer_types"):
        return config.per_layer("indexer_types").count("full")
    if config.has("index_topk_pattern"):
        return num_layers - config.per_layer("index_topk_pattern")[:num_layers].count("S")
    period, offset = config.size("index_topk_freq", default=1), config.get("index_skip_topk_offset")
    first = whole_number("index_skip_topk_offset", 2 if offset is None else offset, 0, MAX_LAYERS)
    return sum(max(layer + 1 - first, 0) % period == 0 for layer in range(num_layers))


def _declared_bits(config: Config, quantization: object) -> int | None:
    """Reads the two forms of ModelOpt, and that of compressed-tensors."""
    if not isinstance(quantization, dict):
        return None
    if isinstance(inner := quantization.get("quantization"), dict):
        quantization = quantization | inner
    # vLLM's latent attention takes no notice of a scheme of compressed-tensors.
    if quantization.get("quant_method") == "compressed-tensors" and config.has("kv_lora_rank"):
        return None
    key = first_key(quantization, "kv_cache_scheme", "kv_cache_quant_algo")
    declared = quantization[key] if key else None
    if isinstance(declared, dict):
        return whole_number("the cache's num_bits", declared.get("num_bits"), 1, 32)
    return {"fp8": 8, "nvfp4": 4}.get(str(declared).lower())
