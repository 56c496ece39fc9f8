"""A graceful stop, in which the disk gets the most valued of what only memory has."""

import math
import time
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from kvtide.vllm._disk.folder import WAIT_SECONDS
from kvtide.vllm._disk.tier import Disk

logger = init_logger("vllm.kvtide")

# vLLM kills the engine at its time-out, and the workers need the rest of that to end.
_SHARE_OF_TIMEOUT = 0.7
# With no time-out, a server kills its engine at once. An offline program gives it five seconds.
_SECONDS_WITH_NO_TIMEOUT = 2.0


class StopHooks:
    """Hooks on the engine, whose loop asks before each step whether to go on, and its scheduler."""

    def __init__(self, engine: Any, disk: Disk) -> None:
        self._engine, self._disk = engine, disk

    def _handle_shutdown(self, stock: Callable[[], bool]) -> bool:
        if not self._engine.is_running() and self._disk.stops_at == math.inf:
            timeout = self._engine.vllm_config.shutdown_timeout
            seconds = timeout * _SHARE_OF_TIMEOUT or _SECONDS_WITH_NO_TIMEOUT
            self._disk.stops_at = time.monotonic() + seconds
            self._save_learned()
            self._disk.core.flush()
            logger.info("kvtide writes its cache to the disk tier, for up to %.1f s", seconds)
        return stock()

    def shutdown(self, stock: Callable[[], None]) -> None:
        self._save_learned()
        self._disk.store.wait(WAIT_SECONDS)
        self._disk.store.close(WAIT_SECONDS)
        stock()

    def _save_learned(self) -> None:
        if self._disk.learned is not None:
            self._disk.learned.save()
