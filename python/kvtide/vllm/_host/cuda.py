"""The host tier's link on a GPU: batched copies on a stream of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.simple_kv_offload import cuda_mem_ops


class CudaLink:
    """A `Link` between two sets of regions, each of which has a row for a block."""

    def __init__(
        self,
        sources: dict[str, torch.Tensor],
        destinations: dict[str, torch.Tensor],
        stream: Any,
        is_store: bool,
    ) -> None:
        self.num_regions, self._stream = len(sources), stream
        self._device = _device_of(sources if is_store else destinations)
        self._has_set_device = False
        # The driver holds only addresses, and a copy that is stuck outlives its worker.
        self._regions = sources, destinations
        # A store's source is written by earlier work, so the driver may not read it ahead.
        order = (
            cuda_mem_ops.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
            if is_store
            else cuda_mem_ops.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
        )
        self._params = cuda_mem_ops.build_params(sources, destinations, stream, order)

    def mark(self) -> object:
        return torch.cuda.current_stream().record_event()

    def follow(self, mark: object) -> None:
        # Each thread has its own current device. Set it once, since vLLM's call allocates memory.
        if not self._has_set_device:
            current_platform.set_device(self._device)
            self._has_set_device = True
        self._stream.wait_event(mark)

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        cuda_mem_ops.copy_blocks(list(sources), list(destinations), self._params)

    def wait(self) -> None:
        # To wait for the stream itself would spin on a core.
        ended = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        ended.record(self._stream)
        ended.synchronize()


def _device_of(regions: Mapping[str, torch.Tensor]) -> torch.device:
    return next(iter(regions.values())).device
