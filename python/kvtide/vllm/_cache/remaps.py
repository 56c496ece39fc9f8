"""How the remaps of dedup and of moves reach a worker's block tables, with a step's output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.v1.core.sched.output import SchedulerOutput

from kvtide._core.messages import RowPatch
from kvtide.vllm import _compat
from kvtide.vllm._compat.features import DEDUP

METADATA = "kvtide"
"""The attribute of a `SchedulerOutput` that holds its `StepMetadata`, if it has any."""


class StepMetadata(NamedTuple):
    step_id: int
    """The step that the workers' answer to this output acknowledges."""
    patches: list[RowPatch]
    waits_for_copies: bool = False
    """Whether the step's block copies must end before a worker goes on to start any load."""


def attach(output: SchedulerOutput, metadata: StepMetadata) -> None:
    setattr(output, METADATA, metadata)


def to_apply(output: SchedulerOutput) -> list[RowPatch]:
    metadata: StepMetadata | None = getattr(output, METADATA, None)
    return metadata.patches if metadata else []


def waits_for_copies(output: SchedulerOutput) -> bool:
    metadata: StepMetadata | None = getattr(output, METADATA, None)
    return metadata is not None and metadata.waits_for_copies


def why_not(worker: Any, additional_config: object) -> str | None:
    """The reason why a worker cannot apply remaps, if there is one."""
    if reason := _compat.why_not(DEDUP, additional_config):
        return reason
    # Only a worker's process has a use for the model runner's module.
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = getattr(worker, "model_runner", None)
    if not isinstance(runner, GPUModelRunner) or any(
        getattr(type(runner), method) is not getattr(GPUModelRunner, method)
        for method in ("execute_model", "update_requests")
    ):
        return f"the workers run {type(runner).__name__}, whose block tables kvtide cannot rewrite"
    return None


def update_requests(
    runner: Any, stock: Callable[[SchedulerOutput], None], output: SchedulerOutput
) -> None:
    """Stages the remaps with the step's own writes. A second batch would reuse busy buffers."""
    for patch in to_apply(output):
        tables, row = runner.block_tables, runner.req_states.req_id_to_index[patch.request_id]
        # A GPU makes the writes in parallel, so none may overlap the step's own appends.
        if patch.column + len(patch.blocks) > tables.num_blocks.np[patch.group, row]:
            raise RuntimeError(
                f"kvtide would remap blocks that {patch.request_id!r} does not have yet"
            )
        tables.block_tables[patch.group].stage_write(row, patch.column, patch.blocks)
    stock(output)
    if waits_for_copies(output) and runner.device.type != "cpu":
        torch.accelerator.current_stream(runner.device).synchronize()
