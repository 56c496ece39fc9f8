"""Compiles the launches of real steps for a GPU that is not here, and prints them as JSON.

Run as `python compile_ahead.py 90`, with Triton's interpreter off.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvtide import kernels
from kvtide.vllm._gdn.boundaries import Boundaries

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# Value heads, drafts, and the dtypes of activations and states. All have 16 key heads of 128.
MODELS = [(32, 3, BF16, FP32), (48, 7, BF16, BF16), (64, 1, FP16, FP32)]


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def run_steps(value_heads, drafts, dtype, state_dtype):
    shape = kernels.Shape(16, value_heads, 128, 128, drafts)
    records = kernels.Records(shape, 1, 16, dtype, "cpu")
    states = kernels.States(
        torch.empty(3, 3 + drafts, shape.channels, dtype=dtype),
        torch.empty(3, value_heads, 128, 128, dtype=state_dtype),
    )
    taps = torch.empty(shape.channels, 4, dtype=dtype)
    gates = kernels.Gates(torch.empty(value_heads), torch.empty(value_heads, dtype=dtype))
    starts, slots = torch.zeros(3, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    indices = [(21, torch.arange(5)), (32, torch.arange(17)[1:])]
    for num_tokens, index in ((16, None), (1, None), *indices):
        b, a = torch.empty(num_tokens, 2 * value_heads, dtype=dtype).chunk(2, dim=1)
        tokens = shape.split(torch.empty(num_tokens, shape.channels, dtype=dtype), a, b)
        rows = kernels.Rows(starts, slots, slots, index)
        kernels.convolve(tokens, taps, states.inputs, rows, records)
        kernels.recur(tokens, gates, states.matrices, rows, records, 0, tokens.v.contiguous())
    records.accept(starts, slots, slots)
    kernels.Committer(records, [states]).commit(slots, slots, slots, slots)
    for columns in (slots, None):
        Boundaries([torch.zeros(2, 7, dtype=torch.int32)] * 3, columns, 544).find(
            slots, slots, slots
        )


def compile_all(capability):
    compiled, launch = {}, triton.JITFunction.run

    def only_compile(kernel, *args, warmup, **kwargs):
        binary = launch(kernel, *args, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = partialmethod(only_compile)
    for model in MODELS:
        run_steps(*model)
    return list(compiled.values())


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    sizes = {name.lower(): int(size) for name, size in re.findall(r"(REG|STACK):(\d+)", usage)}
    return {"name": binary.name, "shuffles": binary.asm["ptx"].count("shfl."), **sizes}


if __name__ == "__main__":
    json.dump([describe(binary) for binary in compile_all(int(sys.argv[1]))], sys.stdout)
