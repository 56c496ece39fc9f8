"""What an engine really does, which can be less than its options ask for.

The log says it at start-up, and `vllm:kvtide_feature_info` follows it from then on.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from vllm.logger import init_logger

from kvtide import __version__
from kvtide.vllm._admission.settings import why_no_admission
from kvtide.vllm._options import Options
from kvtide.vllm._placement.settings import why_no_placement

logger = init_logger("vllm.kvtide")

_NO_CACHING = "prefix caching is off. Add --enable-prefix-caching, if the model can have it"
_NO_LOOP = "the engine is in its caller's process. Unset VLLM_ENABLE_V1_MULTIPROCESSING to have it"
_NO_IDENTITY = "the weights cannot be identified. The log says why"
_FOREIGN_BLOCKS = (
    "a connector has loaded KV or embeddings of unknown weights. Drop that connector, or let other "
    "engines write the disk"
)
_STALE_CONNECTOR = (
    "some weights have changed, and a connector offers no reset. Clear its store and restart the "
    "engine to have their hits again"
)
_STOPPED = "it has stopped. The log says why"


class FeatureState(NamedTuple):
    name: str
    is_on: bool
    cause: str = ""
    """The cause and the remedy, if the feature is off although the options ask for it."""


def features_of(scheduler: Any) -> list[FeatureState]:
    manager, options = scheduler.kv_cache_manager, scheduler.options
    no_caching = None if manager.enable_caching else _NO_CACHING
    no_scores = no_caching or manager.connectors.why_lru_order
    orders = options.admission == "adaptive"
    may_delay, is_auto = orders and options.max_wait_s != 0, options.max_wait_s == "auto"
    if scheduler.admission is None:
        no_admission = no_holds = why_no_admission(scheduler.vllm_config) if orders else None
    else:
        no_admission, no_holds = None, scheduler.admission.holding.why_off
    return [
        _state("prefix_caching", manager.enable_caching),
        _state("adaptive_eviction", options.eviction == "adaptive", no_scores),
        _state("admission", orders, no_admission),
        _state("reordering", may_delay, no_admission or (no_holds if is_auto else None)),
        _state("holds", may_delay, no_holds or no_caching),
        _state("dedup", options.dedup, no_caching or manager.why_no_dedup),
        _state("elastic_memory", options.is_elastic),
        _state("moves", options.is_elastic, manager.why_no_moves),
        _state("host_tier", manager.host is not None),
        _state("sleep", options.sleep_after_s is not None, not scheduler.has_loop and _NO_LOOP),
        *changing_features(scheduler),
        *_placement(scheduler),
    ]


def changing_features(scheduler: Any) -> list[FeatureState]:
    """The features that can go off while the engine serves. They are cheap to read each time."""
    manager, recorder = scheduler.kv_cache_manager, scheduler.recorder
    is_unknown = manager.identity is not None and not manager.identity.is_identifiable
    disk = _state("disk_tier", scheduler.options.disk is not None, is_unknown and _NO_IDENTITY)
    is_stale, has_stopped = manager.has_stale_connector, recorder is not None and not recorder.is_on
    return [
        disk,
        _state("disk_writes", disk.is_on, manager.has_foreign_blocks and _FOREIGN_BLOCKS),
        _state("disk_sharing", disk.is_on, manager.identity and manager.identity.why_private),
        _state("connector_hits", manager.has_users_connector, is_stale and _STALE_CONNECTOR),
        _state("recording", recorder is not None, has_stopped and _STOPPED),
    ]


def _placement(scheduler: Any) -> list[FeatureState]:
    """Only a rank behind vLLM's balancer has this feature. Only there are finished ids kept."""
    if scheduler.finished_req_ids_dict is None:
        return []
    is_wanted = scheduler.options.placement == "adaptive"
    return [_state("placement", is_wanted, why_no_placement(scheduler.vllm_config))]


def _state(name: str, is_wanted: bool, why_off: str | Literal[False] | None = None) -> FeatureState:
    return FeatureState(name, is_wanted and not why_off, (is_wanted and why_off) or "")


def log_features(scheduler: Any, already_logged: list[FeatureState]) -> list[FeatureState]:
    """Logs what is in force, unless it is as `already_logged`. Returns what is in force."""
    if (features := features_of(scheduler)) == already_logged:
        return features
    is_on = {feature.name: feature.is_on for feature in features}
    options: Options = dataclasses.replace(
        scheduler.options,
        eviction="adaptive" if is_on["adaptive_eviction"] else "lru",
        admission="adaptive" if is_on["admission"] else "stock",
        dedup=is_on["dedup"],
    )
    logger.info(
        "kvtide %s is the KV cache backend: %d blocks of %d tokens, prefix caching %s, "
        "scheduler %s, options %s. In force: %s",
        __version__,
        scheduler.kv_cache_config.num_blocks,
        scheduler.block_size,
        "on" if is_on["prefix_caching"] else "off",
        type(scheduler).__name__,
        options,
        ", ".join(name for name in is_on if is_on[name]) or "nothing",
    )
    for feature in features:
        if feature.cause and feature not in already_logged:
            logger.warning("kvtide runs without %s: %s.", feature.name, feature.cause)
    return features
