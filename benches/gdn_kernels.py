"""One layer's recurrence on a GPU: kvtide's kernel beside vLLM's. Needs only torch and triton."""

import argparse
import importlib
import importlib.util
import runpy
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor

from kvtide import kernels

Kernel = Callable[..., Any]

TRITON_KERNEL = "third_party/flash_linear_attention/ops/fused_sigmoid_gating.py"
# Steps take turns on states of at least this size in all, so that none is still in a cache.
_COLD_BYTES = 256 << 20


class Step:
    """Full rows of drafts behind as many ordinary tokens. About half of the drafts are accepted."""

    def __init__(self, shape: kernels.Shape, batch: int, dtype: torch.dtype, device: str) -> None:
        numbers = partial(torch.randn, dtype=dtype, device=device)
        count = partial(torch.arange, dtype=torch.int32, device=device)
        width = 1 + shape.max_drafts
        self.shape, length = shape, batch * width
        self.qkv = numbers(2 * length, shape.channels)
        self.b, self.a = numbers(2 * length, 2 * shape.value_heads).chunk(2, dim=1)
        self.out = numbers(2 * length, shape.value_heads, shape.value_dim)
        self.gates = kernels.Gates(numbers(shape.value_heads).float(), numbers(shape.value_heads))
        self.norm_weight = numbers(shape.value_dim)
        sizes = shape.value_heads, shape.value_dim, shape.key_dim
        self.matrices = torch.zeros(1 + length, *sizes, device=device)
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
        kernels.recur(tokens, self.gates, self.matrices, self.rows, self.records, 0, self.out)

    def snapshot(self, kernel: Kernel) -> None:
        qkv, a, b = (it.index_select(0, self.index) for it in (self.qkv, self.a, self.b))
        q, k, v = (it[None] for it in self.shape.split(qkv, a, b)[:3])
        (out,), _ = kernel(
            *(self.gates.a_log, a, b, self.gates.dt_bias, q, k, v),
            initial_state=self.matrices,
            cu_seqlens=self.rows.starts,
            ssm_state_indices=self.table,
            num_accepted_tokens=self.accepted,
            use_qk_l2norm_in_kernel=True,
        )
        self.out.index_copy_(0, self.index, out)

    def fused(self, kernel: Kernel) -> None:
        """It serves only batches with no ordinary tokens, and applies the output's norm too."""
        qkv, a, b = (it[: len(self.index)] for it in (self.qkv, self.a, self.b))
        gate, out = self.out.chunk(2)
        kernel(
            *(qkv, a, b, self.gates.a_log, self.gates.dt_bias),
            *(self.table, self.rows.starts, self.accepted, self.matrices),
            *(gate, self.norm_weight, out),
        )


def load_triton_kernel(file: Path) -> Kernel:
    """The file needs nothing else of vLLM, so it also serves where vLLM is not installed."""
    stand_in = SimpleNamespace(triton=triton, tl=triton.language)
    with mock.patch.dict(sys.modules, {"vllm.triton_utils": stand_in}):
        kernel: Kernel = runpy.run_path(str(file))["fused_sigmoid_gating_delta_rule_update"]
    return kernel


def microseconds(steps: list[Step], run: Callable[[Step], object]) -> float:
    milliseconds = triton.testing.do_bench_cudagraph(
        lambda: [run(step) for step in steps], return_mode="median"
    )
    return 1000 * float(milliseconds) / len(steps)


def copy_bytes_a_microsecond() -> float:
    source: Tensor = torch.zeros(4 * _COLD_BYTES, dtype=torch.uint8, device="cuda")
    milliseconds = triton.testing.do_bench(partial(source.clone().copy_, source))
    return 2 * source.nbytes / (1000 * float(milliseconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-kernel", type=Path, help=f"a copy of vLLM's {TRITON_KERNEL}")
    file = parser.parse_args().vllm_kernel
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs an NVIDIA GPU.\n")
    rivals: dict[str, Callable[[Step], None]] = {}
    if (vllm := importlib.util.find_spec("vllm")) is not None and vllm.origin:
        file = file or Path(vllm.origin).parent / TRITON_KERNEL
        fused = importlib.import_module("vllm._custom_ops").fused_gdn_decode_post_conv_mtp
        rivals["vLLM's CUDA"] = partial(Step.fused, kernel=fused)
    if file is None:
        print("vLLM is not installed and --vllm-kernel is not given, so kvtide runs alone.")
    else:
        rivals["vLLM's Triton"] = partial(Step.snapshot, kernel=load_triton_kernel(file))

    peak = copy_bytes_a_microsecond()
    print(f"{torch.cuda.get_device_name()} copies {peak / 1e6:.2f} TB/s. bf16, with fp32 states.")
    for heads, drafts, batch in product((32, 48, 64), (1, 3, 7), (1, 8, 64, 256, 512)):
        shape, state_bytes = kernels.Shape(16, heads, 128, 128, drafts), heads * 128 * 128 * 4
        num_steps = triton.cdiv(_COLD_BYTES, batch * state_bytes)
        print(f"{heads} heads, {drafts} drafts, batch {batch:3}:", end=" ")
        try:
            steps = [Step(shape, batch, torch.bfloat16, "cuda") for _ in range(num_steps)]
        except torch.OutOfMemoryError:
            print("does not fit")
            continue
        ours = microseconds(steps, Step.replay)
        report = [f"{ours:7.1f} us, {2 * batch * state_bytes / ours / peak:4.0%} of the bandwidth"]
        for name, run in rivals.items():
            theirs = microseconds(steps, run)
            report.append(f"{name} {theirs:7.1f} us ({theirs / ours:.2f}x)")
        print("; ".join(report))
        del steps


if __name__ == "__main__":
    main()
