"""`KVTIDE_CPU=1` has none of vLLM's compiled kernels, so every activation must run in torch."""

import torch
from transformers.activations import ACT2FN
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation

from support.bare_scheduler import engine_config


def test_every_activation_agrees_with_transformers():
    x = torch.linspace(-4, 4, 64).reshape(2, 32)
    with set_current_vllm_config(engine_config("kvtide")):
        # The two libraries give xielu's weights other types.
        for name in set(activation._ACTIVATION_REGISTRY) - {"xielu"}:
            torch.testing.assert_close(activation.get_act_fn(name)(x), ACT2FN[name](x), msg=name)
        for name in activation._ACTIVATION_AND_MUL_REGISTRY:
            assert activation.get_act_and_mul_fn(name)(x).shape == (2, 16)
