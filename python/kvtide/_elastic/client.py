"""A worker's account in the ledger. It lives and dies with the process that has the pages.

An engine locks all its devices while it starts, because vLLM measures their free memory then. So
that no two engines wait for each other, each locks its devices in the order of their locations, and
has none locked while its ranks connect.
"""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from kvtide._elastic import waiting
from kvtide._elastic.geometry import BufferGeometry
from kvtide._elastic.mapper import ExtentMapper, Pages
from kvtide._native import Account
from kvtide._sizes import Size, format_size

HOST = "cpu"
"""The ledger's name for the host's own memory."""

# The time between repairs of the worker's record. A newcomer waits 0.2 s for a damaged one.
_REPAIR_SECONDS = 0.05


class DeviceLocation(NamedTuple):
    """A device in a ledger. GPUs are named by UUID, but every host has a device called `HOST`."""

    device: str
    host: str
    ledger: str


class SharingOptions(NamedTuple):
    """The user's options of the same names."""

    pool: str | None = None
    budget: str | int | None = None
    min: str | int | None = None
    max: str | int | None = None


class Ranks(Protocol):
    """The collective operations among all of an engine's workers."""

    def all_gather(self, own: object) -> list[Any]: ...

    def barrier(self) -> None: ...


class DeviceClient:
    mapper: ExtentMapper

    def __init__(self, name: str, options: SharingOptions, device: str, device_bytes: int) -> None:
        ledger = os.environ.get("KVTIDE_LEDGER_DIR", "")
        self.location = DeviceLocation(device, socket.gethostname(), ledger)
        self._name, self._pool = name, options.pool or "default"
        self._budget, self._min, self._max = (
            None if size is None else Size.parse(size).bytes(device_bytes)
            for size in (options.budget, options.min, options.max)
        )
        self._device_bytes = device_bytes
        # The engine's workers on this device, which divide its `min` and `max`. A GPU has one.
        self._num_here = 1
        self._require_room_for_min()
        self._account = self._open_account(engine_id=None)
        self._has_left = threading.Event()
        threading.Thread(target=self._keep_repaired, name="kvtide-ledger", daemon=True).start()

    @property
    def min_bytes(self) -> int:
        return (self._min or 0) // self._num_here

    @property
    def max_bytes(self) -> int | None:
        """The most that this worker could ever map, if the options say."""
        limits = (it // self._num_here for it in (self._budget, self._max) if it is not None)
        return min(limits, default=None)

    def name(self) -> str:
        return self._account.name

    def join(self) -> None:
        """Locks the device, and has the neighbours make room for the model's weights."""
        waiting.until(partial(self.try_lock, self.location), "its turn")
        self._make_room()

    def rejoin_with_ranks(self, connect: Callable[[], None], ranks: Ranks) -> None:
        """Leaves the ledger while the engine's ranks connect, then joins again as one engine."""
        self._account.close()
        connect()
        everyones = ranks.all_gather((self.location, secrets.randbits(64)))
        locations, engine_ids = zip(*everyones, strict=True)
        self._num_here = locations.count(self.location)
        self._account = self._open_account(engine_ids[0])
        for location in sorted(set(locations)):
            waiting.until(partial(self.try_lock, location), "its turn")
            ranks.barrier()
        self._make_room()

    def try_lock(self, location: DeviceLocation) -> bool:
        """Queues for a device's lock if the worker is there. Returns whether it need not wait."""
        if location != self.location:
            return True
        self._account.lock_device(reclaim=False)
        return self._account.owns_lock()

    def unlock(self) -> None:
        self._account.unlock_device()

    def attach_buffer(self, geometry: BufferGeometry, extent_size: int, pages: Pages) -> None:
        self.mapper = ExtentMapper(self._account, geometry, extent_size, pages)

    def set_quota(self, min_extents: int, step_blocks: int, overhead: int, capacity: int) -> None:
        """Writes the worker's bounds. `capacity` is what was free before it touched the device."""
        min_bytes = self.mapper.bytes_to_guarantee(min_extents) * self._num_here
        max_bytes = self._max or self._device_bytes
        if min_bytes > max_bytes:
            raise ValueError(
                f'kvtide\'s "max" is {format_size(max_bytes)}, but this engine must be sure of '
                f'{format_size(min_bytes)}: its "min", or one longest request. Raise "max", or '
                "lower --max-model-len."
            )
        # A later engine finds less free, and what it lacks is its neighbours' overhead.
        capacity = self._account.device_capacity() or capacity
        own_max = max_bytes // self._num_here
        self.mapper.set_quota(min_extents, step_blocks, own_max, overhead, capacity)

    def charge_first_extent(self) -> bool:
        return self.mapper.charge(0)

    def leave(self) -> None:
        self._has_left.set()
        self._account.close()

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Leaves the ledger on an error. A worker's process can outlive it, with the lock."""
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _open_account(self, engine_id: int | None) -> Account:
        return Account(self.location.device, self._pool, self._name, self._budget, engine_id)

    def _make_room(self) -> None:
        # Weights need the room that neighbours' caches take. A budget on the host leaves plenty.
        if self.location.device != HOST or self._budget is None:
            waiting.reclaim(self._account)

    def _keep_repaired(self) -> None:
        """Repairs the worker's record if it is damaged, even while the engine is in a long step."""
        while not self._has_left.wait(_REPAIR_SECONDS):
            self._account.target()

    def _require_room_for_min(self) -> None:
        bounds = {"budget": self._budget, "max": self._max, "device": self._device_bytes}
        for key, most in bounds.items():
            if most is not None and self.min_bytes > most:
                raise ValueError(
                    f'kvtide\'s "min" is {format_size(self.min_bytes)}, which is more than its '
                    f'{key}, {format_size(most)}. Lower "min".'
                )
