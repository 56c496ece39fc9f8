"""A worker's part of the identity. This runs in the workers, through `collective_rpc`."""

import hashlib
import json
from typing import Any, NamedTuple

import torch
from vllm.distributed.parallel_state import get_dp_group

from kvtide.vllm._identity import settings, weights


class Part(NamedTuple):
    digest: str | None
    why_unknown: str = ""


def own_part(worker: Any) -> Part:
    try:
        _require_weights_in_place(worker)
        models = filter(None, (worker.get_model(), worker.get_draft_model()))
        with torch.inference_mode():
            digests = [weights.digest_of(model).hex() for model in models]
        return Part(digest_of([digests, settings.of_worker(worker)]).hex())
    except weights.UnknownWeightsError as error:
        return Part(None, str(error))
    except Exception as error:
        # The device may have no memory to spare. That must cost hits, and not the engine.
        return Part(None, f"their checksum failed with {error!r}")


def parts_of_all_ranks(worker: Any, own: list[Part]) -> list[Part]:
    """The parts of every data-parallel rank's workers. All the ranks must call this together."""
    group = get_dp_group()
    ranks: list[list[Part]] = [[] for _ in range(group.world_size)]
    torch.distributed.all_gather_object(ranks, own, group=group.cpu_group)
    return [part for rank in ranks for part in rank]


def digest_of(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


def _require_weights_in_place(worker: Any) -> None:
    config = worker.vllm_config
    if config.offload_config.prefetch.offload_group_size:
        raise weights.UnknownWeightsError("--offload-group-size keeps some outside the model")
    if getattr(getattr(config, "engram_config", None), "disk_offload", False):
        raise weights.UnknownWeightsError("the Engram tables are on disk")
    if worker.has_incomplete_weight_update():
        raise weights.UnknownWeightsError("an update of them has not finished")
