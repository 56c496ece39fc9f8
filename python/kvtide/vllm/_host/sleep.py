"""What the host tier does before the engine sleeps, or pauses with its cache cleared."""

from collections.abc import Callable
from typing import Any

from kvtide.vllm._host.tier import Tier


class SleepHooks:
    """Hooks on the engine. The host keeps its blocks only if the connectors are not to be reset.

    Any other reset clears both tiers, and so does a change of weights.
    """

    def __init__(self, tier: Tier, executor: Any) -> None:
        self._tier, self._executor = tier, executor

    def pause_scheduler(
        self,
        stock: Callable[..., object],
        mode: str = "abort",
        clear_cache: bool = True,
        reset_connector: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Starts to copy the device's cache to the host. vLLM resets only once that is done."""
        if clear_cache and not reset_connector:
            self._tier.core.flush()
        return stock(mode, clear_cache, reset_connector, *args, **kwargs)

    def _reset_caches(
        self, stock: Callable[..., None], *, reset_connector: bool = True, **others: bool
    ) -> None:
        # A sleep unmaps the device's memory next, so no copy may be under way. One still can be if
        # it is overdue, or if the engine is in its caller's process and so does not step for it.
        self._tier.end_copies(self._executor)
        self._tier.survives_resets = not reset_connector
        try:
            stock(reset_connector=reset_connector, **others)
        finally:
            self._tier.survives_resets = False
