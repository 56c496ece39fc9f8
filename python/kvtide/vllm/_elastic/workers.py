"""An engine's calls to its workers. Each worker has an account in the ledger of its own host."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from kvtide._elastic import waiting
from kvtide._elastic.client import DeviceClient, DeviceLocation
from kvtide._elastic.messages import BlockUsage, ExtentOp, Reply
from kvtide._sizes import format_size
from kvtide.vllm._elastic import worker

logger = init_logger("vllm.kvtide")

# The time for which an engine whose room another program has taken leaves the queue to others.
_RETRY_SECONDS = 10


class Workers:
    """An engine's workers, reached through its executor."""

    def __init__(self, executor: Any, locations: list[DeviceLocation]) -> None:
        self._executor, self._locations = executor, sorted(set(locations))
        self.is_lending = False
        """Whether the engine has lent its room, which it must get back before it wakes."""
        self._next_claim = 0.0

    def ask(self, method: Callable[..., object], *args: object) -> list[Any]:
        """Calls a method of each worker's `DeviceClient`."""
        answers: list[Any] = self._executor.collective_rpc(worker.ask_client, args=(method, *args))
        return answers

    def send(self, operations: list[ExtentOp], usage: BlockUsage) -> Future[list[Reply]]:
        timeout = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        replies: Future[list[Reply]] = self._executor.collective_rpc(
            worker.execute, timeout, (operations, usage), non_block=True
        )
        return replies

    def charge_first_extent(self) -> None:
        """Charges the first extent, if possible before the devices are unlocked.

        Otherwise the next engine to start could lock them, and keep this one waiting.
        """
        if not self._all(DeviceClient.charge_first_extent):
            # Neighbours give nothing back while any of their devices is locked.
            self.unlock()
            waiting.until(partial(self._all, DeviceClient.charge_first_extent), "room")

    def try_lock(self) -> bool:
        """Queues for the devices' locks, in the order of all engines. Returns whether it has them.

        vLLM measures the devices as it sleeps, and so does an engine that starts.
        """
        return all(self._all(DeviceClient.try_lock, location) for location in self._locations)

    def unlock(self) -> None:
        self.ask(DeviceClient.unlock)

    @contextmanager
    def locking_devices(self) -> Iterator[None]:
        try:
            waiting.until(self.try_lock, "its turn")
            yield
        finally:
            self.unlock()

    def lend(self) -> None:
        self._executor.collective_rpc(worker.lend)
        self.is_lending = True

    def try_claim_room(self, waiting_since: float) -> bool:
        """Takes a turn in the queue to wake. Returns whether it has its room, and the locks.

        `waiting_since` is a `time.time()`, which is the ticket on every host.
        """
        if time.monotonic() < self._next_claim or not self._all(DeviceClient.can_wake):
            # It would hold up the queues of its other devices.
            self.leave_queue()
            return False
        has_room = partial(self._all, DeviceClient.try_wake, round(1e6 * waiting_since))
        # An engine that started while this one waited for the locks may have taken the room.
        if not has_room():
            self.unlock()
        elif self.try_lock() and has_room() and self._is_room_free():
            self.ask(DeviceClient.leave_queue, True)
            self.is_lending = False
        return not self.is_lending

    def leave_queue(self) -> None:
        """Gives up waking."""
        self.ask(DeviceClient.leave_queue, False)
        self.unlock()

    def _is_room_free(self) -> bool:
        """vLLM's engine would die of a wake-up that ran out of memory."""
        if num_lacking := max(self._executor.collective_rpc(worker.bytes_lacking)):
            logger.warning(
                "kvtide's engine cannot wake: a program outside kvtide has taken %s of its room.",
                format_size(num_lacking),
            )
            self._next_claim = time.monotonic() + _RETRY_SECONDS
            self.leave_queue()
        return not num_lacking

    def _all(self, method: Callable[..., bool], *args: object) -> bool:
        return all(self.ask(method, *args))
