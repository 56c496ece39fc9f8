"""vLLM's schedulers, with the cache manager in Rust."""

from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvtide import __version__
from kvtide.vllm import _patches
from kvtide.vllm._hashing import RequestHasher, hash_in_rust
from kvtide.vllm._manager import CacheManager
from kvtide.vllm._options import Options
from kvtide.vllm._seams import require_seams
from kvtide.vllm._support import require_supported_config

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.kvtide")


class Scheduler(scheduler.Scheduler):
    """vLLM's scheduler on kvtide's cache. Takes the same arguments."""

    kv_cache_manager: CacheManager  # type: ignore[assignment]

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        require_seams()
        require_supported_config(vllm_config)
        with _patches.building_manager_with(CacheManager):
            super().__init__(vllm_config, *args, **kwargs)
        if not isinstance(self.kv_cache_manager, CacheManager):
            raise ValueError(
                f"kvtide cannot run under {type(self).__name__}, which builds a cache manager of "
                "its own. Drop --scheduler-cls or --kv-cache-backend."
            )
        _patches.install_hasher(_choose_hasher)
        logger.info(
            "kvtide %s is the KV cache backend: %d blocks of %d tokens, prefix caching %s, "
            "scheduler %s, options %s",
            __version__,
            self.kv_cache_config.num_blocks,
            self.block_size,
            "on" if self.cache_config.enable_prefix_caching else "off",
            type(self).__name__,
            Options.of(vllm_config.additional_config),
        )

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # The victim may already have a chunk in the step being built, which now will never run.
        self.kv_cache_manager.withdraw_undispatched(request)
        super()._preempt_request(request, *args, **kwargs)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """vLLM's asynchronous scheduler on kvtide's cache. Takes the same arguments."""


def _choose_hasher(engine: EngineCore, stock: RequestHasher | None) -> RequestHasher | None:
    if stock is None or not isinstance(engine.scheduler, Scheduler):
        return stock
    return hash_in_rust(
        stock,
        engine.vllm_config.cache_config.prefix_caching_hash_algo,
        engine.scheduler.hash_block_size,
        engine.scheduler.num_hash_lookahead_tokens,
    )
