"""The vLLM backend: what `--kv-cache-backend kvtide` turns on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvtide.vllm._scheduler import AsyncScheduler, Scheduler

__all__ = ["AsyncScheduler", "Scheduler"]


def __getattr__(name: str) -> type:
    # Every vLLM process imports this package for its plugins, with or without the flag.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtide.vllm._compat import require_backend_names

    require_backend_names()
    from kvtide.vllm import _scheduler

    scheduler: type = getattr(_scheduler, name)
    return scheduler
