"""A worker's account in the ledger. It lasts as long as the process that has the pages.

A starting engine sets room aside on its devices, and locks them whenever vLLM measures their free
memory. They are unlocked while its weights load, when only other starting engines must wait. So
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
        self._locations, self._start_bytes = [self.location], device_bytes
        self._ranks: Ranks = _Alone()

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

    def join(self, num_bytes: int | None = None) -> None:
        """Has the neighbours make this much room, or else all they can, and locks the device."""
        self._start_bytes = num_bytes or self._device_bytes
        self._take_devices()

    def rejoin_with_ranks(self, connect: Callable[[], None], ranks: Ranks) -> None:
        """Leaves the ledger while the engine's ranks connect, then joins again as one engine."""
        self._account.close()
        connect()
        everyones = ranks.all_gather((self.location, secrets.randbits(64)))
        locations, engine_ids = zip(*everyones, strict=True)
        self._num_here = locations.count(self.location)
        self._account = self._open_account(engine_ids[0])
        self._locations, self._ranks = sorted(set(locations)), ranks
        self._take_devices()

    def resume_start(self, num_bytes: int | None) -> None:
        """Locks a starting engine's devices again, once each has this much room for it.

        Every rank must call it. With None, the neighbours make all the room that they can.
        """
        self.make_room(num_bytes or self._device_bytes)
        # A neighbour gives nothing back while any of its devices is locked.
        self._ranks.barrier()
        self._lock_in_order()

    def make_room(self, num_bytes: int) -> None:
        """Sets memory aside in place of any that was, and waits for the neighbours to free it."""
        if self._needs_room:
            waiting.for_room(self._account, num_bytes)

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

    def set_quota(
        self,
        min_extents: int,
        longest_extents: int,
        overhead: int,
        capacity: int,
        lendable: int = 0,
    ) -> bool:
        """Writes the worker's bounds, and returns whether it has room to stay awake.

        `longest_extents` hold one longest request. `capacity` is what was free before the worker
        touched the device. Sleep frees `lendable` bytes of its overhead.
        """
        own_min = self.mapper.set_min(min_extents)
        longest = self.mapper.bytes_to_guarantee(longest_extents)
        max_bytes = self._max or self._device_bytes
        if (least := max(own_min, longest) * self._num_here) > max_bytes:
            raise ValueError(
                f'kvtide\'s "max" is {format_size(max_bytes)}, but this engine needs '
                f'{format_size(least)}: its "min", or one longest request. Raise "max", or '
                "lower --max-model-len."
            )
        # The neighbours' figure comes first: this one lacks their overhead, which the ledger
        # would subtract a second time.
        capacity = self._account.device_capacity() or capacity
        own_max = min(max_bytes // self._num_here, self.mapper.buffer_bytes)
        loan = lendable if self._lends else None
        return self._account.set_quota(own_min, own_max, overhead, capacity, loan, longest)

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

    def _lock_in_order(self) -> None:
        for location in self._locations:
            if location == self.location:
                self._lock()
            self._ranks.barrier()

    def _take_devices(self) -> None:
        """Begins a start, once no other is under way and the neighbours that should sleep do."""
        account, num_bytes, asks = (
            self._account,
            self._start_bytes,
            self._lends and self._needs_room,
        )
        while True:
            self._lock_in_order()
            must_wait = account.is_neighbour_loading()
            must_wait = must_wait or (asks and account.ask_neighbours_to_sleep(num_bytes))
            if not any(self._ranks.all_gather(must_wait)):
                break
            # A neighbour needs the locks in order to go on starting, or to sleep.
            self.unlock()
            waiting.until(lambda: not account.is_neighbour_loading(), "another engine's start")
            asks = asks and waiting.let_neighbours_sleep(account, num_bytes)
            self._ranks.barrier()
        account.begin_loading()
        if self._needs_room:
            # This comes before the unlock, or a sleeper could wake into the room.
            account.set_aside(num_bytes)
        self.unlock()
        self.resume_start(num_bytes)

    def _require_room_for_min(self) -> None:
        bounds = {"budget": self._budget, "max": self._max, "device": self._device_bytes}
        for key, most in bounds.items():
            if most is not None and self.min_bytes > most:
                raise ValueError(
                    f'kvtide\'s "min" is {format_size(self.min_bytes)}, which is more than its '
                    f'{key}, {format_size(most)}. Lower "min".'
                )
