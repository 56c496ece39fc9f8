"""What an engine does between its steps, so that transfers end and the scheduler learns of it."""

import threading
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from kvtide.vllm._host.tier import Tier

# A server's loop sleeps this long after a step that has run no model.
_NAP_SECONDS = 0.001
_SECONDS_BETWEEN_POLLS = 2.0


class Napping:
    """A hook on an engine in its caller's process, which is stepped with no pause.

    Empty steps let go of the GIL so briefly that a thread that copies may never get it.
    """

    def __init__(self, tier: Tier) -> None:
        self._tier = tier

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        stock(model_executed)
        if not model_executed and self._tier.is_copying:
            time.sleep(_NAP_SECONDS)


class StallPolls:
    """A hook on a server's engine, which has it take a step now and then while a tier is stalled.

    An idle engine does not step for an overdue transfer, and workers report only with a step. So
    the tier would count as stalled until the next request, long after the transfer has ended.
    """

    def __init__(self, tier: Tier, input_queue: Any) -> None:
        self._tier, self._input_queue = tier, input_queue
        self._has_timer = False

    def post_step(self, stock: Callable[[bool], None], model_executed: bool) -> None:
        stock(model_executed)
        if not self._has_timer and self._tier.is_any_stalled:
            self._has_timer = True
            timer = threading.Timer(_SECONDS_BETWEEN_POLLS, self._wake)
            timer.daemon = True
            timer.start()

    def _wake(self) -> None:
        self._has_timer = False
        self._tier.is_poll_due = True
        self._input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
