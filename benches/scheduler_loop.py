"""The CPU time of `schedule()` plus `update_from_output()`, under stock and under kvtide."""

import gc
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from types import MethodType
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from kvtide._disk_model import ModelledDisk
from kvtide._native import Manager
from kvtide.replay._trace import TOKENS_PER_ID, Request
from kvtide.simulate._disk import LinkWithDisk
from kvtide.simulate._link import Link
from kvtide.vllm._hashing import RequestHasher, hash_in_rust
from support.bare_elastic import share_memory
from support.bare_scheduler import (
    BLOCK_BYTES,
    VOCAB_SIZE,
    attention_group,
    build_scheduler,
    engine_config,
    new_request,
    state_group,
    stock_hasher,
)

POOL_TOKENS = 3_000_000
MAX_OUTPUT_TOKENS = 400

# Short enough that both sides meet the same noise, long enough to warm the CPU's caches.
_STEPS_PER_TURN = 32
# What a 2 MiB page holds of one layer with 8 KV heads of 128, in 16 bits.
_EXTENT_TOKENS = 512


@dataclass
class Tally:
    seconds: float = 0.0
    steps: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0


Side = Mapping[str, object]
"""An engine's `additional_config`."""

STOCK: Side = {"kv_cache_backend": "default"}
KVTIDE: Side = {"kv_cache_backend": "kvtide"}
KVTIDE_UNMERGED: Side = {**KVTIDE, "kv_cache_backend_config": {"dedup": False}}
KVTIDE_UNESTIMATED: Side = {**KVTIDE}
KVTIDE_ELASTIC: Side = {**KVTIDE, "kv_cache_backend_config": {"memory": "elastic"}}
# The host has as many blocks of 16 as the device.
_HOST_BYTES = POOL_TOKENS // 16 * BLOCK_BYTES
STOCK_OFFLOADING: Side = {**STOCK}
KVTIDE_HOST: Side = {**KVTIDE, "kv_cache_backend_config": {"host": _HOST_BYTES}}
_DISK_BYTES = 20 * _HOST_BYTES
_DISK = {"host": _HOST_BYTES, "disk": _DISK_BYTES, "disk_path": "modelled"}
KVTIDE_DISK: Side = {**KVTIDE, "kv_cache_backend_config": _DISK}


@dataclass(frozen=True)
class Workload:
    label: str
    rows: Sequence[Request]
    block_size: int = 16
    max_running: int = 128
    num_state_groups: int = 0


def compare(workload: Workload, *sides: Side) -> list[Tally]:
    """A tally for each side. They take turns, so that noise cancels in their ratio."""
    prompts, size = [_prompt(row) for row in workload.rows], workload.block_size
    groups = [attention_group(size), *[state_group(size)] * workload.num_state_groups]
    tallies, runs = [Tally() for _ in sides], []
    for side, tally in zip(sides, tallies, strict=True):
        config = engine_config(
            "default",
            additional_config=dict(side),
            block_size=size,
            max_num_seqs=workload.max_running,
            max_num_batched_tokens=8192,
            kv_offloading_size=_HOST_BYTES / 2**30 if side is STOCK_OFFLOADING else None,
        )
        hasher = stock_hasher(size)
        if side != STOCK:
            hasher = hash_in_rust(hasher, "sha256", size, 0)
        with (
            patch.object(Manager, "enable_lru_estimates")
            if side is KVTIDE_UNESTIMATED
            else nullcontext()
        ):
            scheduler = build_scheduler(config, len(groups) * POOL_TOKENS // size, groups)
        if side is KVTIDE_UNMERGED:
            # Nor does this side pay for the two calls that would carry remaps.
            for method in (Scheduler.schedule, Scheduler.update_from_output):
                setattr(scheduler, method.__name__, MethodType(method, scheduler))
        if side is KVTIDE_ELASTIC:
            share_memory(scheduler, workload.label, budget=None, extent_size=_EXTENT_TOKENS // size)
        runs.append(_steps(scheduler, hasher, workload.rows, prompts, tally))
    # As the engine does after start-up.
    gc.collect()
    gc.freeze()
    while sum(len(list(islice(run, _STEPS_PER_TURN))) for run in runs):
        pass
    gc.unfreeze()
    return tallies


def _steps(
    scheduler: Scheduler,
    hasher: RequestHasher,
    rows: Sequence[Request],
    prompts: Sequence[NDArray[np.int32]],
    tally: Tally,
) -> Iterator[None]:
    arrivals = (
        new_request(str(index), prompt, min(row.num_output_tokens, MAX_OUTPUT_TOKENS) or 1, hasher)
        for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True))
    )
    link = Link()
    if getattr(scheduler.kv_cache_manager, "num_disk_blocks", 0):
        link = LinkWithDisk(scheduler, 0, ModelledDisk(_DISK_BYTES // BLOCK_BYTES))
    while True:
        for request in islice(arrivals, scheduler.max_num_running_reqs - len(scheduler.requests)):
            scheduler.add_request(request)
        if not scheduler.requests:
            return

        start = time.thread_time()
        step = scheduler.schedule()
        tally.seconds += time.thread_time() - start

        names = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[n].is_prefill_chunk else [int(n)] for n in names]
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        if step.kv_connector_metadata is not None:
            link.start(step.kv_connector_metadata, 0, 0)
            output.kv_connector_output = link.report(0)

        start = time.thread_time()
        outputs = scheduler.update_from_output(step, output)
        tally.seconds += time.thread_time() - start

        stats = outputs[0].scheduler_stats
        assert stats is not None
        tally.steps += 1
        tally.prompt_tokens += stats.prefix_cache_stats.queries
        tally.hit_tokens += stats.prefix_cache_stats.hits
        if (external := stats.connector_prefix_cache_stats) is not None:
            tally.hit_tokens += external.hits
        yield


def _prompt(row: Request) -> NDArray[np.int32]:
    noise = b"".join(hashlib.shake_128(it).digest(4 * TOKENS_PER_ID) for it in row.prefixes)
    tokens = np.frombuffer(noise, np.uint32)[: row.num_tokens] % VOCAB_SIZE
    return tokens.astype(np.int32)
