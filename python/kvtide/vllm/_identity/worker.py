"""A worker's part of the identity. This runs in the workers, through `collective_rpc`."""

import hashlib
import json
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from vllm.distributed.parallel_state import get_dp_group

from kvtide.vllm._identity import settings, weights

# The ranks have just warmed up together, so they are apart by little more than a checksum.
_WAIT_FOR_RANKS = timedelta(minutes=2)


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
    """The parts of every data-parallel rank's workers.

    They meet in the group's store, since a rank with no disk tier would never join a collective.
    """
    group = get_dp_group()
    store = group.cpu_group.get_group_store()
    keys = [f"kvtide/identity/{rank}" for rank in range(group.world_size)]
    store.set(keys[group.rank_in_group], json.dumps(own))
    try:
        store.wait(keys, _WAIT_FOR_RANKS)
    except RuntimeError:
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        reason = f'the data-parallel ranks {absent} have not named their experts. Give all "disk"'
        return [Part(None, reason)]
    return [Part(*part) for key in keys for part in json.loads(store.get(key))]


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
