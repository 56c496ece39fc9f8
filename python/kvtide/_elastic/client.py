"""A worker's account in the ledger. It lasts as long as the process that has the pages.

An engine locks all its devices while it starts, because vLLM measures their free memory then. So
that no two engines wait for each other, each locks its devices in the order of their locations, and
has none locked while its ranks connect.
"""

import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from kvtide._elastic import waiting
from kvtide._elastic.geometry import BufferGeometry
from kvtide._elastic.mapper import ExtentMapper, Pages
from kvtide._native import Account
from kvtide._sizes import Size, format_size

HOST = "cpu"
"""The ledger's name for the host's own memory."""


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
    sleep_after_s: float | None = None


class Ranks(Protocol):
    """The collective operations among all of an engine's workers."""

    def all_gather(self, own: object) -> list[Any]: ...

    def barrier(self) -> None: ...


class _Alone:
    """The collective operations of a worker that has not met its ranks."""

    def all_gather(self, own: object) -> list[Any]:
        return [own]

    def barrier(self) -> None:
        pass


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
        # How many of the engine's workers divide its `min` and `max` here. On a GPU it is one.
        self._num_here = 1
        self._require_room_for_min()
        self._lends = options.sleep_after_s is not None
        # Neighbours' caches may fill the room that the weights need, except under a host budget.
        self._needs_room = device != HOST or self._budget is None
        self._account = self._open_account(engine_id=None)

    @property
    def min_bytes(self) -> int:
        return (self._min or 0) // self._num_here

    @property
    def max_bytes(self) -> int | None:
        """The most that this worker could ever map, or None if the options set no bound."""
        limits = (it // self._num_here for it in (self._budget, self._max) if it is not None)
        return min(limits, default=None)

    @property
    def account(self) -> Account:
        return self._account

    def name(self) -> str:
        return self._account.name

    def join(self) -> None:
        """Locks the device, and waits for the neighbours to make room for the model's weights."""
        self._take_devices([self.location], _Alone())

    def rejoin_with_ranks(self, connect: Callable[[], None], ranks: Ranks) -> None:
        """Leaves the ledger while the engine's ranks connect, then joins again as one engine."""
        self._account.close()
        connect()
        everyones = ranks.all_gather((self.location, secrets.randbits(64)))
        locations, engine_ids = zip(*everyones, strict=True)
        self._num_here = locations.count(self.location)
        self._account = self._open_account(engine_ids[0])
        self._take_devices(sorted(set(locations)), ranks)

    def try_lock(self, location: DeviceLocation) -> bool:
        """Queues for a device's lock. Returns true if the worker owns it or is on another device.

        The lock lapses within seconds unless this or `keeping_lock` is called again.
        """
        if location != self.location:
            return True
        self._account.lease_device()
        return self._account.owns_lock()

    @contextmanager
    def keeping_lock(self) -> Iterator[None]:
        """Keeps the device locked through a long call, such as one that moves the weights."""
        self._lock()
        try:
            yield
        finally:
            self._account.lease_device()

    def unlock(self) -> None:
        self._account.unlock_device()

    def attach_buffer(self, geometry: BufferGeometry, extent_size: int, pages: Pages) -> None:
        self.mapper = ExtentMapper(self._account, geometry, extent_size, pages)

    def set_quota(self, min_extents: int, overhead: int, capacity: int, lendable: int = 0) -> bool:
        """Writes the worker's bounds, and returns whether it has room to stay awake.

        `capacity` is what was free before it touched the device. Sleep frees `lendable` bytes of
        its overhead.
        """
        min_bytes = self.mapper.bytes_to_guarantee(min_extents) * self._num_here
        max_bytes = self._max or self._device_bytes
        if min_bytes > max_bytes:
            raise ValueError(
                f'kvtide\'s "max" is {format_size(max_bytes)}, but this engine must be sure of '
                f'{format_size(min_bytes)}: its "min", or one longest request. Raise "max", or '
                "lower --max-model-len."
            )
        # The neighbours' figure comes first: this one lacks their overhead, which the ledger
        # would subtract a second time.
        capacity = self._account.device_capacity() or capacity
        own_min = min_bytes // self._num_here
        own_max = min(max_bytes // self._num_here, self.mapper.buffer_bytes)
        loan = lendable if self._lends else None
        return self._account.set_quota(own_min, own_max, overhead, capacity, loan)

    def charge_first_extent(self) -> bool:
        return self.mapper.charge_first_extent()

    def can_wake(self) -> bool:
        return self._account.can_wake()

    def try_wake(self, ticket: int) -> bool:
        return self._account.try_wake(ticket)

    def leave_queue(self, is_waking: bool) -> None:
        self._account.leave_queue(is_waking)

    def report_wake(self, seconds: float) -> None:
        self._account.report_wake(round(1000 * seconds))

    def leave(self) -> None:
        self._account.close()

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """Leaves the ledger on an error, or a process that survives it would keep the lock."""
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _open_account(self, engine_id: int | None) -> Account:
        account = Account(self.location.device, self._pool, self._name, self._budget, engine_id)
        account.keep_repaired()
        return account

    def _lock(self) -> None:
        self._account.lock_device(reclaim=False)
        waiting.until(self._account.owns_lock, "its turn")

    def _take_devices(self, locations: list[DeviceLocation], ranks: Ranks) -> None:
        """Locks a starting engine's devices, once the neighbours that should sleep have done so."""
        asks = self._lends and self._needs_room
        while True:
            for location in locations:
                if location == self.location:
                    self._lock()
                ranks.barrier()
            if not any(ranks.all_gather(asks and self._account.ask_neighbours_to_sleep())):
                break
            # A neighbour needs the locks in order to sleep.
            self.unlock()
            asks = asks and waiting.let_neighbours_sleep(self._account)
            ranks.barrier()
        if self._needs_room:
            waiting.reclaim(self._account)

    def _require_room_for_min(self) -> None:
        bounds = {"budget": self._budget, "max": self._max, "device": self._device_bytes}
        for key, most in bounds.items():
            if most is not None and self.min_bytes > most:
                raise ValueError(
                    f'kvtide\'s "min" is {format_size(self.min_bytes)}, which is more than its '
                    f'{key}, {format_size(most)}. Lower "min".'
                )
