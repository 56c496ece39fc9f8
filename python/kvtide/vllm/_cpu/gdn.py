"""Gated DeltaNet in plain torch, over the state blocks that the GPU kernels would read and write.

A block holds a request's conv state, which is the last inputs of a short causal convolution, and
its recurrent state, which is a matrix for each head. `kvtide.kernels.reference` does the sums.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from kvtide.kernels import Gates, Tokens, reference

# vLLM rounds the block size up to this alignment. The GPU kernels' 64 would rule out small blocks.
_CHECKPOINT_ALIGNMENT = 16


class _Run(NamedTuple):
    """One request's share of a step."""

    rows: torch.Tensor
    """The places of the request's tokens in the batch."""
    read_conv: tuple[int, int] | None
    """The block of the conv state and the offset in it, or None at a prompt's start."""
    read_recurrent: int | None
    write_conv: dict[int, slice]
    """The slice that each block keeps, of the history followed by the run's own inputs."""
    write_recurrent: dict[int, int]
    """The block that keeps the recurrent state after each count of tokens."""


class TorchGatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_replayssm:
            raise ValueError("KVTIDE_CPU=1 cannot run ReplaySSM. Use a GPU, or turn it off.")
        # CUDA's forward is plain torch around the core, where the CPU's needs compiled kernels.
        self._forward_method = self.forward_cuda

    def get_cache_checkpoint_alignment(self) -> int | None:
        return _CHECKPOINT_ALIGNMENT if self.cache_config.enable_prefix_caching else None

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        core_attn_out.zero_()
        layers = get_forward_context().attn_metadata
        if not isinstance(layers, dict) or self.prefix not in layers:
            return  # This is a profiling run, before there is a cache.
        batch = layers[self.prefix]
        assert isinstance(batch, GDNAttentionMetadata)
        history = self.conv_kernel_size - 1
        for run in (*_speculative_runs(batch, history), *_plain_runs(batch, history)):
            mixed = self._convolve(run, mixed_qkv[run.rows])
            core_attn_out[run.rows] = self._recur(run, mixed, a[run.rows], b[run.rows])

    def _convolve(self, run: _Run, inputs: torch.Tensor) -> torch.Tensor:
        blocks = self.kv_cache[0].mT if is_conv_state_dim_first() else self.kv_cache[0]
        history = inputs.new_zeros(self.conv_kernel_size - 1, inputs.shape[1])
        if run.read_conv is not None:
            block, offset = run.read_conv
            history.copy_(blocks[block, offset : offset + len(history)])
        inputs = torch.cat((history, inputs))
        for block, span in run.write_conv.items():
            kept = inputs[span]
            blocks[block, : len(kept)] = kept
        return reference.convolve(inputs, self.conv1d.get_parameter("weight")[:, 0])

    def _recur(
        self, run: _Run, mixed: torch.Tensor, a: torch.Tensor, b: torch.Tensor
    ) -> torch.Tensor:
        blocks = self.kv_cache[1]
        (q,), (k,), (v,) = self.rearrange_mixed_qkv(mixed)  # type: ignore[no-untyped-call]
        first = mixed.new_zeros(blocks.shape[1:])
        if run.read_recurrent is not None:
            first.copy_(blocks[run.read_recurrent])
        steps = reference.recur(Tokens(q, k, v, a, b), Gates(self.A_log, self.dt_bias), first)
        outputs = torch.empty_like(v)
        for token, (output, state) in enumerate(steps):
            outputs[token] = output
            if token + 1 in run.write_recurrent:
                blocks[run.write_recurrent[token + 1]] = state
        return outputs


def _speculative_runs(batch: GDNAttentionMetadata, history: int) -> Iterator[_Run]:
    """The runs with drafts. They keep the state after every token, since any may be rejected.

    The next step rolls back by where it starts to read: at the last token that was accepted.
    """
    for request, rows in _requests(batch.spec_query_start_loc, batch.spec_token_indx):
        assert batch.spec_state_indices_tensor is not None
        assert batch.num_accepted_tokens is not None
        blocks = batch.spec_state_indices_tensor[request].tolist()
        last_accepted = int(batch.num_accepted_tokens[request]) - 1
        yield _Run(
            rows,
            read_conv=(blocks[0], last_accepted),
            read_recurrent=blocks[last_accepted],
            write_conv={blocks[0]: slice(1, history + len(rows))},
            write_recurrent=dict(enumerate(blocks, start=1)),
        )


def _plain_runs(batch: GDNAttentionMetadata, history: int) -> Iterator[_Run]:
    """The runs without drafts. They keep their last state, and a prefill may add a checkpoint."""
    for request, rows in _requests(batch.non_spec_query_start_loc, batch.non_spec_token_indx):
        assert batch.non_spec_state_indices_tensor is not None
        block = int(batch.non_spec_state_indices_tensor[request])
        resumes = batch.has_initial_state is None or batch.has_initial_state[request]
        stops = {len(rows): block}
        if batch.checkpoint and (count := int(batch.checkpoint.checkpoint_offsets[request])):
            stops[count] = int(batch.checkpoint.state_indices[request])
        yield _Run(
            rows,
            read_conv=(block, 0) if resumes else None,
            read_recurrent=block if resumes else None,
            write_conv={into: slice(count, count + history) for count, into in stops.items()},
            write_recurrent=stops,
        )


def _requests(
    starts: torch.Tensor | None, rows: torch.Tensor | None
) -> Iterator[tuple[int, torch.Tensor]]:
    """The requests of one kind, with their rows. vLLM lists rows only for a mixed batch."""
    if starts is not None:
        for request, (start, stop) in enumerate(pairwise(starts.tolist())):
            if start < stop:
                yield request, torch.arange(start, stop) if rows is None else rows[start:stop]
