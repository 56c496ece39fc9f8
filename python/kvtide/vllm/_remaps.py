"""How remaps reach a worker's block tables. They ride on the scheduler's output."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from kvtide.vllm import _patches
from kvtide.vllm._seams import WORKER_SEAMS

# A request, a group, a column, and the blocks for the columns from there on.
Remap = tuple[str, int, int, list[int]]


def attach(output: SchedulerOutput, moment: int, remaps: list[Remap]) -> None:
    vars(output)["kvtide"] = (moment, remaps)


def moment_of(output: SchedulerOutput) -> int | None:
    """None for an output that the scheduler did not make."""
    attached = vars(output).get("kvtide")
    return None if attached is None else attached[0]


def to_apply(output: SchedulerOutput) -> Iterator[Remap]:
    """A request that this step removes has no row, and one that it adds brings a whole row."""
    _, remaps = vars(output).get("kvtide", (None, ()))
    if remaps:
        added = {request.req_id for request in output.scheduled_new_reqs}
        skipped = added.union(output.finished_req_ids, output.preempted_req_ids or ())
        yield from (remap for remap in remaps if remap[0] not in skipped)


def equip(worker: Any) -> str | None:
    """Runs in each worker. Makes it apply remaps, or returns the reason why it cannot."""
    # Not at the top: the engine's process has no use for the worker's modules.
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = getattr(worker, "model_runner", None)
    if not isinstance(runner, GPUModelRunner) or any(
        getattr(type(runner), method) is not getattr(GPUModelRunner, method)
        for method in ("execute_model", "update_requests")
    ):
        return f"the workers run {type(runner).__name__}, whose block tables kvtide cannot rewrite"
    if fault := next(filter(None, (seam.fault() for seam in WORKER_SEAMS)), None):
        return fault
    _patches.before_each_call(runner, "update_requests", partial(_stage, runner))
    return None


def _stage(runner: Any, output: SchedulerOutput) -> None:
    """Join the step's one batch of writes: a second would reuse buffers that are in flight."""
    for request_id, group, column, blocks in to_apply(output):
        tables, row = runner.block_tables, runner.req_states.req_id_to_index[request_id]
        # A GPU makes the writes in parallel, so none may overlap the step's own appends.
        if column + len(blocks) > tables.num_blocks.np[group, row]:
            raise RuntimeError(f"kvtide would remap blocks that {request_id!r} does not have yet")
        tables.block_tables[group].stage_write(row, column, blocks)
