"""An inline cache of a kernel's last launch, which saves the host's time in all layers but one.

A launch's checks, grid, scalar arguments and binary depend on its tensors' metadata, and not on
their contents. All layers of a step have the same metadata. So the first layer checks its operands
and has Triton choose a binary, and the others hand their own tensors straight to that binary. For
example, an eager step of 36 layers makes one plan for each kernel, and reuses it 35 times.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_ALIGNMENT = 16  # Triton compiles apart for the addresses that are multiples of this.


class Plan(NamedTuple):
    """The part of a launch that follows from its tensors' metadata."""

    grid: tuple[int, int, int]
    arguments: Sequence[object]
    """The kernel's last arguments."""
    options: Mapping[str, int]
    """Triton's options, such as `num_warps`."""


class LaunchCache:
    """One kernel's last launch."""

    def __init__(self) -> None:
        self._last: tuple[object, Plan, Callable[..., object]] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty, since a loaded binary cannot be copied."""
        return LaunchCache, ()

    def launch(
        self,
        kernel: Any,
        make_plan: Callable[[], Plan],
        tensors: Sequence[Tensor | None],
        *scalars: int,
        settings: object = None,
    ) -> None:
        """Launches `kernel(*tensors, *scalars, *plan.arguments)`.

        `make_plan` checks the tensors, and `settings` is whatever else it reads that can change.
        The scalars must fit in 32 bits, and the kernel must not be specialized on them.
        """
        metadata = [
            (it.shape, it.stride(), it.dtype, it.device, it.data_ptr() % _ALIGNMENT == 0)
            if isinstance(it, Tensor)
            else type(it)
            for it in tensors
        ]
        key, last = (metadata, settings), self._last
        if last is not None and last[0] == key:
            _, plan, run = last
            run(*tensors, *scalars, *plan.arguments)
            return
        plan = make_plan()
        binary = kernel[plan.grid](*tensors, *scalars, *plan.arguments, **plan.options)
        # Triton's interpreter has no binaries.
        self._last = key, plan, (kernel if binary is None else binary)[plan.grid]
