"""The time by which admission and TTL hints go."""

import time

# What a `StepClock` takes a step and each of its tokens to cost: those of a large model on one GPU.
_SECONDS_PER_STEP = 0.015
_SECONDS_PER_TOKEN = 0.0001


def wall_clock() -> float:
    """The time in seconds. It looks the function up anew, since simulations replace it."""
    return time.monotonic()


class StepClock:
    """A time in seconds that passes only with the engine's steps.

    Under `external_launcher` each rank has a scheduler, and all must build the same batches. Their
    wall clocks differ, but their steps do not.
    """

    def __init__(self) -> None:
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def advance(self, num_tokens: int) -> None:
        """Lets the time of a step with this many tokens pass."""
        self._now += _SECONDS_PER_STEP + _SECONDS_PER_TOKEN * num_tokens
