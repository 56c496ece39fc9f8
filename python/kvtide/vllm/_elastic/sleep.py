"""vLLM's sleep mode under elastic memory, whether it is entered by hand or by `auto_sleep`."""

import time
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState

from kvtide._elastic.controller import Controller
from kvtide._elastic.messages import POLL_SECONDS
from kvtide.vllm._elastic.workers import Workers
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

# The least time that a wake-up waits for room, since a `max_wait_s` of 0 is meant for admission.
_MIN_WAIT_SECONDS = 5
# The time that it waits under "auto". Stock vLLM has no such wait to go by.
_AUTO_WAIT_SECONDS = 600


class SleepHooks:
    """Hooks on the executor, which every sleep and wake-up passes through."""

    def __init__(
        self, executor: Any, workers: Workers, controller: Controller, options: Options
    ) -> None:
        self._executor, self._workers, self._controller = executor, workers, controller
        self._options = options

    def sleep(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._workers.locking_devices():
            self._controller.sleep()
            stock(*args, **kwargs)
            if self._options.sleep_after_s is not None:
                self._workers.lend()

    def discard(self, stock: Callable[[tuple[str, ...]], None], tags: tuple[str, ...]) -> None:
        with self._workers.locking_devices():
            if "kv_cache" in tags:
                self._controller.sleep()
            stock(tags)

    def wake_up(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if was_lending := self._workers.is_lending:
            self._wait_for_room()
        with self._workers.locking_devices():
            stock(*args, **kwargs)
            if "kv_cache" not in self._executor.sleeping_tags:
                self._workers.charge_first_extent()
                self._controller.wake()
            elif was_lending and "weights" in self._executor.sleeping_tags:
                # vLLM ignores a call that names the wrong tags.
                self._workers.lend()

    def set_pause_state(self, stock: Callable[[PauseState], None], state: PauseState) -> None:
        """A hook on the scheduler. vLLM would let `/resume` run requests on unmapped memory."""
        if state == PauseState.UNPAUSED and self._executor.sleeping_tags:
            logger.warning("The engine is asleep, so it stays paused until it is woken up.")
        else:
            stock(state)

    def _wait_for_room(self) -> None:
        since, deadline = time.time(), time.monotonic() + seconds_to_wait(self._options)
        while not self._workers.try_claim_room(since):
            if time.monotonic() > deadline:
                self._workers.leave_queue()
                raise TimeoutError(no_room_message(self._options))
            time.sleep(POLL_SECONDS)


def seconds_to_wait(options: Options) -> float:
    fixed = options.fixed_max_wait_s
    return _AUTO_WAIT_SECONDS if fixed is None else max(fixed, _MIN_WAIT_SECONDS)


def no_room_message(options: Options) -> str:
    return (
        f"The engine is asleep, and got no room to wake within {seconds_to_wait(options):g} s "
        '(kvtide\'s "max_wait_s"). `kvtide status` shows the engines that have the memory.'
    )
