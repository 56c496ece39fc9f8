"""All that the API servers know together, in one block of memory whose size is fixed.

It starts as zeros, and has no lock, so a server that is killed or suspended blocks no other. Each
number is an aligned word that is written whole. Two servers that write at once can lose an update,
or leave a row with parts of both. Either costs one poor estimate, which later requests correct.
Only the loads must add up exactly, so each server has a row of them that no other writes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtide._placement.prompts import Keys

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Memory = NDArray[np.void]

NUM_AGES = 10

# A prompt takes 10 to 50 rows of keys, so a rank's last several thousand prompts are remembered.
_KEYS_PER_RANK = 1 << 17
_CONTEXTS_PER_RANK = 1 << 14


def _layout(num_ranks: int, num_servers: int) -> np.dtype[np.void]:
    def numbers(*shape: int) -> tuple[type, tuple[int, ...]]:
        return np.float64, shape

    def table(rows_per_rank: int, num_values: int) -> tuple[Any, int]:
        return [("key", np.uint64), ("values", *numbers(num_values))], rows_per_rank * num_ranks

    fields = {
        # placement.py
        "capacities": numbers(4, num_ranks),
        "versions": numbers(num_ranks),
        "loads": numbers(num_servers, 4, num_ranks),
        "heartbeats": numbers(num_servers),
        "traffic": numbers(3),
        # holdings.py
        "clocks": numbers(num_ranks),
        "forgotten": numbers(num_ranks + 1),
        "survival": numbers(NUM_AGES),
        "shared_survival": numbers(1),
        "node_stamps": table(_KEYS_PER_RANK, 1),
        "rank_stamps": table(_KEYS_PER_RANK, 1),
        # contexts.py
        "paused_tokens": numbers(2, num_ranks),
        "pauses": table(_CONTEXTS_PER_RANK, 4),
        "forks": table(_CONTEXTS_PER_RANK, 2),
    }
    return np.dtype([(name, *field) for name, field in fields.items()])


def size_of(num_ranks: int, num_servers: int) -> int:
    """The bytes that the API servers share."""
    return _layout(num_ranks, num_servers).itemsize


def view(buffer: Any, num_ranks: int, num_servers: int) -> Memory:
    """The fields of a shared buffer, or of private memory if `buffer` is None."""
    layout = _layout(num_ranks, num_servers)
    return np.zeros((), layout) if buffer is None else np.ndarray((), layout, buffer)


class Table:
    """A map from keys to rows of numbers. A key has one slot, and takes it from any other."""

    def __init__(self, rows: Memory) -> None:
        self._keys: Keys = rows["key"]
        self._values: Floats = rows["values"]

    def find(self, keys: Keys) -> tuple[Indices, Floats]:
        """The indices of the keys that it has, and their rows."""
        slots = self._slots(keys)
        found = np.flatnonzero(self._keys[slots] == keys)
        return found, self._values[slots[found]]

    def put(self, keys: Keys, values: Sequence[float]) -> None:
        slots = self._slots(keys)
        self._values[slots], self._keys[slots] = values, keys

    def remove(self, keys: Keys) -> None:
        self._keys[self._slots(keys)] = 0

    def _slots(self, keys: Keys) -> Indices:
        return (keys % np.uint64(len(self._keys))).view(np.intp)


class Means:
    """Moving averages. Memory holds their distances from a prior, so that zeros are a start."""

    _WEIGHT_OF_A_SAMPLE = 1 / 32

    def __init__(self, distances: Floats, prior: ArrayLike) -> None:
        self._distances, self._prior = distances, np.asarray(prior, np.float64)

    @property
    def values(self) -> Floats:
        return self._prior + self._distances

    def observe(self, sample: float | Floats, which: int | Indices = 0) -> None:
        self._distances[which] += self._WEIGHT_OF_A_SAMPLE * (sample - self.values[which])
