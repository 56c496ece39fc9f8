"""The commit of logged drafts to a state slot, for checkpoints and for any other reader.

A commit replays the first `count - 1` entries of the draft log onto the source slot's state, and
stores the result in the target slot. For example, a step accepts four tokens and a block ends after
the third. The slot has the state after the first, so the checkpoint takes two entries.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtide.kernels._operands import HISTORY, INTEGERS, States
from kvtide.kernels._records import Records
from kvtide.kernels._tiles import NUM_WARPS, find_tile, load_tile, replay, store_tile, tiling_of

# A program takes several tiles, since most rows commit nothing and still pay for their programs.
_TILES_A_PROGRAM = 8
_CHANNELS_A_PASS = 1024


class Committer:
    """A committer writes accepted drafts to the state slots of all layers, with one launch.

    `layers` are in the order of the records' layers. If a request has different slots in different
    layers, `groups` numbers each layer's group, and slots are given as `[group, row]`.
    """

    def __init__(
        self, records: Records, layers: Sequence[States], groups: Sequence[int] | None = None
    ) -> None:
        self._records, self._layers = records, list(layers)
        self._group_axis = () if groups is None else (max(groups, default=0) + 1,)
        groups = [0] * len(layers) if groups is None else groups
        if not len(layers) == len(groups) == records._num_layers or min(groups) < 0:
            raise ValueError(
                f"the records have {records._num_layers} layers, and each needs states and a "
                f"group from 0 up: got {len(layers)} states and the groups {list(groups)}"
            )
        for conv_states, recurrent_states in layers:
            records._checker.conv_states(conv_states)
            records._checker.recurrent_states(recurrent_states)
        if len({tuple((it.dtype, it.shape, it.stride()) for it in layer) for layer in layers}) > 1:
            raise ValueError("all layers' states must have the same dtypes, shapes and strides")
        addresses = [[tensor.data_ptr() for tensor in layer] for layer in layers]
        self._alignment = math.gcd(16, *(address for pair in addresses for address in pair))
        self._layer_table = torch.tensor(
            [[*pair, group] for pair, group in zip(addresses, groups, strict=True)],
            device=layers[0].matrices.device,
        )

    def commit(self, requests: Tensor, sources: Tensor, targets: Tensor, counts: Tensor) -> None:
        """Gives each target slot the state after `counts[row]` tokens of the step.

        Call it after `accept`. A count must not exceed the accepted one, and 0 skips the row.
        `sources` are the requests' own slots. Where a source is the target too, the request goes
        on from the committed state.
        """
        records, (conv_states, recurrent_states) = self._records, self._layers[0]
        checker, tiling = records._checker, tiling_of(records._shape, recurrent_states.itemsize)
        checker.requests(requests)
        checker.tensor("counts", counts, INTEGERS, len(requests), is_dense=True)
        checker.tensor(
            "sources", sources, INTEGERS, *self._group_axis, len(requests), is_dense=True
        )
        checker.tensor("targets", targets, INTEGERS, *sources.shape, is_dense=True)
        num_parts = triton.cdiv(tiling.value_heads * tiling.tiles_a_head, _TILES_A_PROGRAM)
        _commit[num_parts, len(requests), len(self._layers)](
            self._layer_table,
            conv_states,
            conv_states.stride(),
            recurrent_states,
            recurrent_states.stride(0),
            requests,
            sources,
            targets,
            counts,
            len(requests),
            min(len(conv_states), len(recurrent_states)),
            records._max_requests,
            records._buffers,
            tiling,
            self._alignment,
            HISTORY,
            _CHANNELS_A_PASS,
            num_warps=NUM_WARPS,
        )

    def flush(self, requests: Tensor, slots: Tensor) -> None:
        """Applies all pending drafts to these slots, so that other code can read or use them."""
        self._records._checker.requests(requests)
        pending = self._records._buffers.pending[requests.clamp(0, self._records._max_requests - 1)]
        self.commit(requests, slots, slots, pending + 1)


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def _commit(
    layer_table: tl.tensor,
    first_conv_states: tl.tensor,
    conv_strides: tl.tuple,
    first_recurrent_states: tl.tensor,
    state_stride: tl.tensor,
    requests: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    max_requests: tl.tensor,
    log: tl.tuple,
    tiling: tl.constexpr,
    alignment: tl.constexpr,
    history: tl.constexpr,
    block: tl.constexpr,
) -> None:
    part, row, layer = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    count = tl.load(counts + row)
    if (count < 1) | (count > 1 + tiling.max_drafts):
        return
    group = tl.load(layer_table + 3 * layer + 2)
    source = tl.load(sources + group * num_rows + row).to(tl.int64)
    target = tl.load(targets + group * num_rows + row).to(tl.int64)
    request = tl.load(requests + row).to(tl.int64)
    is_live = (tl.minimum(source, target) > 0) & (tl.maximum(source, target) < num_slots)
    if not (is_live & (request >= 0) & (request < max_requests)):
        return
    num_drafts = count - 1
    if source == target:
        tl.store(log.pending + request, 0)
        if num_drafts == 0:
            return

    recurrent_states = tl.load(layer_table + 3 * layer + 1).to(first_recurrent_states.dtype)
    recurrent_states = tl.multiple_of(recurrent_states, alignment)
    log_row = layer.to(tl.int64) * max_requests + request
    buffer = tl.load(log.read_buffer + request)
    for tile in range(part, tiling.value_heads * tiling.tiles_a_head, tl.num_programs(0)):
        head, values, keys = find_tile(tile, tiling)
        state = load_tile(recurrent_states + source * state_stride, tile, tiling)
        state = replay(state, log, log_row, buffer, num_drafts, head, values, keys, tiling)
        store_tile(recurrent_states + target * state_stride, tile, state, tiling)

    conv_states = tl.load(layer_table + 3 * layer).to(first_conv_states.dtype)
    conv_states = tl.multiple_of(conv_states, alignment)
    step = tl.cast(conv_strides[1], tl.int64)
    num_channels = 2 * tiling.key_heads * tiling.key_dim + tiling.value_heads * tiling.value_dim
    for first in range(part * block, num_channels, tl.num_programs(0) * block):
        channels = first + tl.arange(0, block)
        is_channel = channels < num_channels
        places = conv_states + channels.to(tl.int64) * conv_strides[2]
        # The copy goes oldest first, so a shift inside one slot reads each input before it is lost.
        for age in tl.static_range(history):
            kept = tl.load(
                places + source * conv_strides[0] + (num_drafts + age) * step, is_channel
            )
            tl.debug_barrier()
            tl.store(places + target * conv_strides[0] + age * step, kept, is_channel)
