"""The host's time to launch one Gated DeltaNet layer's drafts: kvtide's layer beside vLLM's.

It needs no GPU. Both layers run their real Python and Triton's real launcher, on a stub driver.
A CUDA graph's replay pays none of this time, and an eager or piecewise step pays it in each layer.
"""

import argparse
import cProfile
import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from support import stub_driver

_KEY_HEADS, _VALUE_HEADS, _HEAD_DIM, _DRAFTS = 16, 32, 128, 3
_CALLS_A_ROUND = 20

Call = Callable[[], object]


def paths(stack: ExitStack) -> dict[str, dict[str, Call]]:
    """Both sides' calls for one request, on each of the layer's two paths for drafts."""
    # These imports come after the stub's loading, since they could load a real driver.
    import torch
    from vllm import forward_context
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

    from kvtide import kernels
    from kvtide.vllm._gdn.layer import ReplayingLayer

    zeros, width = partial(torch.zeros, dtype=torch.bfloat16), 1 + _DRAFTS
    shape = kernels.Shape(_KEY_HEADS, _VALUE_HEADS, _HEAD_DIM, _HEAD_DIM, _DRAFTS)

    def make_layer() -> Any:
        """A layer with only what its core reads. Its constructor would need a GPU."""
        layer: Any = object.__new__(stock.QwenGatedDeltaNetAttention)
        torch.nn.Module.__init__(layer)
        vars(layer).update(
            prefix="layer",
            tp_size=1,
            num_spec=_DRAFTS,
            num_k_heads=_KEY_HEADS,
            num_v_heads=_VALUE_HEADS,
            head_k_dim=_HEAD_DIM,
            head_v_dim=_HEAD_DIM,
            key_dim=_KEY_HEADS * _HEAD_DIM,
            value_dim=_VALUE_HEADS * _HEAD_DIM,
            activation="silu",
            beta_scale=1.0,
            layer_norm_epsilon=1e-6,
            gdn_decode_kernel="cuda",
            use_replayssm=False,
            enable_packed_recurrent_decode=True,
            disable_tp_for_ba_proj=False,
        )
        layer.kv_cache = (
            zeros(8, 3 + _DRAFTS, shape.channels),
            torch.zeros(8, _VALUE_HEADS, _HEAD_DIM, _HEAD_DIM),
        )
        layer.conv1d = torch.nn.Conv1d(1, shape.channels, 4, bias=False, dtype=torch.bfloat16)
        layer.norm = torch.nn.RMSNorm(_HEAD_DIM, eps=1e-6, dtype=torch.bfloat16)
        layer.norm.activation = "silu"
        layer.A_log = torch.nn.Parameter(torch.zeros(_VALUE_HEADS))
        layer.dt_bias = torch.nn.Parameter(zeros(_VALUE_HEADS))
        return layer

    stack.enter_context(torch.inference_mode())
    integers = partial(torch.tensor, dtype=torch.int32)
    batch = GDNAttentionMetadata(
        *(0, 0, 0, 0, 1, width, width),
        spec_query_start_loc=integers([0, width]),
        spec_state_indices_tensor=integers([range(1, 1 + width)]),
        spec_sequence_masks=torch.tensor([True]),
        num_accepted_tokens=integers([1]),
    )
    context: Any = SimpleNamespace(attn_metadata={"layer": batch})
    stack.enter_context(forward_context.override_forward_context(context))
    # vLLM's CUDA kernel cannot be called here, so its launch counts as free.
    free = {"fused_gdn_decode_post_conv_mtp": lambda *operands: None}
    stack.enter_context(mock.patch.dict(vars(torch.ops._C), free))

    records = kernels.Records(shape, 1, 8, torch.bfloat16, "cpu")
    layers = {"vLLM": make_layer(), "kvtide": ReplayingLayer.install(make_layer(), records, 0)}
    out, ba = zeros(width, _VALUE_HEADS, _HEAD_DIM), zeros(width, 2 * _VALUE_HEADS)
    qkvz = zeros(width, shape.channels + _VALUE_HEADS * _HEAD_DIM)
    qkv, (b, a) = qkvz[:, : shape.channels], ba.chunk(2, dim=1)

    def with_first_layer(sides: dict[str, Call]) -> dict[str, Call]:
        """A step's first layer fills the launch caches for the others, and is timed apart."""

        def first_layer() -> None:
            records._convolve_cache._last = records._recur_cache._last = None
            sides["kvtide"]()

        return sides | {"kvtide's first layer": first_layer}

    plain: dict[str, Call] = {
        side: partial(it._forward_core, qkv, b, a, out) for side, it in layers.items()
    }
    fused: dict[str, Call] = {
        side: partial(it._forward_core_fused_norm_packed, qkvz, ba, out)
        for side, it in layers.items()
    }
    return {"Triton path": with_first_layer(plain), "fused path": with_first_layer(fused)}


def count_function_calls(call: Call) -> int:
    """The Python and C functions that `call` enters. Unlike a time, this is the same each run."""
    with cProfile.Profile() as profile:
        call()
    return sum(entry.callcount for entry in profile.getstats())


def microseconds(sides: dict[str, Call], num_rounds: int) -> dict[str, float]:
    """Each side's median time for a call. The sides take turns, so that noise hits them alike."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(num_rounds):
        for side, call in sides.items():
            start = time.thread_time()
            for _ in range(_CALLS_A_ROUND):
                call()
            times[side].append((time.thread_time() - start) / _CALLS_A_ROUND)
    return {side: 1e6 * statistics.median(found) for side, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", action="store_true", help="print counts as JSON, and no times")
    wants_counts = parser.parse_args().counts
    # vLLM accepts a Triton with no GPU only when devices are hidden on purpose.
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="ERROR", KVTIDE_CPU="0")
    num_launches = stub_driver.load()

    def counts(call: Call) -> dict[str, int]:
        call()  # The first call compiles.
        before, num_calls = num_launches.value, count_function_calls(call)
        return {"launches": num_launches.value - before, "function calls": num_calls}

    with ExitStack() as stack:
        calls = paths(stack)
        stub_driver.activate()  # vLLM is imported first, or it would ask about the GPU.
        found = {path: {side: counts(it) for side, it in calls[path].items()} for path in calls}
        if wants_counts:
            print(json.dumps(found))
            return
        for path, sides in calls.items():
            for side, taken in microseconds(sides, num_rounds=300).items():
                counted = ", ".join(f"{count} {name}" for name, count in found[path][side].items())
                print(f"{path:12} {side:21} {taken:6.1f} us, {counted}")
    print("On the fused path, vLLM's figures leave out the launch of its CUDA kernel.")


if __name__ == "__main__":
    main()
