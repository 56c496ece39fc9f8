"""Whether placement can run under vLLM's config."""

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from kvtide.vllm import _compat
from kvtide.vllm._compat.features import PLACEMENT

logger = init_logger("vllm.kvtide")

why_off_here: str | None = None
"""The cause and the remedy, if this front end has no placement. Its ranks may not know of it."""


def log_without_placement(reason: str) -> None:
    global why_off_here
    why_off_here = reason
    logger.warning_once("kvtide runs without placement: %s.", reason)


def why_no_placement(config: VllmConfig) -> str | None:
    """The cause and the remedy, if placement is asked for and cannot choose among the ranks."""
    if config.parallel_config.data_parallel_external_lb:
        return (
            "an external balancer chooses the ranks. Give it prefix affinity, or each turn of a "
            "conversation will miss what another rank has"
        )
    if envs.VLLM_USE_RUST_FRONTEND:
        return "vLLM's Rust front end chooses the ranks. Set VLLM_USE_RUST_FRONTEND=0 to have it"
    if not config.cache_config.enable_prefix_caching:
        return "prefix caching is off. Add --enable-prefix-caching, if the model can have it"
    if _compat.why_not(PLACEMENT, config.additional_config):
        return "this release of vLLM has changed its balancer. `kvtide doctor` shows how"
    return None
