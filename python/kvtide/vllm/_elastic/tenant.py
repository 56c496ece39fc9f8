"""A worker's stay on its device. Its account lives and dies with the process that has the pages.

An engine holds all its devices still while it starts. So that no two engines wait for each other,
each takes its devices in the order of their places, and holds none while its ranks connect.
"""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed
from vllm.distributed import get_world_group

from kvtide._native import Account
from kvtide._sizes import Size, format_size
from kvtide.vllm._elastic import waiting
from kvtide.vllm._elastic.device import HOST
from kvtide.vllm._elastic.geometry import Geometry
from kvtide.vllm._elastic.share import Pages, Share
from kvtide.vllm._options import Options

# Well within the fifth of a second that a newcomer gives a damaged record.
_REPAIR_SECONDS = 0.05
# The ranks have only just connected, so one that takes this long is not coming.
_ROLL_CALL = timedelta(seconds=60)


class Place(NamedTuple):
    """A device in a ledger. GPUs are named by UUID, but every host has a device called `HOST`."""

    device: str
    host: str
    ledger: str


class Tenant:
    share: Share

    def __init__(self, name: str, options: Options, device: str, device_bytes: int) -> None:
        self.place = Place(device, socket.gethostname(), os.environ.get("KVTIDE_LEDGER_DIR", ""))
        self._name, self._pool = name, options.pool or "default"
        self._budget, self._min, self._max = (
            None if size is None else Size.parse(size).bytes(device_bytes)
            for size in (options.budget, options.min, options.max)
        )
        self._device_bytes = device_bytes
        # The engine's workers in this place, which split its `min` and `max`. A GPU has one.
        self._num_here = 1
        self._require_room_for_min()
        self._account = self._join(engine_id=None)
        self._has_left = threading.Event()
        threading.Thread(target=self._keep_repaired, name="kvtide-ledger", daemon=True).start()

    @property
    def min_bytes(self) -> int:
        return (self._min or 0) // self._num_here

    @property
    def pool_bytes(self) -> int | None:
        """The most that this worker could ever map, if the options say."""
        limits = (it // self._num_here for it in (self._budget, self._max) if it is not None)
        return min(limits, default=None)

    def name(self) -> str:
        return self._account.name

    def arrive(self) -> None:
        waiting.until(partial(self.has_turn, self.place), "its turn")
        self._make_room()

    def meet_other_ranks(self, connect: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stands for the call that makes vLLM's world group. The weights come after it."""
        self._account.close()
        connect(*args, **kwargs)
        places, engine_ids = zip(*_gather((self.place, secrets.randbits(64))), strict=True)
        self._num_here = places.count(self.place)
        self._account = self._join(engine_ids[0])
        for place in sorted(set(places)):
            waiting.until(partial(self.has_turn, place), "its turn")
            _barrier()
        self._make_room()

    def has_turn(self, place: Place) -> bool:
        """If the worker is in that place, it queues to hold it."""
        if place != self.place:
            return True
        self._account.hold(reclaim=False)
        return self._account.is_first_to_hold()

    def release(self) -> None:
        self._account.release_hold()

    def furnish(self, geometry: Geometry, extent_size: int, pages: Pages) -> None:
        self.share = Share(self._account, geometry, extent_size, pages)

    def set_terms(self, floor: int, step_blocks: int, overhead: int, capacity: int) -> None:
        """`capacity` is what the device had free before the worker touched it."""
        floor_bytes = self.share.bytes_to_guarantee(floor) * self._num_here
        ceiling = self._max or self._device_bytes
        if floor_bytes > ceiling:
            raise ValueError(
                f'kvtide\'s "max" is {format_size(ceiling)}, but this engine must be sure of '
                f'{format_size(floor_bytes)}: its "min", or one longest request. Raise "max", or '
                "lower --max-model-len."
            )
        # A later engine finds less free, and what it lacks is its neighbours' overhead.
        capacity = self._account.device_capacity() or capacity
        self.share.set_terms(floor, step_blocks, ceiling // self._num_here, overhead, capacity)

    def charge_first_extent(self) -> bool:
        return self.share.charge(0)

    def leave(self) -> None:
        self._has_left.set()
        self._account.close()

    @contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        """A worker in its caller's process would otherwise hold the device for as long as that."""
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _join(self, engine_id: int | None) -> Account:
        return Account(self.place.device, self._pool, self._name, self._budget, engine_id)

    def _make_room(self) -> None:
        # Weights need the room that neighbours' caches take. A budget on the host leaves plenty.
        if self.place.device != HOST or self._budget is None:
            waiting.reclaim(self._account)

    def _keep_repaired(self) -> None:
        """Neighbours cannot wait for the engine's next call: it may be in a long step."""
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


def _gather(own: tuple[Place, int]) -> list[Any]:
    world = get_world_group()
    try:
        torch.distributed.monitored_barrier(world.cpu_group, _ROLL_CALL)
    except RuntimeError as error:
        raise RuntimeError(
            "Not every rank has elastic memory. Start every node with the same --kv-cache-backend "
            "and --kv-cache-backend-config."
        ) from error
    everyones: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(everyones, own, world.cpu_group)
    return everyones


def _barrier() -> None:
    torch.distributed.barrier(get_world_group().cpu_group)
