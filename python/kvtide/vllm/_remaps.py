"""How remaps reach a worker's block tables. They ride on the scheduler's output."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput

from kvtide.vllm import _compat, _patches
from kvtide.vllm._compat.features import DEDUP

RIDER = "kvtide"

# A request, a group, a column, and the blocks for the columns from there on.
Remap = tuple[str, int, int, list[int]]


class Rider(NamedTuple):
    moment: int
    """What the step's output acknowledges."""
    remaps: list[Remap]


def attach(output: SchedulerOutput, rider: Rider) -> None:
    setattr(output, RIDER, rider)


def to_apply(output: SchedulerOutput) -> list[Remap]:
    rider: Rider | None = getattr(output, RIDER, None)
    return rider.remaps if rider else []


def equip(worker: Any) -> str | None:
    """Runs in each worker. Makes it apply remaps, or returns the reason why it cannot."""
    if reason := _compat.why_not(DEDUP, worker.vllm_config.additional_config):
        return reason
    # Not at the top: the engine's process has no use for the worker's modules.
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = getattr(worker, "model_runner", None)
    if not isinstance(runner, GPUModelRunner) or any(
        getattr(type(runner), method) is not getattr(GPUModelRunner, method)
        for method in ("execute_model", "update_requests")
    ):
        return f"the workers run {type(runner).__name__}, whose block tables kvtide cannot rewrite"
    _patches.wrap(runner, "update_requests", partial(_stage, runner))
    return None


def _stage(runner: Any, update: Callable[[SchedulerOutput], None], output: SchedulerOutput) -> None:
    """Join the step's one batch of writes: a second would reuse buffers that are in flight."""
    for request_id, group, column, blocks in to_apply(output):
        tables, row = runner.block_tables, runner.req_states.req_id_to_index[request_id]
        # A GPU makes the writes in parallel, so none may overlap the step's own appends.
        if column + len(blocks) > tables.num_blocks.np[group, row]:
            raise RuntimeError(f"kvtide would remap blocks that {request_id!r} does not have yet")
        tables.block_tables[group].stage_write(row, column, blocks)
    update(output)
