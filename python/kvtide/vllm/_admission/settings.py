"""What vLLM's config and kvtide's options allow admission to do."""

from vllm.config import VllmConfig

from kvtide._native import Admission, Manager
from kvtide.vllm import _compat
from kvtide.vllm._compat.features import ADMISSION
from kvtide.vllm._connectors import Connectors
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


def why_no_holds(connectors: Connectors, num_blocks: int) -> str | None:
    """The cause and the remedy, if a connector would load an evicted context for much less.

    A connector also keeps copies of what the device has, so one that is no larger adds nothing.
    """
    size = connectors.num_blocks_given_back
    if size is not None and size <= num_blocks:
        return None
    names = " or ".join(connectors.names)
    return (
        f'{names} may give evicted contexts back. Use the option "host" in its place to have them'
    )


def enable_admission(manager: Manager, config: VllmConfig) -> Admission:
    # The front end counts its limits over all the ranks that it sends to.
    num_ranks = dict(config.additional_config).get(RANKS_KEY, 1)  # type: ignore[arg-type]
    settings = config.scheduler_config
    limits = (settings.max_num_queued_reqs, settings.max_num_queued_tokens)
    shares = (None if limit is None else limit // num_ranks for limit in limits)
    return Admission(manager, Options.of(config.additional_config).fixed_max_wait_s, *shares)
