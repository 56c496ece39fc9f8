"""What a `DiskStore`'s outcomes mean to the core."""

from enum import IntEnum

from kvtide._core.disk import Outcome


class Presence(IntEnum):
    """How a disk job has ended for one key. Of several workers' answers, the lowest counts."""

    FAILED = 0
    MISSING = 1
    PRESENT = 2


_PRESENCES = dict.fromkeys(Outcome, Presence.MISSING) | {
    Outcome.FAILED: Presence.FAILED,
    Outcome.DONE: Presence.PRESENT,
    Outcome.PRESENT: Presence.PRESENT,
}
_TO_PRESENCES = bytes.maketrans(bytes(_PRESENCES), bytes(_PRESENCES.values()))


def presences(outcomes: bytes) -> bytes:
    return outcomes.translate(_TO_PRESENCES)
