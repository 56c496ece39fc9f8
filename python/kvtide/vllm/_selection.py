"""From a config that chose kvtide to the scheduler class that its engine builds."""

import copy
import functools
import os
from typing import cast

from vllm.config import SchedulerConfig, VllmConfig
from vllm.v1.core.sched import async_scheduler, prefix_lm_scheduler, scheduler
from vllm.v1.core.sched.interface import SchedulerInterface

from kvtide.vllm import _install
from kvtide.vllm._config_checks import require_supported_config
from kvtide.vllm._gdn import choice as gdn
from kvtide.vllm._options import RANKS_KEY
from kvtide.vllm._record import Server
from kvtide.vllm._scheduler import AsyncScheduler, Scheduler

# A worker is sent a finished config, so nothing chooses kvtide again in its process. But to
# unpickle that config is to import this module.
_install.hook_engine_and_workers()


class KvtideSchedulerConfig(SchedulerConfig):
    """Carries the choice in its type, which survives copying and the trip to the engine process.

    `scheduler_cls` stays unset, because vLLM and some models read it to pick a class themselves.
    """

    server: Server | None = None
    """It has a secret, so it is no field: vLLM neither logs it nor hashes it for its caches."""

    def get_scheduler_cls(self) -> type[SchedulerInterface]:
        chosen = super().get_scheduler_cls()
        # That class switches to its async twin only when it is instantiated as itself.
        if chosen is prefix_lm_scheduler.PrefixLMScheduler and self.async_scheduling:
            chosen = prefix_lm_scheduler.PrefixLMAsyncScheduler
        return _with_kvtide(chosen)


def select_kvtide(config: VllmConfig) -> None:
    require_supported_config(config)
    _retype_scheduler_config(config, KvtideSchedulerConfig)
    _remember_ranks(config)
    _share_recording_key(config)
    gdn.require_supported_config(config)
    _install.hook_front_end(config)
    # This refuses a scheduler that cannot work now, and not after the weights have loaded.
    config.scheduler_config.get_scheduler_cls()


def select_stock(config: VllmConfig) -> None:
    _retype_scheduler_config(config, SchedulerConfig)


def _remember_ranks(config: VllmConfig) -> None:
    """Records how many ranks share the front end's limits on its queue."""
    parallel, settings = config.parallel_config, config.scheduler_config
    has_limit = settings.max_num_queued_reqs or settings.max_num_queued_tokens
    is_local = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    num_ranks = parallel.data_parallel_size_local if is_local else parallel.data_parallel_size
    if has_limit and num_ranks > 1 and isinstance(config.additional_config, dict):
        config.additional_config = {RANKS_KEY: num_ranks} | config.additional_config


def _share_recording_key(config: VllmConfig) -> None:
    """Gives the ranks one key. Each checks its copy of the config again, and keeps the key."""
    settings = cast(KvtideSchedulerConfig, config.scheduler_config)
    # With no PYTHONHASHSEED, each rank seeds these hashes by itself, so its ids match no other's.
    is_xxhash = config.cache_config.prefix_caching_hash_algo.startswith("xxhash")
    if settings.server is None and (not is_xxhash or "PYTHONHASHSEED" in os.environ):
        settings.server = Server(config.parallel_config.data_parallel_size)


def _retype_scheduler_config(config: VllmConfig, wanted: type[SchedulerConfig]) -> None:
    current = type(config.scheduler_config)
    if current not in (SchedulerConfig, KvtideSchedulerConfig):
        raise ValueError(
            f"kvtide cannot run with {current.__qualname__} in place of vLLM's SchedulerConfig. "
            "Use vLLM's, or run without `--kv-cache-backend kvtide`."
        )
    if current is not wanted:
        # Another config, with another choice, may share the original.
        config.scheduler_config = copy.copy(config.scheduler_config)
        config.scheduler_config.__class__ = wanted


@functools.cache
def _with_kvtide(chosen: type) -> type[SchedulerInterface]:
    if chosen is scheduler.Scheduler:
        return Scheduler
    if chosen is async_scheduler.AsyncScheduler:
        return AsyncScheduler
    if issubclass(chosen, Scheduler):
        return chosen
    if not issubclass(chosen, scheduler.Scheduler):
        raise ValueError(
            f"kvtide cannot run under the scheduler {chosen.__module__}.{chosen.__qualname__}, "
            "which does not extend vLLM's Scheduler. Derive it from kvtide.vllm.Scheduler, or "
            "drop --scheduler-cls or --kv-cache-backend."
        )
    return type(f"Kvtide{chosen.__name__}", (Scheduler, chosen), {})
