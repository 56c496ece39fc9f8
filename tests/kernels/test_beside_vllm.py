"""kvtide's kernels give the same answers as vLLM's, and move fewer bytes."""

import copy
import random
import runpy
from functools import partial
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops.fused_gdn_decode_post_conv_mtp import (
    fused_gdn_decode_post_conv_mtp_triton,
)
from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
    fused_sigmoid_gating_delta_rule_update,
)

import gdn_kernels
from kvtide.kernels import Committer, Rows, Shape
from kvtide.kernels._check import Chain

# On a CPU, the module replaces its Triton functions as it loads.
with mock.patch.object(current_platform, "is_cpu", return_value=False):
    causal_conv1d_update = runpy.run_path(causal_conv1d.__file__)["causal_conv1d_update"]


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


class Pair:
    """A pair runs both sides from the same states. vLLM has a slot for each token of a row."""

    def __init__(self, shape, dtype, num_requests):
        self.ours = ours = Chain(shape, dtype, torch.float32, "cpu", num_requests)
        self.requests, width = integers(range(num_requests)), 1 + shape.max_drafts
        self.table = 1 + integers(range(num_requests * width)).view(-1, width)
        self.inputs, self.matrices = (
            it[:1].repeat_interleave(1 + self.table.numel(), 0) for it in ours.states
        )
        self.inputs[self.table[:, 0]] = ours.states.inputs[1 + self.requests]
        self.matrices[self.table[:, 0]] = ours.states.matrices[1 + self.requests]
        self.counts = torch.ones_like(self.requests)

    def batch(self, lengths):
        shape, dtype = self.ours.shape, self.inputs.dtype
        self.starts = integers([0, *accumulate(lengths)])
        a, b = self.ours._random(dtype, 2, sum(lengths), shape.value_heads)
        return self.ours._random(dtype, sum(lengths), shape.channels), a, b

    def run_ours(self, qkv, a, b):
        rows = Rows(self.starts, 1 + self.requests, self.requests)
        return self.ours.run(self.ours.shape.split(qkv.clone(), a, b), rows)

    def run_stock(self, qkv, a, b):
        mixed = causal_conv1d_update(
            qkv.clone(),
            self.inputs.mT,
            self.ours.conv_weights,
            activation="silu",
            conv_state_indices=self.table[:, 0],
            num_accepted_tokens=self.counts,
            query_start_loc=self.starts,
            max_query_len=self.table.shape[1],
        )
        q, k, v = (tensor[None] for tensor in self.ours.shape.split(mixed, a, b)[:3])
        (out,), _ = fused_sigmoid_gating_delta_rule_update(
            *(self.ours.gates.a_log, a, b, self.ours.gates.dt_bias, q, k, v),
            initial_state=self.matrices,
            cu_seqlens=self.starts,
            ssm_state_indices=self.table,
            num_accepted_tokens=self.counts,
            use_qk_l2norm_in_kernel=True,
        )
        return out

    def accept(self, counts):
        self.counts = integers(counts)
        self.ours.records.accept(self.starts, self.requests, self.counts)


@pytest.mark.usefixtures("device")
def test_outputs_and_checkpoints_match_over_a_chain():
    pair, choose = Pair(Shape(1, 2, 16, 16, 3), torch.float32, 2), random.Random(0).randint
    committer, close = Committer(pair.ours.records, [pair.ours.states]), {"atol": 1e-5, "rtol": 0}
    for _ in range(16):
        batch = pair.batch(lengths := [choose(1, 4), choose(1, 4)])
        torch.testing.assert_close(pair.run_ours(*batch), pair.run_stock(*batch), **close)
        pair.accept([choose(1, length) for length in lengths])
        committer.commit(pair.requests, 1 + pair.requests, 3 + pair.requests, pair.counts)
        for row, last in enumerate(pair.counts - 1):
            inputs, matrix = (tensor[3 + row] for tensor in pair.ours.states)
            assert torch.equal(inputs[:3], pair.inputs[pair.table[row, 0], last : last + 3])
            torch.testing.assert_close(matrix, pair.matrices[pair.table[row, last]], **close)


# The interpreter garbles vLLM's products in bfloat16, which changes no count.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("device")
def test_a_step_moves_under_half_the_bytes(monkeypatch):
    """The count covers every load and store of every program, as if no cache served any."""
    pair, moved = Pair(Shape(16, 32, 128, 128, 3), torch.bfloat16, 1), []
    batch = pair.batch([4])
    pair.accept([4])

    def counting(stock, mask_at):
        def access(builder, pointers, *more, **options):
            mask = np.broadcast_to(more[mask_at].data, pointers.data.shape)
            moved.append(np.count_nonzero(mask) * pointers.get_element_ty().itemsize)
            return stock(builder, pointers, *more, **options)

        return access

    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        stock = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, counting(stock, mask_at))

    state = pair.matrices[0].nbytes
    pair.run_stock(*batch)
    snapshots = sum(moved) / state
    moved.clear()
    pair.run_ours(*batch)
    pair.accept([4])
    committer = Committer(pair.ours.records, [pair.ours.states])
    committer.commit(pair.requests, 1 + pair.requests, pair.requests, counts=integers([0]))
    print(f"states moved: {sum(moved) / state:.3f}, and by vLLM {snapshots:.3f}")
    assert 2 < sum(moved) / state <= 2.4
    assert snapshots > 5


@pytest.fixture
def step(device):
    return gdn_kernels.Step(Shape(1, 2, 128, 128, 3), 1, torch.float32, device)


@pytest.mark.parametrize("with_norm", [False, True])
def test_the_gpu_benchmark_gives_both_sides_the_same_work(step, with_norm, monkeypatch):
    """vLLM's Triton port of its CUDA kernel stands in for that kernel, with the gated norm."""
    _, ours, theirs = gdn_kernels.find_comparisons(None)[with_norm]
    if with_norm:
        port = fused_gdn_decode_post_conv_mtp_triton
        monkeypatch.setitem(port.__globals__, "num_compute_units", lambda device: 1)
        theirs = partial(theirs, kernel=port)
    other, before = copy.deepcopy(step), step.out.clone()
    ours(step)
    theirs(other)
    torch.testing.assert_close(step.out, other.out)
    assert not torch.equal(step.out, before)


def test_the_gpu_benchmark_goes_on_without_a_kernel_that_cannot_run(step, monkeypatch, capsys):
    comparisons = [gdn_kernels.try_out(it, step) for it in gdn_kernels.find_comparisons(None)]
    assert "with norm: vLLM's kernel cannot run" in capsys.readouterr().out
    milliseconds = iter([0.1, 0.15, 0.2])
    monkeypatch.setattr("triton.testing.do_bench_cudagraph", lambda *_, **__: next(milliseconds))
    assert gdn_kernels.measure([step], comparisons, peak=step.states[0].nbytes / 25) == (
        "mixed   100.0 us,  50% of the bandwidth, vLLM   150.0 us (1.50x); "
        "with norm   200.0 us,  25% of the bandwidth"
    )


def test_the_gpu_benchmark_times_no_kernel_that_disagrees(step):
    comparison = gdn_kernels.Comparison("mixed", gdn_kernels.Step.replay, lambda it: it.out.add_(1))
    with pytest.raises(ArithmeticError, match="mixed: the outputs differ"):
        gdn_kernels.try_out(comparison, step)
