"""What the tests must know of vLLM's releases. It asks vLLM, so that it can catch kvtide out."""

import pytest
from vllm.model_executor.layers.mamba import checkpoint
from vllm.v1.core import kv_cache_planning

IS_0_35 = hasattr(checkpoint, "compute_mamba_prefill_checkpoints")

needs_0_36 = pytest.mark.skipif(IS_0_35, reason="vLLM has this feature from 0.36")
needs_0_35 = pytest.mark.skipif(not IS_0_35, reason="vLLM 0.36 has dropped this feature")

STATE_INTERVAL = 16 if IS_0_35 else None
"""A retention interval for models with states. From 0.36 they can have no positive one."""

HISPARSE_KINDS = [
    f"HiSparse{it}" for it in (("Source", "Resident") if IS_0_35 else ("Host", "Device"))
]


def plan_workers(*arguments):
    """Each worker's cache config, as the engine plans it."""
    if IS_0_35:
        return kv_cache_planning.get_kv_cache_configs(*arguments)
    return kv_cache_planning.plan_kv_cache(*arguments)[1]


def take_columns_at_their_word(group):
    """Has vLLM's manager forget which of a row's states a chunk has left inside their blocks."""
    if IS_0_35:
        group._record_mid_block_states = lambda request, start, end: None
    elif prepare := getattr(group, "prepare_prefill_checkpoint", None):

        def prepare_and_forget(request, **others):
            num_cached = group.num_cached_block.get(request.request_id, 0)
            prepare(request, **others)
            if group._mid_block_states.pop(request.request_id, None):
                group.num_cached_block[request.request_id] = num_cached

        group.prepare_prefill_checkpoint = prepare_and_forget


def ordered_checkpoints(step, group):
    """By request: the offset and the block that the scheduler names. It names none on 0.35."""
    return {} if IS_0_35 else (step.mamba_prefill_checkpoints or {}).get(group, {})


def checkpoint_in_table(start, end, *rule):
    """The offset and the column that the worker finds by itself. It finds none from 0.36."""
    if not IS_0_35:
        return 0, -1
    (offset,), (column,) = checkpoint.compute_mamba_prefill_checkpoints([end], [end - start], *rule)
    return offset, column
