"""The tools with which `_install` changes vLLM's objects."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def wrap(instance: object, method: str, hook: Callable[..., Any]) -> None:
    """Makes a method call `hook(stock_method, ...)`. This changes one object, and not its class."""
    setattr(instance, method, functools.partial(hook, getattr(instance, method)))


def wrap_all(instance: object, hooks: object, *methods: str) -> None:
    """Wraps each of an object's methods with the method of the same name in `hooks`."""
    for method in methods:
        wrap(instance, method, getattr(hooks, method))


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute for the length of a `with` block."""
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def on_assignment(owner: type, name: str, hook: Callable[[Any, Any], Any]) -> None:
    """When an instance of `owner` stores a value under `name`, stores `hook(instance, value)`.

    This is how kvtide gets in between two lines of a constructor that has no extension point.
    """

    class Descriptor:
        # It has no __get__, so reads go straight to the instance.
        def __set__(self, instance: object, value: Any) -> None:
            vars(instance)[name] = hook(instance, value)

    setattr(owner, name, Descriptor())
