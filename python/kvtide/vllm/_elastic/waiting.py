"""Where an engine waits for its neighbours. A scheduler step never does."""

import time
from collections.abc import Callable

from vllm.logger import init_logger

from kvtide._native import Account
from kvtide.vllm._elastic.controller import POLL_SECONDS

logger = init_logger("vllm.kvtide")

# How long a starting engine waits for a neighbour that does not give, such as one that is stopped.
_PATIENCE_SECONDS = 10
# Starting takes minutes, and two engines cannot measure a device at once.
_TURN_SECONDS = 1800


def reclaim(account: Account) -> None:
    """Have the neighbours give up their caches. It is this account's turn to hold."""
    account.hold(reclaim=True)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while account.neighbours_spare() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    account.hold(reclaim=False)


def until(is_done: Callable[[], bool], what: str) -> None:
    start, has_said = time.monotonic(), False
    while not is_done():
        waited = time.monotonic() - start
        if waited > _TURN_SECONDS:
            raise TimeoutError(f"kvtide waited {_TURN_SECONDS} s for {what}. See `kvtide status`.")
        if waited > 1 and not has_said:
            logger.info("kvtide is waiting for %s on the device. See `kvtide status`.", what)
            has_said = True
        time.sleep(POLL_SECONDS)
