"""What a worker is about to take of its device, before that can be measured.

Neighbours give up this much of their caches. Too much costs them hits, but too little would fail
the start, so the figures err high. Where there is no figure, they give up all that they can.
"""

import math
import struct

import torch
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

# The CUDA context and NCCL's buffers, and then CUDA graphs and the kernels' workspaces.
_FIXED_BYTES = (2 + 3) << 30
# A token's activations, in hidden states. A gated MLP or eight experts take about half as many.
_HIDDEN_STATES_PER_TOKEN = 32
# The sampler has several copies of a request's logits, in float32.
_BYTES_PER_LOGIT = 6 * 4
# The loaders that bring a safetensors checkpoint to the device with no large buffer there.
_PLAIN_LOADERS = ("auto", "dummy", "hf", "safetensors")
_CAST_DTYPES = ("BF16", "F16", "F32")


def weight_bytes(config: VllmConfig) -> int | None:
    """A worker's part of the weights, by the checkpoints' headers, or None if they do not tell."""
    parallel, speculative = config.parallel_config, config.speculative_config
    has_more = config.lora_config is not None or parallel.enable_eplb
    if (
        has_more
        or envs.VLLM_PP_LAYER_PARTITION
        or config.load_config.load_format not in _PLAIN_LOADERS
    ):
        return None
    if not (target := _checkpoint_bytes(config.model_config)):
        return None
    own = target // (parallel.tensor_parallel_size * parallel.pipeline_parallel_size)
    draft = None if speculative is None else speculative.draft_model_config
    if draft is None or draft.model == config.model_config.model:
        return own
    return own + for_draft if (for_draft := _checkpoint_bytes(draft)) else None


def start_bytes(config: VllmConfig, weights: int | None) -> int | None:
    """All that a worker with these weights takes until its warm-up ends, or None if unknown."""
    model, scheduler = config.model_config, config.scheduler_config
    has_encoder = model.multimodal_config and not model.multimodal_config.language_model_only
    # vLLM leaves a data-parallel size above 1 only to experts, which get every rank's tokens.
    if weights is None or has_encoder or config.parallel_config.data_parallel_size > 1:
        return None
    per_token = _HIDDEN_STATES_PER_TOKEN * model.get_hidden_size() * _dtype_bytes(model)
    num_logits = (
        scheduler.max_num_seqs * (1 + config.num_speculative_tokens) * model.get_vocab_size()
    )
    activations = scheduler.max_num_batched_tokens * per_token + num_logits * _BYTES_PER_LOGIT
    return weights + activations + _FIXED_BYTES


def update_bytes(model: torch.nn.Module) -> int:
    """What vLLM wants free for an update of the weights in place, which goes layer by layer."""
    # Only a worker's process has a use for these modules.
    from vllm.model_executor.model_loader.reload.layerwise import max_layer_reload_bytes
    from vllm.v1.worker.extensible_kv_cache import WEIGHT_UPDATE_PEAK_LAYER_FACTOR

    return WEIGHT_UPDATE_PEAK_LAYER_FACTOR * max_layer_reload_bytes(model)


def _checkpoint_bytes(model: ModelConfig) -> int:
    """The bytes of a checkpoint once it is loaded, or 0 if it has no safetensors to be read."""
    try:
        tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    except (OSError, ValueError, struct.error):
        # The loader will say what is wrong with the files.
        return 0
    num_bytes = 0
    for tensor in tensors.values():
        if tensor.get("dtype") in _CAST_DTYPES:
            num_bytes += math.prod(tensor["shape"]) * _dtype_bytes(model)
        elif offsets := tensor.get("data_offsets"):
            num_bytes += offsets[1] - offsets[0]
    return num_bytes


def _dtype_bytes(model: ModelConfig) -> int:
    assert isinstance(model.dtype, torch.dtype)
    return model.dtype.itemsize
