"""What vLLM's config and kvtide's options allow admission to do."""

from vllm.config import VllmConfig

from kvtide._native import Admission
from kvtide.vllm import _compat
from kvtide.vllm._cache.manager import CacheManager
from kvtide.vllm._compat.features import ADMISSION
from kvtide.vllm._options import RANKS_KEY, Options


def why_no_admission(config: VllmConfig) -> str | None:
    """The cause and the remedy, if vLLM must keep its own order although kvtide's is asked for."""
    if config.scheduler_config.cache_aware_admission_window:
        return (
            "--cache-aware-admission-window has vLLM reorder the queue. Drop that flag to have it"
        )
    if not _compat.can_run(ADMISSION, config.additional_config):
        return "this release of vLLM has changed its queue. `kvtide doctor` shows how"
    return None


def max_wait_s(manager: CacheManager, options: Options) -> float | None:
    """The fixed wait after which a request is due, or None if each request's is worked out."""
    keeps_order = options.max_wait_s == "auto" and manager.connectors.why_misses_may_load
    return 0 if keeps_order else options.fixed_max_wait_s


def enable_admission(manager: CacheManager, config: VllmConfig) -> Admission:
    # The front end counts its limits over all the ranks that it sends to.
    num_ranks = dict(config.additional_config).get(RANKS_KEY, 1)  # type: ignore[arg-type]
    settings = config.scheduler_config
    limits = (settings.max_num_queued_reqs, settings.max_num_queued_tokens)
    shares = (None if limit is None else limit // num_ranks for limit in limits)
    return Admission(
        manager.core, max_wait_s(manager, Options.of(config.additional_config)), *shares
    )
