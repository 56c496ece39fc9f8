"""Every change that kvtide makes to vLLM's own classes. `_seams` checks what each one expects.

vLLM has no extension point for a flag, for the scheduler's cache manager, for the engine's block
hasher or for a worker's block tables. An engine that has not chosen kvtide is left as it was.
"""

import functools
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_manager_lock = threading.RLock()


@functools.cache
def install_flag(
    add_flags: Callable[[ArgumentParser], None],
    on_flags: Callable[[Namespace], None],
    on_config: Callable[[Any], None],
) -> None:
    """Call back when a parser is built, when its result is read, and when a config is complete.

    This runs on any version of vLLM, before the seams are checked, so it assumes little.
    """
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    # Not AsyncEngineArgs.add_cli_args: that call is already running when plugins load.
    stock_add_cli_args = EngineArgs.add_cli_args
    stock_from_cli_args = vars(EngineArgs)["from_cli_args"].__func__
    stock_post_init: Callable[..., None] = VllmConfig.__post_init__

    @functools.wraps(stock_add_cli_args)
    def add_cli_args(*args: Any, **kwargs: Any) -> ArgumentParser:
        parser = stock_add_cli_args(*args, **kwargs)
        add_flags(parser)
        return parser

    @functools.wraps(stock_from_cli_args)
    def from_cli_args(cls: type, args: Namespace, *more: Any, **kwargs: Any) -> Any:
        on_flags(args)
        return stock_from_cli_args(cls, args, *more, **kwargs)

    @functools.wraps(stock_post_init)
    def post_init(config: Any, *args: Any, **kwargs: Any) -> None:
        stock_post_init(config, *args, **kwargs)
        on_config(config)

    _replace(EngineArgs, "add_cli_args", staticmethod(add_cli_args))
    _replace(EngineArgs, "from_cli_args", classmethod(from_cli_args))
    _replace(VllmConfig, "__post_init__", post_init)

    def on_engine_config(engine: object, config: Any) -> Any:
        on_config(config)
        return config

    # A config built by hand can be older than this call, which its engine may be making now.
    if engine := getattr(sys.modules.get("vllm.v1.engine.core"), "EngineCore", None):
        _filter_assignments(engine, "vllm_config", on_engine_config)


def has_installed_flag() -> bool:
    return install_flag.cache_info().currsize > 0


@contextmanager
def building_manager_with(factory: Callable[..., object]) -> Iterator[None]:
    """vLLM's scheduler builds its manager by a global name. Lend that name to this thread."""
    from vllm.v1.core.sched import scheduler

    with _manager_lock:
        stock, borrower = vars(scheduler)["KVCacheManager"], threading.get_ident()

        def build(**arguments: Any) -> object:
            return (factory if threading.get_ident() == borrower else stock)(**arguments)

        _replace(scheduler, "KVCacheManager", build)
        try:
            yield
        finally:
            _replace(scheduler, "KVCacheManager", stock)


@functools.cache
def install_engine_hooks(
    on_scheduler: Callable[[Any, Any], Any], on_hasher: Callable[[Any, Any], Any]
) -> None:
    """When an engine stores its scheduler or its block hasher, store `hook(engine, it)` instead."""
    from vllm.v1.engine.core import EngineCore

    _filter_assignments(EngineCore, "scheduler", on_scheduler)
    _filter_assignments(EngineCore, "request_block_hasher", on_hasher)


def before_each_call(instance: object, method: str, hook: Callable[..., None]) -> None:
    """Change one object, and not its class."""
    stock = getattr(instance, method)

    def hooked(*args: Any) -> Any:
        hook(*args)
        return stock(*args)

    _replace(instance, method, hooked)


def _filter_assignments(owner: type, name: str, convert: Callable[[Any, Any], Any]) -> None:
    class Filter:
        # With no __get__, reads go straight to the instance.
        def __set__(self, instance: object, value: Any) -> None:
            vars(instance)[name] = convert(instance, value)

    _replace(owner, name, Filter())


def _replace(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)
