"""A worker's probe and installation of the kernels, between loading and planning the KV cache."""

from typing import Any

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from kvtide import kernels
from kvtide.vllm._gdn.layer import ReplayingLayer, find_layers, shape_of
from kvtide.vllm._gdn.steps import ReplayingModelState


def probe(runner: Any) -> str | None:
    """Returns the reason why this worker cannot use the kernels, if any, and changes nothing."""
    config, layers = runner.vllm_config, find_layers(runner.vllm_config)
    if (manager := type(getattr(runner, "model_state", runner))) is not MambaHybridModelState:
        return f"this model's states are managed by {manager.__name__}"
    if len(layers) < len(get_layers_from_vllm_config(config, MambaBase)):  # type: ignore[type-abstract]
        return "the model has other recurrent layers too"
    if any(layer.is_draft_layer for layer in layers):
        return "the drafter has Gated DeltaNet layers of its own"
    if any(it.conv_kernel_size != 4 or it.activation not in ("silu", "swish") for it in layers):
        return "they need a convolution of width 4, with SiLU"
    try:
        if len(kinds := {(shape_of(it), it.get_state_dtype()[1]) for it in layers}) > 1:
            return "the layers' states differ in shape"
        ((shape, state_dtype),) = kinds
        kernels.check(shape, config.model_config.dtype, state_dtype, runner.device)
    except Exception as error:  # Triton has many ways to fail, and each means the same here.
        return f"they failed their check on {runner.device} ({type(error).__name__}: {error})"
    return None


def install(runner: Any) -> int:
    """Installs the kernels, and returns the draft log's bytes, which vLLM's profiling will see."""
    layers, dtype = find_layers(runner.vllm_config), runner.vllm_config.model_config.dtype
    shape = shape_of(layers[0])
    records = kernels.Records(shape, len(layers), runner.max_num_reqs, dtype, runner.device)
    replaying = [ReplayingLayer.install(it, records, number) for number, it in enumerate(layers)]
    ReplayingModelState.install(runner, records, replaying)
    return records.nbytes
