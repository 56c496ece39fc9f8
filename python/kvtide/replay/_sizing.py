"""The geometry that the command's options ask for, and the assumptions behind it."""

from dataclasses import dataclass

from kvtide.replay._geometry import Geometry
from kvtide.replay._model import FULL, STATE, WINDOW, Model
from kvtide.replay._requests import TOKEN_BLOCK_SIZE

BITS = {"auto": None, "bfloat16": 16, "float16": 16, "fp8": 8}

_VLLM_BLOCK_SIZE = 64


@dataclass(frozen=True)
class Sizing:
    model: Model | None
    kv_cache_dtype: str
    block_size: int | None

    def __post_init__(self) -> None:
        if self.model is None and self.kv_cache_dtype != "auto":
            raise ValueError("--kv-cache-dtype needs --model")
        if self.bits not in (8, 16):
            raise ValueError(
                f"the model declares a cache of {self.bits} bits, which replay cannot size. "
                "Choose another with --kv-cache-dtype"
            )

    @property
    def bits(self) -> int:
        return BITS[self.kv_cache_dtype] or (self.model and self.model.declared_bits) or 16

    def geometry(self, tokens_per_id: int) -> Geometry:
        """By default hits end where the trace's ids do, as far as the model allows."""
        if self.model is None:
            return Geometry.dense(self.block_size or tokens_per_id)
        if self.block_size or STATE in self.model.layers:
            return Geometry.of(self.model, self.block_size or _VLLM_BLOCK_SIZE, self.bits // 8)
        usual = Geometry.of(self.model, TOKEN_BLOCK_SIZE, self.bits // 8)
        num_blocks, rest = divmod(tokens_per_id, usual.block_size)
        block_size = tokens_per_id if rest else num_blocks * usual.hash_size
        return Geometry.of(self.model, block_size, self.bits // 8)

    def assumptions(self, geometry: Geometry) -> list[str]:
        found = []
        if self.block_size is None and geometry.hash_size < _VLLM_BLOCK_SIZE:
            found.append(
                f"Blocks have {geometry.hash_size} tokens (--block-size). A server that keeps "
                f"vLLM's default of {_VLLM_BLOCK_SIZE} hits a little less."
            )
        if (model := self.model) is None:
            return found
        source = "as --kv-cache-dtype says"
        if self.kv_cache_dtype == "auto":
            source = "as the model declares" if model.declared_bits else "which is vLLM's default"
        found += [
            f"A cached value has {self.bits} bits, {source}.",
            "Memory is that of all devices together, with no copied heads and no draft model.",
        ]
        if model.has_fp8_on_blackwell and self.kv_cache_dtype == "auto" and self.bits == 16:
            found.append("The GPU is no Blackwell, where this model's default is fp8.")
        if model.layers.keys() == {WINDOW}:
            found.append(
                "Every layer has a sliding window. If some have full attention, list the layers "
                "under layer_types in the config."
            )
        if model.index_bytes:
            found.append(f"The indexers add {model.index_bytes:,} bytes to each token.")
        if model.fp8_extra_bytes and self.bits == 8:
            size = model.token_bytes(FULL, 1)
            found.append(f"A latent takes {size} bytes, in FlashMLA's format fp8_ds_mla.")
        return found
