"""Compiles and launches real steps for a GPU that is not here, and describes them as JSON.

Run as `python compile_ahead.py 90`, with Triton's interpreter off and tests/ on `PYTHONPATH`.
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.nvidia.driver import CudaLauncher

from support import stub_driver

NUM_LAUNCHES = stub_driver.load()

import torch  # noqa: E402

from kvtide import kernels  # noqa: E402
from kvtide.vllm._gdn.boundaries import Boundaries  # noqa: E402

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# A model is its value heads, drafts, activation dtype and state dtype. All have 16 key heads.
MODELS = [(32, 3, BF16, FP32), (48, 7, BF16, BF16), (64, 1, FP16, FP32)]


def launch_twice(function, *operands):
    """Checks that a cached launch gives Triton's launcher just what the first launch gave it."""
    given, launch, before = [], CudaLauncher.__call__, NUM_LAUNCHES.value

    def record(launcher, *arguments):
        # After the grid, the stream, the function and its metadata comes a profiler's note.
        given.append([launcher, *arguments[:6], *map(identity, arguments[7:])])
        launch(launcher, *arguments)

    def identity(it):
        if isinstance(it, tuple):
            return [*map(identity, it)]
        return it.data_ptr() if isinstance(it, torch.Tensor) else it

    CudaLauncher.__call__ = record
    function(*operands)
    function(*operands)
    CudaLauncher.__call__ = launch
    assert NUM_LAUNCHES.value == before + 2
    assert given[0] == given[1]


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
        launch_twice(kernels.convolve, tokens, taps, states.inputs, rows, records)
        operands = tokens, gates, states.matrices, rows, records, 0, tokens.v.contiguous()
        launch_twice(kernels.recur, *operands)
        if index is None:  # vLLM fuses the norm only where all tokens are drafts.
            activation = "silu" if num_tokens == 1 else "sigmoid"
            norm = kernels.GatedNorm(tokens.v, torch.empty(128, dtype=dtype), 1e-6, activation)
            launch_twice(kernels.recur, *operands, norm)
    records.accept(starts, slots, slots)
    kernels.Committer(records, [states]).commit(slots, slots, slots, slots)
    for columns in (slots, None):
        Boundaries([torch.zeros(2, 7, dtype=torch.int32)] * 3, columns, 544).find(
            slots, slots, slots
        )


def compile_all(capability):
    compiled, launch = {}, triton.JITFunction.run

    def record(kernel, *args, **kwargs):
        binary = launch(kernel, *args, **kwargs)
        compiled[binary.hash] = binary
        return binary

    stub_driver.activate(capability)
    triton.JITFunction.run = record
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
    shuffles, layouts = binary.asm["ptx"].count("shfl."), tile_layouts(binary.asm["ttgir"])
    return {"name": binary.name, "shuffles": shuffles, "tile layouts": layouts, **sizes}


def tile_layouts(ttgir):
    """The threads of a warp along each of a state tile's axes, for each layout that it takes."""
    names = set(re.findall(r"tensor<[24]x64x(?:32|64)xf32, (#\w+)>", ttgir))
    return sorted(re.search(rf"{name} = .*threadsPerWarp = (\[.*?\])", ttgir)[1] for name in names)


if __name__ == "__main__":
    binaries = [describe(binary) for binary in compile_all(int(sys.argv[1]))]
    json.dump({"triton": triton.__version__, "binaries": binaries}, sys.stdout)
