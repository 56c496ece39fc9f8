"""Keeps what eviction and admission have learned in a record of the disk tier, across restarts.

The record is named by the served model's name and the data-parallel rank, and not by the identity.
It describes the traffic, which stays the same under new weights, flags and versions.
"""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from kvtide._native import Manager
from kvtide.vllm._clock import wall_clock

logger = init_logger("vllm.kvtide")

# An engine that is killed loses this much of its learning at most.
_SAVE_SECONDS = 60.0
# Room for the last 20,000 requests or so. The engine's thread exports them, so it is small.
_MAX_BYTES = 4 << 20
# The record takes at most one byte in this many of the disk tier.
_DISK_PER_BYTE = 64


class Learned:
    def __init__(
        self,
        scheduler: Any,
        disk_bytes: int,
        read: Callable[[str], bytes | None],
        write: Callable[[str, bytes], object],
    ) -> None:
        """Reads the record. Call it before any request starts, with a `write` that never blocks."""
        self._manager, self._write = scheduler.kv_cache_manager, write
        self._core: Manager = self._manager.core
        config = scheduler.vllm_config
        model, rank = (
            config.model_config.served_model_name,
            config.parallel_config.data_parallel_index,
        )
        self._name = f"learned/{rank}/{model}"
        self._max_bytes = min(_MAX_BYTES, disk_bytes // _DISK_PER_BYTE)
        self._due_time, self._num_admitted = wall_clock() + _SAVE_SECONDS, 0
        if (record := read(self._name)) is None:
            return
        try:
            self._core.import_learned(record)
            logger.info("kvtide goes on from what it had learned of the traffic before this start")
        except ValueError as error:
            logger.warning(
                "kvtide learns the traffic anew, and ignores its record of it: %s", error
            )

    def save_if_due(self) -> None:
        if wall_clock() >= self._due_time:
            self.save()

    def save(self) -> None:
        """An idle engine saves nothing, so a standby never overwrites a busy engine's record."""
        self._due_time = wall_clock() + _SAVE_SECONDS
        if self._manager.num_admitted > self._num_admitted:
            self._num_admitted = self._manager.num_admitted
            self._write(self._name, self._core.export_learned(self._max_bytes))
