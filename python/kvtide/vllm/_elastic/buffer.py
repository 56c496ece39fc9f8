"""A worker's KV memory: addresses for the whole pool, and pages for some of it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch.utils.dlpack import from_dlpack
from vllm.logger import init_logger

from kvtide import _arena
from kvtide._elastic.geometry import Ranges
from kvtide._native import Reservation

logger = init_logger("vllm.kvtide")


class Buffer:
    """Stands for vLLM's `ExtensibleTensor`. A segment holds a part of every block, in order."""

    def __init__(
        self,
        num_bytes: int,
        device: torch.device,
        segment_capacities: Sequence[int],
        export_handle_types: int = 0,
    ) -> None:
        self.device = device
        self._reservation = Reservation(num_bytes, cuda_index(device))
        self._tensor = _arena.as_tensor(self._reservation, cuda_index(device))[:num_bytes]
        self._offsets = list(accumulate(segment_capacities[:-1], initial=0))
        self._sizes = [0] * len(self._offsets)
        # The ranges of each mapped extent. It is None until the warm-up has ended.
        self._extents: dict[int, Ranges] | None = None
        self._is_released = False

    @property
    def granularity(self) -> int:
        return self._reservation.page_size

    @property
    def physical_bytes(self) -> int:
        return self._reservation.mapped_bytes

    def full_view(self) -> torch.Tensor:
        return _with_own_storage(self._tensor)

    def segment_view(self, index: int) -> torch.Tensor:
        start = self._offsets[index]
        return _with_own_storage(self._tensor[start : start + self._sizes[index]])

    def resize_segments_(self, sizes: Sequence[int], zero_new: bool = False) -> None:
        """Maps what the warm-up asks for. After the warm-up, it only undoes `release_physical`."""
        if self._extents is None:
            grown = zip(self._offsets, self._sizes, sizes, strict=True)
            ranges = [(offset + old, new - old) for offset, old, new in grown if new > old]
        else:
            released = self._extents.values() if self._is_released else ()
            ranges = [span for extent in released for span in extent]
        if not self._reservation.map(ranges):
            # The driver cannot use what torch's allocator has cached, and warm-up leaves much.
            torch.accelerator.empty_cache()
            if not self._reservation.map(ranges):
                raise torch.OutOfMemoryError("The device has no memory left for the KV cache.")
        self._sizes, self._is_released = list(sizes), False

    def release_physical(self) -> None:
        self._finish_queued_work()
        self._reservation.clear()
        self._sizes, self._is_released = [0] * len(self._sizes), True

    def free(self) -> None:
        self.release_physical()

    def end_warm_up(self) -> None:
        """Unmaps everything. From now on only the engine's controller decides what is mapped."""
        if self._extents is None:
            self._finish_queued_work()
            self._reservation.clear()
            self._extents = {}

    def map_extents(self, extents: Mapping[int, Ranges]) -> bool:
        """Maps extents if it can. Torch's cache stays, since it is the activations' headroom."""
        assert self._extents is not None
        ranges = [span for extent in extents.values() for span in extent]
        try:
            is_mapped = not self._is_released and self._reservation.map(ranges)
        except OSError as error:
            logger.warning_once("kvtide could not map KV memory: %s", str(error))
            is_mapped = False
        if is_mapped:
            self._extents.update(extents)
        return is_mapped

    def unmap_extents(self, extents: Sequence[int]) -> None:
        assert self._extents is not None
        ranges = [span for extent in extents for span in self._extents.pop(extent, ())]
        if ranges and not self._is_released:
            self._finish_queued_work()
            self._reservation.unmap(ranges)

    def _finish_queued_work(self) -> None:
        # A step is answered before its drafter and its copies of states have run.
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def cuda_index(device: torch.device) -> int | None:
    return None if device.type == "cpu" else device.index


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, since vLLM lays views out from a storage's start."""
    return from_dlpack(tensor)
