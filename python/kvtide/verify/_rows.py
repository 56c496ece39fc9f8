"""The table's rows. A feature adds a scenario, and an entry here that says where it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from kvtide.verify import _scenarios
from kvtide.verify._messages import Setup, Started
from kvtide.vllm._options import Options

if TYPE_CHECKING:
    from kvtide.verify._engine import Engine

STOCK = Setup("stock", None)
_FIXED = Setup("fixed", {"memory": "fixed"})
_HOST = Setup("host", {"memory": "fixed", "host": "2GiB"})
_DISK = Setup("disk", {"memory": "fixed", "host": "2GiB", "disk": "8GiB"})
_ELASTIC = Setup("elastic", {"memory": "elastic"})
_SLEEP = Setup("sleep", {"memory": "elastic", "sleep_after_s": 0.1})
_KERNELS = Setup("gdn", {"memory": "fixed", "gdn": "kvtide"}, drafts=True)


class Row(NamedTuple):
    name: str
    setup: Setup
    """Neighbouring rows with one setup share an engine."""
    scenario: Callable[[Engine], str]
    why_skipped: Callable[[Started], str | None] = lambda _: None
    """Asked of the model's first engine."""
    is_declined: Callable[[Started, str], bool] = lambda *_: False
    """Whether this error at start-up only says that the user's flags rule the feature out."""


def _needs_prefix_caching(engine: Started) -> str | None:
    return None if engine.has_prefix_caching else "prefix caching is off"


def _needs_extra_checkpoints(engine: Started) -> str | None:
    if engine.has_extra_checkpoints:
        return None
    reason = "the model has no states or windows, or the flags leave their checkpoints as stock's"
    return _needs_prefix_caching(engine) or reason


def _needs_dedup(engine: Started) -> str | None:
    if engine.uses_dedup:
        return None
    if engine.user_options.get("dedup") is False:
        return '"dedup" is false'
    return _needs_prefix_caching(engine) or "kvtide cannot merge under this connector or runner"


def _declines_host_tier(engine: Started, error: str) -> bool:
    is_refused = "cannot have a host tier" in error or 'kvtide\'s "host"' in error
    return is_refused and "host" not in engine.user_options


def _needs_elastic_memory(engine: Started) -> str | None:
    return '"memory" is "fixed"' if engine.user_options.get("memory") == "fixed" else None


def _declines_elastic_memory(engine: Started, error: str) -> bool:
    return "memory cannot be elastic" in error and not Options.parse(engine.user_options).is_elastic


def _declines_sleep(engine: Started, error: str) -> bool:
    is_refused = 'cannot use "sleep_after_s"' in error or "not support sleep mode" in error
    return (is_refused and "sleep_after_s" not in engine.user_options) or _declines_elastic_memory(
        engine, error
    )


def _needs_kernels(engine: Started) -> str | None:
    choice = engine.user_options.get("gdn")
    if not engine.has_gdn_layers:
        return "the model has no Gated DeltaNet layers"
    if not engine.can_draft:
        return "there are no drafts without --speculative-config"
    if choice == "stock":
        return '"gdn" is "stock"'
    if engine.pipeline_stages > 1 and choice != "kvtide":
        return "the kernels do not run under pipeline parallelism"
    return None


ROWS = (
    Row("cold", _FIXED, _scenarios.cold),
    Row("hit", _FIXED, _scenarios.hit, _needs_prefix_caching),
    Row("checkpoint", _FIXED, _scenarios.checkpoint, _needs_extra_checkpoints),
    Row("preemption", _FIXED, _scenarios.preemption),
    Row("dedup", _FIXED, _scenarios.dedup, _needs_dedup),
    Row("host", _HOST, _scenarios.host, _needs_prefix_caching, _declines_host_tier),
    Row("disk", _DISK, _scenarios.disk, _needs_prefix_caching, _declines_host_tier),
    Row("elastic", _ELASTIC, _scenarios.elastic, _needs_elastic_memory, _declines_elastic_memory),
    Row("sleep", _SLEEP, _scenarios.sleep, _needs_elastic_memory, _declines_sleep),
    Row("gdn", _KERNELS, _scenarios.gdn, _needs_kernels),
)
