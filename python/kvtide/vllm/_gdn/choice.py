"""The choice between kvtide's kernels and vLLM's for the drafts. All ranks choose alike."""

from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvtide._sizes import format_size
from kvtide.vllm import _compat, _cpu
from kvtide.vllm._compat import releases
from kvtide.vllm._compat.features import GDN
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")


def require_supported_config(config: VllmConfig) -> None:
    """Refuses `"gdn": "kvtide"` before the model loads, if the config alone rules it out."""
    if _is_wanted(config) and _insists(config) and (reason := _why_not(config)):
        raise _refusal(reason)


def choose_kernels(config: VllmConfig, executor: Any) -> None:
    """Installs the kernels in every worker or in none. The KV cache is not yet planned."""
    if not (_is_wanted(config) and any(executor.collective_rpc(_has_layers))):
        if _insists(config):
            logger.info('"gdn" has no effect: no Gated DeltaNet layer has drafts to verify')
        return
    reason = _why_not(config) or next(filter(None, executor.collective_rpc(_probe)), None)
    if reason is None:
        num_bytes = max(executor.collective_rpc(_install))
        logger.info(
            "kvtide's kernels verify the drafts in Gated DeltaNet layers, with %s of records",
            format_size(num_bytes),
        )
    elif _insists(config):
        executor.shutdown()
        raise _refusal(reason)
    else:
        logger.warning("kvtide leaves Gated DeltaNet to vLLM's kernels: %s.", reason)


def _insists(config: VllmConfig) -> bool:
    return Options.of(config.additional_config).gdn == "kvtide"


def _is_wanted(config: VllmConfig) -> bool:
    # "auto" means vLLM's kernels on a GPU, until one has shown that ours are right and faster.
    is_default = Options.of(config.additional_config).gdn == "auto" and _cpu.is_requested()
    has_drafts_and_states = (
        releases.num_verified_drafts(config) > 0 and config.model_config.is_hybrid
    )
    return has_drafts_and_states and (is_default or _insists(config))


def _why_not(config: VllmConfig) -> str | None:
    parallel = config.parallel_config
    if parallel.pipeline_parallel_size > 1:
        return "under pipeline parallelism, a stage learns too late which drafts were accepted"
    if parallel.prefill_context_parallel_size > 1 or parallel.use_ubatching:
        return "prefill context parallelism and microbatches split a step's rows"
    if config.cache_config.use_replayssm:
        return "under --use-replayssm, vLLM replays the drafts itself"
    if not (current_platform.is_cuda() or _cpu.is_requested()):
        return f"they need CUDA, and this platform is {current_platform.device_name}"
    return None


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f'kvtide cannot run its Gated DeltaNet kernels: {reason}. Set "gdn" to "auto" or "stock".'
    )


# The functions below run in each worker. They import late, since the engine needs no kernels.


def _has_layers(worker: Any) -> bool:
    if _compat.why_not(GDN, worker.vllm_config.additional_config):
        # The layer's class may not even exist. The probe reports the reason.
        return True
    from kvtide.vllm._gdn.layer import find_layers

    return bool(find_layers(worker.vllm_config))


def _probe(worker: Any) -> str | None:
    if reason := _compat.why_not(GDN, worker.vllm_config.additional_config):
        return reason
    from kvtide.vllm._gdn.worker import probe

    return probe(worker.model_runner)


def _install(worker: Any) -> int:
    from kvtide.vllm._gdn.worker import install

    return install(worker.model_runner)
