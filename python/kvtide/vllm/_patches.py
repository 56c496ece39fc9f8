"""Every change that kvtide makes to vLLM's own classes. `_compat` checks what each one expects.

vLLM has no extension point for a flag, for the scheduler's cache manager, for the engine's block
hasher, or for a worker's block tables and memory. An engine that has not chosen kvtide is left as
it was.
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

    This runs on any version of vLLM, before it is checked, so it assumes little.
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
        filter_assignments(engine, "vllm_config", on_engine_config)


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

        with lending(scheduler, "KVCacheManager", build):
            yield


@functools.cache
def filter_engine_attribute(name: str, hook: Callable[[Any, Any], Any]) -> None:
    """When an engine stores a value under `name`, store `hook(engine, value)` instead."""
    from vllm.v1.engine.core import EngineCore

    filter_assignments(EngineCore, name, hook)


def wrap(instance: object, method: str, hook: Callable[..., Any]) -> None:
    """Call `hook(stock_method, ...)` instead. This changes one object, and not its class."""
    _replace(instance, method, functools.partial(hook, getattr(instance, method)))


@contextmanager
def lending(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    _replace(owner, name, value)
    try:
        yield
    finally:
        _replace(owner, name, stock)


def filter_assignments(owner: type, name: str, convert: Callable[[Any, Any], Any]) -> None:
    earlier = vars(owner).get(name)

    class Filter:
        # With no __get__, reads go straight to the instance.
        def __set__(self, instance: object, value: Any) -> None:
            if earlier is not None:
                earlier.__set__(instance, value)
                value = vars(instance)[name]
            vars(instance)[name] = convert(instance, value)

    _replace(owner, name, Filter())


def _replace(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)
