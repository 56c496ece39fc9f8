"""A worker's copies in one direction, made one after another by a thread of their own.

Every copy gets an outcome, unless the device never answers. Then only this thread is stuck: no
call here waits without a deadline.
"""

import queue
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from vllm.logger import init_logger

logger = init_logger("vllm.kvtide")

# A call to the driver has a descriptor for each block in each region of the KV memory. ROCm faults
# above 8,192 of them, and CUDA has been seen to at 51,828 (vllm-project/vllm#49276).
MAX_DESCRIPTORS = 8192
# The scheduler stops sending copies long before it has this many unanswered.
_OUTCOMES_KEPT = 4096


class Link(Protocol):
    """One direction between the device's memory and the host's."""

    num_regions: int

    def mark(self) -> object:
        """Stands for all the work that the model's thread has given the device so far."""

    def follow(self, mark: object) -> None:
        """Orders the next copies after that work."""

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Starts to copy these blocks in every region."""

    def wait(self) -> None:
        """Returns once no copy is under way."""


class _Copy(NamedTuple):
    number: int
    sources: Sequence[int]
    destinations: Sequence[int]
    after: object


class Copier:
    def __init__(self, link: Link, name: str) -> None:
        self.link = link
        self._queue = queue.SimpleQueue[_Copy | None]()
        self._is_closed = False
        self._num_failed = 0
        # The condition guards the three fields below it.
        self._changed = threading.Condition()
        self._num_unended = 0
        self._untaken: dict[int, bool] = {}
        self._recent = deque[tuple[int, bool]](maxlen=_OUTCOMES_KEPT)
        # Python would wait for any other kind of thread as it exits.
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(
        self, number: int, sources: Sequence[int], destinations: Sequence[int], after: object
    ) -> None:
        with self._changed:
            self._num_unended += 1
        self._queue.put(_Copy(number, sources, destinations, after))

    def take_outcomes(self) -> dict[int, bool]:
        """Whether each copy that has ended since the last call has succeeded."""
        with self._changed:
            outcomes, self._untaken = self._untaken, {}
        return outcomes

    def recent_outcomes(self) -> dict[int, bool]:
        """The same for the latest copies, whether or not they have been taken."""
        with self._changed:
            return dict(self._recent)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether every copy has ended in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._num_unended, timeout_s)

    def close(self) -> None:
        """Gives up what the device has not been handed yet."""
        self._is_closed = True
        self._queue.put(None)

    def _run(self) -> None:
        while (copy := self._queue.get()) is not None:
            try:
                has_succeeded = self._make(copy)
            except Exception:
                has_succeeded = False
                self._log_failure()
            with self._changed:
                self._untaken[copy.number] = has_succeeded
                self._recent.append((copy.number, has_succeeded))
                self._num_unended -= 1
                self._changed.notify_all()

    def _make(self, copy: _Copy) -> bool:
        size = max(MAX_DESCRIPTORS // self.link.num_regions, 1)
        try:
            self.link.follow(copy.after)
            for start in range(0, len(copy.sources), size):
                if self._is_closed:
                    return False
                part = slice(start, start + size)
                self.link.copy(copy.sources[part], copy.destinations[part])
            return True
        finally:
            # A failed copy's earlier parts still write to blocks that its outcome will free.
            self.link.wait()

    def _log_failure(self) -> None:
        self._num_failed += 1
        # A broken link fails at every step, so the log has only failures 1, 2, 4, 8 and so on.
        if self._num_failed.bit_count() == 1:
            logger.exception(
                "A copy of kvtide's host tier has failed, which costs its hits (%d so far)",
                self._num_failed,
            )
