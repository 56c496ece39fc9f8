"""What differs between the supported releases of vLLM, 0.35 and 0.36.

Each difference is told by the name that comes with it and not by a version, so that a fork which
has taken one change and not another is served right.
"""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheSpec

HAS_DETACHED_CHECKPOINTS = hasattr(SchedulerOutput, "mamba_prefill_checkpoints")
"""From 0.36 a worker saves a mid-prefill state only where the scheduler says, in a block outside
the request's table. On 0.35 it works the position out itself, and saves it in the table."""

HAS_PERIODIC_STATE_RETENTION = not hasattr(MambaManager, "prepare_prefill_checkpoint")
"""Until 0.35 recurrent states can be kept at an interval. From 0.36 vLLM's connectors raise an
error at their first request under one."""


def same_step_hits(params: object) -> bool:
    """Whether a group's layers can read blocks that their own step writes. Until 0.35 all do."""
    return getattr(params, "same_step_hits", True)


def prefill_chunk_alignment(params_or_scheduler: object) -> int:
    """What prefill chunks must end on a multiple of. Until 0.35 they end anywhere."""
    return getattr(params_or_scheduler, "prefill_chunk_alignment", 1)


def num_verified_drafts(config: VllmConfig) -> int:
    """How many drafts a step can verify. From 0.36 an engine that only prefills may verify none."""
    return getattr(config, "num_spec_tokens_for_verification", config.num_speculative_tokens)


def reset_connector(connector: Any, rows_of: Callable[[str], tuple[list[int], ...]]) -> bool:
    """Resets a connector while requests may run, and returns whether that succeeded.

    `OffloadingConnector` then stores those requests again from their start. On 0.35 its copy of
    their rows still names the windows and states that they have freed, which others now use.
    """
    offloading: Any = getattr(connector, "connector_scheduler", None)
    if hasattr(offloading, "_sliding_window_groups") and not hasattr(offloading, "_core_block_ids"):
        for request_id, status in offloading._req_status.items():
            rows = rows_of(request_id)
            for index in offloading._sliding_window_groups:
                row = dict(enumerate(rows[offloading.config.kv_group_configs[index].group_idx]))
                known = status.group_states[index].block_ids
                known[:] = [row.get(column, 0) for column in range(len(known))]
    return connector.reset_cache() is not False


def specs_of(group: KVCacheGroup) -> Iterable[KVCacheSpec]:
    """The specs of a scheduler's group, on all pipeline stages.

    On 0.35 the group has only the first stage's layers, and lists the specs apart.
    """
    return getattr(group, "distinct_specs", None) or group.kv_cache_specs.values()


def pool_bytes(config: KVCacheConfig) -> int:
    """The size of the first worker's KV buffer. From 0.36 a scheduler's config has no tensors."""
    if config.kv_cache_tensors or not config.pipeline_stages:
        return max((tensor.size for tensor in config.kv_cache_tensors), default=0)
    return config.pipeline_stages[0].bytes_per_block * config.num_blocks
