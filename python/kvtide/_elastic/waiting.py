"""The loops in which an engine waits for its neighbours. A scheduler step never waits."""

import logging
import time
from collections.abc import Callable

from kvtide._elastic.messages import POLL_SECONDS
from kvtide._native import Account

# vLLM shows only the loggers under its own name.
logger = logging.getLogger("vllm.kvtide")

# How long a starting engine waits for a neighbour to free its cache. A suspended one never does.
_PATIENCE_SECONDS = 10
# How long it waits for neighbours to copy their weights to the host, one after another.
_SLEEP_PATIENCE_SECONDS = 120
# Starting takes minutes, and two engines cannot measure a device at once.
_TIMEOUT_SECONDS = 1800


def reclaim(account: Account) -> None:
    """Asks the neighbours to unmap their caches, and waits. The account must own the lock."""
    account.lock_device(reclaim=True)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while account.reclaimable() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    account.lock_device(reclaim=False)


def let_neighbours_sleep(account: Account) -> bool:
    """Waits for the idle neighbours that allow it to sleep, and returns whether they did."""
    deadline = time.monotonic() + _SLEEP_PATIENCE_SECONDS
    while account.ask_neighbours_to_sleep():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def until(is_done: Callable[[], bool], what: str) -> None:
    """Polls until a condition holds. `what` names the thing awaited, for the log."""
    start, has_logged = time.monotonic(), False
    while not is_done():
        waited = time.monotonic() - start
        if waited > _TIMEOUT_SECONDS:
            raise TimeoutError(
                f"kvtide waited {_TIMEOUT_SECONDS} s for {what}. See `kvtide status`."
            )
        if waited > 1 and not has_logged:
            logger.info("kvtide is waiting for %s on the device. See `kvtide status`.", what)
            has_logged = True
        time.sleep(POLL_SECONDS)
