"""Functions that run in each worker, and return evidence for a row."""

from typing import Any


def has_gdn_layers(worker: Any) -> bool:
    if not worker.vllm_config.model_config.is_hybrid:
        return False
    from kvtide.vllm._gdn.layer import find_layers

    return bool(find_layers(worker.vllm_config))


def mapped_bytes(worker: Any) -> int:
    """The pages under the KV tensors, by the reservation's count and not the ledger's."""
    return int(worker.model_runner.extensible_kv_cache.physical_bytes)


def overwrite_host_tier(worker: Any) -> None:
    """Fills the host tier with NaN, so that a read which copies nothing cannot pass."""
    from kvtide.vllm._host.connector import host_worker

    for region in (host_worker().cpu_kv_caches or {}).values():
        region.fill_(-1)


def records_checksum(worker: Any) -> float | None:
    """A sum over the drafts' records, or None if the worker does not use kvtide's kernels.

    Only those kernels write the records. So a change shows that they ran, even in a CUDA graph.
    """
    from kvtide.vllm._gdn.steps import ReplayingModelState

    state = worker.model_runner.model_state
    if not isinstance(state, ReplayingModelState):
        return None
    tensors = (it for it in state._records._buffers if it.is_floating_point())
    return sum(float(part.float().nan_to_num(0, 0, 0).sum()) for it in tensors for part in it)
