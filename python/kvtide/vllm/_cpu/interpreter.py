"""Triton's interpreter, less two things that take half of its time and change no result."""

import functools
from typing import Any

from triton.runtime import interpreter


@functools.cache
def hasten() -> None:
    # The interpreter checks each sum of integers for overflow, for an assertion that is off.
    vars(interpreter.interpreter_builder.options)["sanitize_overflow"] = False
    # It patches the whole language again whenever a kernel calls a function.
    patch_language = functools.cache(interpreter._patch_lang)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
