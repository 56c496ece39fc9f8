"""kvtide's figures on vLLM's `/metrics`: from the engine, in its statistics, to the front end.

`SchedulerStats` is a fixed wire format. Its one open map of integers carries the figures, and the
front end takes them out before any logger sees that map.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from prometheus_client import REGISTRY
from vllm.logger import init_logger
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._compat import releases
from kvtide.vllm._in_force import FeatureState, changing_features, features_of
from kvtide.vllm._placement import settings as placement
from kvtide.vllm._placement.notes import OUTCOMES, Notes

logger = init_logger("vllm.kvtide")

# The prefixes of a figure's key in the statistics, and of its metric's name.
_KEY_PREFIX = "kvtide:"
_PREFIX = "vllm:kvtide_"
_HELD_KEY = _KEY_PREFIX + "held_requests"
_SECONDS_BETWEEN_REPORTS = 0.1

_GAUGES = {
    "mapped_bytes": "KV memory that is mapped on a device.",
    "in_use_bytes": "KV memory on a device that running requests hold.",
    "cached_bytes": "KV memory on a device that holds only cached prefixes.",
    "budget_bytes": "KV memory that an elastic engine and its neighbours may map, or 0 if unset.",
    "limit_bytes": "KV memory to which `kvtide limit` holds an elastic engine, or 0 if unset.",
    "asleep": "Whether an elastic engine is asleep: 1 or 0.",
    "held_requests": "Requests that wait so that returning contexts stay cached.",
    "host_bytes": "A worker's memory in the host tier.",
    "host_cached_bytes": "Memory in the host tier that holds prefixes which the device does not.",
    "host_stalled": "Whether the host tier is out of use because a copy is overdue: 1 or 0.",
    "disk_bytes": "The size of the disk tier, for all the engines that share it.",
    "disk_used_bytes": "The part of the disk tier that holds blocks, of any engine.",
    "disk_stalled": "Whether the disk tier is out of use because a read is overdue: 1 or 0.",
}
_COUNTERS = {
    "merged_blocks": "Duplicate blocks that were freed by moving their requests to one copy.",
    "evicted_blocks": "Cached blocks that were evicted.",
    "held_seconds": "Time for which requests were held, summed over the requests.",
    "prefill_saved_tokens": "Tokens that hit because admission made some request wait.",
    "host_hit_tokens": "Prompt tokens that hit once they had been loaded from the host tier.",
    "host_stored_blocks": "Blocks that were copied to the host tier.",
    "host_loaded_blocks": "Blocks that were copied from the host tier.",
    "host_failed_copies": "Copies to or from the host tier that failed.",
    "disk_hit_tokens": "Prompt tokens that hit once they had been read from the disk tier.",
    "disk_unread_tokens": "Prompt tokens that were computed although the disk tier had them.",
    "disk_read_bytes": "Bytes that this engine's workers have read from the disk tier.",
    "disk_written_bytes": "Bytes that this engine's workers have written to the disk tier.",
    "disk_failed_jobs": "Lookups, reads and writes in the disk tier that met a fault.",
}
# These counters have one more label each.
_LABELLED_COUNTERS = {
    "missed_tokens": ("cause", "Prompt tokens that missed the prefix cache, by cause."),
    "lru_hit_tokens": ("scale", "Prompt tokens that LRU would hit with a multiple of the pool."),
    "placed_requests": ("outcome", "Requests that a data-parallel rank got, by how it was chosen."),
    "hints": ("outcome", "Requests with a cache hint, by what became of it."),
}
_MAP_SECONDS_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 1)
_WAKE_SECONDS_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Reporter:
    """The engine's side. Counts travel as increments, since several front ends may share them."""

    def __init__(self, scheduler: Any, notes: Notes | None = None) -> None:
        self._scheduler, self._notes = scheduler, notes
        self._changing = changing_features(scheduler)
        self._unsent = {_key_of(feature): 1 for feature in features_of(scheduler)}
        self._manager: CacheManager = scheduler.kv_cache_manager
        config = self._manager.kv_cache_config
        self._pool_bytes = releases.pool_bytes(config)
        self._block_bytes = self._pool_bytes // config.num_blocks
        self._sent = Counter[str]()
        self._next_report, self._num_external_hits = 0.0, 0

    def make_stats(
        self, stock: Callable[..., SchedulerStats], *args: Any, **kwargs: Any
    ) -> SchedulerStats:
        stats, now = stock(*args, **kwargs), time.monotonic()
        if stats.connector_prefix_cache_stats is not None:
            self._num_external_hits += stats.connector_prefix_cache_stats.hits
        # With nothing running, these statistics may be the last for a long time.
        if now >= self._next_report or not stats.num_running_reqs:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            figures = self._figures().items()
            stats.num_kv_fetch_reqs_by_stage.update(
                (_KEY_PREFIX + name, it) for name, it in figures
            )
        elif (admission := self._manager.admission) is not None and admission.num_held:
            # Every report of the queue's length must say how much of it is held.
            stats.num_kv_fetch_reqs_by_stage[_HELD_KEY] = admission.num_held
        return stats

    def _figures(self) -> dict[str, int]:
        # A feature that is off reports 0, so that a query can add its figures to others.
        figures = dict.fromkeys((*_GAUGES, *_COUNTERS), 0) | self._gauges()
        figures |= self._changed_features()
        totals = self._totals()
        figures |= {name: total - self._sent[name] for name, total in totals.items()}
        self._sent = Counter(totals)
        figures |= self._for_the_log()
        if (controller := self._manager.controller) is not None:
            for name, times in (("map", controller.map_seconds), ("wake", controller.wake_seconds)):
                figures |= {f"{name}_ns:{i}": round(it * 1e9) for i, it in enumerate(times)}
                times.clear()
        return figures

    def _changed_features(self) -> dict[str, int]:
        """A state that has ended goes to 0, since API servers cannot delete a shared series."""
        figures, self._unsent = self._unsent, {}
        before, self._changing = self._changing, changing_features(self._scheduler)
        for old, new in zip(before, self._changing, strict=True):
            if old != new:
                figures |= {_key_of(old): 0, _key_of(new): 1}
        return figures

    def _for_the_log(self) -> dict[str, int]:
        """These travel as totals, since each of several API servers gets only some reports."""
        manager = self._manager
        # vLLM counts the tier's hits as a connector's, but kvtide has not missed them.
        num_tier_hits = manager.host.num_hit_tokens if manager.host else 0
        lru_hits = manager.core.lru_hit_tokens.items()
        return {
            "log:prompt": manager.num_prompt_tokens,
            "log:missed": sum(manager.missed_tokens.values()),
            "log:connector": self._num_external_hits - num_tier_hits,
            **{f"log:{scale}": num_tokens for scale, num_tokens in lru_hits},
        }

    def _gauges(self) -> dict[str, int]:
        manager, core = self._manager, self._manager.core
        gauges = {
            "mapped_bytes": self._pool_bytes,
            "in_use_bytes": core.num_in_use * self._block_bytes,
            "cached_bytes": core.num_evictable * self._block_bytes,
        }
        if manager.admission is not None:
            gauges["held_requests"] = manager.admission.num_held
        if (controller := manager.controller) is not None:
            gauges["mapped_bytes"] = controller.mapped_bytes
            gauges["budget_bytes"] = controller.bounds.budget or 0
            gauges["limit_bytes"] = controller.bounds.limit or 0
            gauges["asleep"] = int(controller.activity.is_asleep)
        if (tier := manager.host) is not None:
            gauges["host_bytes"] = manager.layout.num_host_blocks * self._block_bytes
            gauges["host_cached_bytes"] = tier.core.stats.num_only_on_host * self._block_bytes
            gauges["host_stalled"] = int(tier.is_stalled)
        if tier is not None and (disk := tier.disk) is not None:
            folder = disk.store.stats()
            gauges["disk_bytes"], gauges["disk_used_bytes"] = folder.size, folder.used_bytes
            gauges["disk_stalled"] = int(disk.is_stalled)
        return gauges

    def _totals(self) -> dict[str, int]:
        manager, core = self._manager, self._manager.core
        totals = {
            "merged_blocks": manager.num_merged_blocks,
            "evicted_blocks": manager.num_evicted,
        }
        if manager.admission is not None:
            totals["held_seconds"] = round(manager.admission.held_seconds * 1e9)
            totals["prefill_saved_tokens"] = manager.admission.num_saved_tokens
        totals |= {f"missed_tokens:{cause}": it for cause, it in manager.missed_tokens.items()}
        totals |= {f"lru_hit_tokens:{scale}": it for scale, it in core.lru_hit_tokens.items()}
        totals |= {f"hints:{outcome}": it for outcome, it in manager.num_hints.items()}
        placed = Counter[str]() if self._notes is None else self._notes.num_requests
        totals |= {f"placed_requests:{outcome}": placed[outcome] for outcome in OUTCOMES}
        if (notes := self._notes) is not None:
            totals["missed_tokens:other_rank"] = notes.num_tokens_elsewhere
            totals["missed_tokens:never_seen"] -= notes.num_tokens_elsewhere
        if (tier := manager.host) is not None:
            totals["host_failed_copies"] = tier.num_failed_copies
            totals["host_hit_tokens"] = tier.num_hit_tokens
            totals["host_stored_blocks"] = tier.core.stats.num_stored
            totals["host_loaded_blocks"] = tier.core.stats.num_loaded
        if tier is not None and (disk := tier.disk) is not None:
            totals["disk_hit_tokens"], totals["disk_unread_tokens"] = disk.core.stats
            totals["disk_read_bytes"] = disk.num_parts["read"] * tier.block_bytes
            totals["disk_written_bytes"] = disk.num_parts["write"] * tier.block_bytes
            totals["disk_failed_jobs"] = disk.num_failed_jobs
        return totals


class Exporter:
    """The front end's side. It registers its metrics when the first figures arrive."""

    def __init__(self, loggers: list[Any]) -> None:
        self._loggers = loggers
        self._metrics: dict[str, Any] = {}
        # Each engine's latest counts of tokens for the log.
        self._tokens = defaultdict[int, dict[str, int]](dict)
        self._num_logged_tokens = 0

    def record(
        self,
        record_the_rest: Callable[..., None],
        scheduler_stats: SchedulerStats | None,
        iteration_stats: object,
        mm_cache_stats: object = None,
        engine_idx: int | None = None,
    ) -> None:
        if scheduler_stats is not None:
            carrier = scheduler_stats.num_kv_fetch_reqs_by_stage
            _count_as_deferred(scheduler_stats, carrier.get(_HELD_KEY, 0))
            for key in [key for key in carrier if key.startswith(_KEY_PREFIX)]:
                name, _, detail = key.removeprefix(_KEY_PREFIX).partition(":")
                if name == "log":
                    self._tokens[engine_idx or 0][detail] = carrier.pop(key)
                else:
                    self._export(engine_idx or 0, name, detail, carrier.pop(key))
        record_the_rest(scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)

    def log(self, log_the_rest: Callable[[], None]) -> None:
        """Adds a line to vLLM's periodic log, if requests have been admitted since the last."""
        log_the_rest()
        tokens = Counter[str]()
        for of_engine in self._tokens.values():
            tokens.update(of_engine)
        if (total := tokens.pop("prompt", 0)) == self._num_logged_tokens:
            return
        self._num_logged_tokens = total
        shares = {name: num_tokens / total for name, num_tokens in tokens.items()}
        own, loaded = 1 - shares.pop("missed"), shares.pop("connector")
        (_, same), *larger = shares.items()
        hits, lru = f"{own:.1%} of all prompt tokens", "LRU"
        if loaded:
            hits = f"{own + loaded:.1%} of all prompt tokens, {loaded:.1%} through the connector"
            lru = "With no connector, LRU"
        logger.info(
            "kvtide has hit %s. %s would have hit %s with this pool, and %s",
            hits,
            lru,
            f"{same:.1%}",
            ", ".join(f"{rate:.1%} with {scale}x" for scale, rate in larger),
        )

    def _export(self, engine: int, name: str, detail: str, figure: int) -> None:
        if not self._metrics:
            self._register()
        metric, labels = self._metrics[name], self._labels[engine]
        if name in _GAUGES:
            metric.labels(*labels).set(figure)
        elif name in _COUNTERS:
            # Figures are integers, so times travel in nanoseconds.
            metric.labels(*labels).inc(figure / 1e9 if name.endswith("_seconds") else figure)
        elif name == "feature_info":
            feature, state, cause = detail.split(":", 2)
            if feature == "placement" and placement.why_off_here:
                state, cause = "off", placement.why_off_here
            metric.labels(*labels, feature, state, cause).set(figure)
        elif name in _LABELLED_COUNTERS:
            metric.labels(*labels, detail).inc(figure)
        else:
            metric.labels(*labels).observe(figure / 1e9)

    def _register(self) -> None:
        """Registers the metrics with the classes and labels of vLLM's logger.

        Ray Serve replaces those classes with its own.
        """
        stock = next(it for it in self._loggers if isinstance(it, PrometheusStatLogger))
        self._labels = stock.per_engine_labelvalues
        # Of several engines in one process, the latest has the names, as with vLLM's own.
        for collector in list(REGISTRY._collector_to_names):
            if getattr(collector, "_name", "").startswith(_PREFIX):
                REGISTRY.unregister(collector)

        def add(
            kind: Callable[..., object], name: str, text: str, *more: str, **options: Any
        ) -> Any:
            names = ["model_name", "engine", *more]
            return kind(name=_PREFIX + name, documentation=text, labelnames=names, **options)

        for name, text in _GAUGES.items():
            self._metrics[name] = add(stock._gauge_cls, name, text, multiprocess_mode="mostrecent")
        text = "Whether a feature is in force, with the cause if it is off against the options."
        self._metrics["feature_info"] = add(
            stock._gauge_cls,
            "feature_info",
            text,
            "feature",
            "state",
            "cause",
            multiprocess_mode="mostrecent",
        )
        for name, text in _COUNTERS.items():
            self._metrics[name] = add(stock._counter_cls, name, text)
        for name, (label, text) in _LABELLED_COUNTERS.items():
            self._metrics[name] = add(stock._counter_cls, name, text, label)
        text = "Time that the slowest worker took for a batch of maps."
        latency = add(stock._histogram_cls, "map_seconds", text, buckets=_MAP_SECONDS_BUCKETS)
        self._metrics["map_ns"] = latency
        text = "Time from a request to a sleeping engine until the engine was awake."
        waking = add(stock._histogram_cls, "wake_seconds", text, buckets=_WAKE_SECONDS_BUCKETS)
        self._metrics["wake_ns"] = waking
        for labels in self._labels.values():
            latency.labels(*labels)
            waking.labels(*labels)


def _key_of(feature: FeatureState) -> str:
    return f"feature_info:{feature.name}:{'on' if feature.is_on else 'off'}:{feature.cause}"


def _count_as_deferred(stats: SchedulerStats, num_held: int) -> None:
    """Moves held requests out of those that wait for capacity, which routers take for a queue.

    The front end does it, so that vLLM's own balancer still counts them as the rank's load.
    """
    num_held = min(num_held, stats.num_waiting_reqs)
    stats.num_waiting_reqs -= num_held
    stats.num_skipped_waiting_reqs += num_held
