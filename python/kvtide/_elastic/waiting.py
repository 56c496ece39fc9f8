"""The loops in which an engine waits for its neighbours. A scheduler step never waits."""

import logging
import math
import time
from collections.abc import Callable

from kvtide._elastic.messages import POLL_SECONDS
from kvtide._native import Account
from kvtide._sizes import format_size

# vLLM shows only the loggers under its own name.
logger = logging.getLogger("vllm.kvtide")

# How long an engine waits for its neighbours to free any more of their caches.
_PATIENCE_SECONDS = 10
# How long it waits for neighbours to copy their weights to the host, one after another.
_SLEEP_PATIENCE_SECONDS = 120
# Starting takes minutes, and two engines cannot measure a device at once.
_TIMEOUT_SECONDS = 1800


def for_room(account: Account, num_bytes: int) -> None:
    """Sets memory aside, and waits for the neighbours to free it while they make progress."""
    least, deadline = math.inf, 0.0
    while excess := account.set_aside(num_bytes):
        if excess < least:
            least, deadline = excess, time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            logger.warning(
                "kvtide goes on without %s that neighbours have not freed.", format_size(excess)
            )
            return
        time.sleep(POLL_SECONDS)


def let_neighbours_sleep(account: Account, num_bytes: int) -> bool:
    """Waits for the idle neighbours that allow it to sleep, and returns whether they did."""
    deadline = time.monotonic() + _SLEEP_PATIENCE_SECONDS
    while account.ask_neighbours_to_sleep(num_bytes):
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
