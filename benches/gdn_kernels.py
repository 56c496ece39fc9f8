"""One layer's recurrence on a GPU: kvtide's kernel beside vLLM's. It needs no network or model.

vLLM has two kernels for drafts, and each is timed beside the launch that replaces it. Its Triton
kernel serves mixed batches, after gathering their drafts. Its CUDA kernel serves batches of drafts
alone, and applies the gated norm too.
"""

import argparse
import copy
import importlib
import importlib.util
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor

from kvtide import kernels

Kernel = Callable[..., Any]

TRITON_KERNEL = "third_party/flash_linear_attention/ops/fused_sigmoid_gating.py"
# Steps take turns on states of at least this size in all, so that none is still in a cache.
_COLD_BYTES = 256 << 20
_EPS = 1e-6

# These are pairs of value heads and drafts. The commonest is first, in case the time runs out.
_MODELS = ((32, 3), (48, 3), (64, 3), (32, 1), (32, 7))
_BATCHES = (1, 8, 64, 256, 512)


class Step:
    """A step has full rows of drafts, and as many ordinary tokens. About half are accepted."""

    def __init__(self, shape: kernels.Shape, batch: int, dtype: torch.dtype, device: str) -> None:
        numbers = partial(torch.randn, dtype=dtype, device=device)
        count = partial(torch.arange, dtype=torch.int32, device=device)
        width = 1 + shape.max_drafts
        self.shape, length = shape, batch * width
        self.qkv = numbers(2 * length, shape.channels)
        self.b, self.a = numbers(2 * length, 2 * shape.value_heads).chunk(2, dim=1)
        self.out = numbers(2 * length, shape.value_heads, shape.value_dim)
        self.gates = kernels.Gates(numbers(shape.value_heads).float(), numbers(shape.value_heads))
        self.gate = numbers(length, shape.value_heads, shape.value_dim)
        self.norm_weight = numbers(shape.value_dim)
        sizes = shape.value_heads, shape.value_dim, shape.key_dim
        self.states = torch.zeros(1 + length, *sizes, device=device)
        self.table = 1 + count(length).view(batch, width)
        self.index = torch.arange(length, 2 * length, device=device)
        self.rows = kernels.Rows(
            width * count(batch + 1), self.table[:, 0], count(batch), self.index
        )
        self.accepted = 1 + (count(batch) + width // 2) % width
        self.records = kernels.Records(shape, 1, batch, dtype, device)
        self.records.accept(self.rows.starts, self.rows.requests, self.accepted)

    def replay(self) -> None:
        tokens = self.shape.split(self.qkv, self.a, self.b)
        kernels.recur(tokens, self.gates, self.states, self.rows, self.records, 0, self.out)

    def replay_with_norm(self) -> None:
        qkv, a, b, out = (it[: len(self.index)] for it in (self.qkv, self.a, self.b, self.out))
        tokens, rows = self.shape.split(qkv, a, b), self.rows._replace(tokens=None)
        norm = kernels.GatedNorm(self.gate, self.norm_weight, _EPS)
        kernels.recur(tokens, self.gates, self.states, rows, self.records, 0, out, norm)

    def snapshot(self, kernel: Kernel) -> None:
        qkv, a, b = (it.index_select(0, self.index) for it in (self.qkv, self.a, self.b))
        q, k, v = (it[None] for it in self.shape.split(qkv, a, b)[:3])
        (out,), _ = kernel(
            *(self.gates.a_log, a, b, self.gates.dt_bias, q, k, v),
            initial_state=self.states,
            cu_seqlens=self.rows.starts,
            ssm_state_indices=self.table,
            num_accepted_tokens=self.accepted,
            use_qk_l2norm_in_kernel=True,
        )
        self.out.index_copy_(0, self.index, out)

    def snapshot_with_norm(self, kernel: Kernel) -> None:
        qkv, a, b, out = (it[: len(self.index)] for it in (self.qkv, self.a, self.b, self.out))
        kernel(
            *(qkv, a, b, self.gates.a_log, self.gates.dt_bias),
            *(self.table, self.rows.starts, self.accepted, self.states),
            *(self.gate, self.norm_weight, out),
            scale=self.shape.key_dim**-0.5,
            norm_eps=_EPS,
            output_gate_activation="silu",
        )


Run = Callable[[Step], None]


class Comparison(NamedTuple):
    """One of kvtide's launches, and the kernel of vLLM's that it replaces, if that can run."""

    name: str
    ours: Run
    theirs: Run | None


def load_triton_kernel(file: Path) -> Kernel:
    """Loads vLLM's Triton kernel from its file, which works where vLLM is not installed too."""
    stand_in = SimpleNamespace(triton=triton, tl=triton.language)
    with mock.patch.dict(sys.modules, {"vllm.triton_utils": stand_in}):
        kernel: Kernel = runpy.run_path(str(file))["fused_sigmoid_gating_delta_rule_update"]
    return kernel


def find_comparisons(file: Path | None) -> list[Comparison]:
    def cuda_kernel(*operands: object, **options: object) -> None:
        ops = importlib.import_module("vllm._custom_ops")
        ops.fused_gdn_decode_post_conv_mtp(*operands, **options)

    if file is None and (vllm := importlib.util.find_spec("vllm")) is not None and vllm.origin:
        file = Path(vllm.origin).parent / TRITON_KERNEL
    if file is None:
        print("vLLM is not installed and --vllm-kernel is not given, so kvtide runs alone.")
    mixed = None if file is None else partial(Step.snapshot, kernel=load_triton_kernel(file))
    with_norm = partial(Step.snapshot_with_norm, kernel=cuda_kernel)
    return [
        Comparison("mixed", Step.replay, mixed),
        Comparison("with norm", Step.replay_with_norm, with_norm),
    ]


def try_out(comparison: Comparison, step: Step) -> Comparison:
    """Runs both sides once. It drops vLLM's if that cannot run, and raises if they disagree."""
    ours, theirs = copy.deepcopy(step), copy.deepcopy(step)
    ours.out.zero_()
    theirs.out.zero_()
    comparison.ours(ours)
    if comparison.theirs is None:
        return comparison
    try:
        comparison.theirs(theirs)
        expected = theirs.out.double().cpu()  # This waits for the device, and so for its errors.
    except Exception as error:  # Its library can be missing, or built for another GPU.
        print(f"{comparison.name}: vLLM's kernel cannot run ({type(error).__name__}: {error})")
        return comparison._replace(theirs=None)
    difference = float((ours.out.double().cpu() - expected).norm() / expected.norm())
    if not difference < 0.02:
        raise ArithmeticError(f"{comparison.name}: the outputs differ by {difference:.1%}")
    return comparison


def microseconds(steps: Sequence[Step], run: Run) -> float:
    """The median time of one step, replayed in a CUDA graph."""

    def run_all() -> None:
        for step in steps:
            run(step)

    milliseconds = triton.testing.do_bench_cudagraph(run_all, rep=10, return_mode="median")
    return 1000 * float(milliseconds) / len(steps)


def copy_bytes_a_microsecond() -> float:
    source: Tensor = torch.zeros(4 * _COLD_BYTES, dtype=torch.uint8, device="cuda")
    milliseconds = triton.testing.do_bench(partial(source.clone().copy_, source))
    return 2 * source.nbytes / (1000 * float(milliseconds))


def measure(steps: Sequence[Step], comparisons: Sequence[Comparison], peak: float) -> str:
    """One line of the report. `peak` is the device's bandwidth, in bytes a microsecond."""
    moved, parts = 2 * len(steps[0].table) * steps[0].states[0].nbytes, []
    for name, ours, theirs in comparisons:
        taken = microseconds(steps, ours)
        parts.append(f"{name} {taken:7.1f} us, {moved / taken / peak:4.0%} of the bandwidth")
        if theirs is not None:
            stock = microseconds(steps, theirs)
            parts[-1] += f", vLLM {stock:7.1f} us ({stock / taken:.2f}x)"
    return "; ".join(parts)


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-kernel", type=Path, help=f"a copy of vLLM's {TRITON_KERNEL}")
    parser.add_argument("--seconds", type=float, default=110, help="start no case after this long")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    make_step = partial(Step, dtype=torch.bfloat16, device="cuda")
    trial = make_step(kernels.Shape(16, 32, 128, 128, 3), 8)
    comparisons = [try_out(it, trial) for it in find_comparisons(arguments.vllm_kernel)]

    peak = copy_bytes_a_microsecond()
    print(f"{torch.cuda.get_device_name()} copies {peak / 1e6:.2f} TB/s. bf16, with fp32 states.")
    for (heads, drafts), batch in product(_MODELS, _BATCHES):
        print(f"{heads} heads, {drafts} drafts, batch {batch:3}:", end=" ")
        if time.monotonic() - started > arguments.seconds:
            print("not run, for lack of time")
            continue
        shape, state_bytes = kernels.Shape(16, heads, 128, 128, drafts), heads * 128 * 128 * 4
        num_steps = triton.cdiv(_COLD_BYTES, batch * state_bytes)
        try:
            line = measure([make_step(shape, batch) for _ in range(num_steps)], comparisons, peak)
        except torch.OutOfMemoryError:
            line = "does not fit"
        print(line, flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
