"""Offloading on the CPU, where the copies are torch's: for the host tier, and for vLLM's worker."""

from collections.abc import Mapping, Sequence

import torch
from vllm.v1.simple_kv_offload import worker


class TorchLink:
    """A `Link` of the host tier. On the CPU, all work has ended when its call returns."""

    def __init__(
        self, sources: Mapping[str, torch.Tensor], destinations: Mapping[str, torch.Tensor]
    ) -> None:
        self._regions = [(sources[name], destinations[name]) for name in sources]
        self.num_regions = len(self._regions)

    def mark(self) -> object:
        return None

    def follow(self, mark: object) -> None:
        """There is nothing to wait for."""

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        read, written = torch.tensor(sources), torch.tensor(destinations)
        for source, destination in self._regions:
            destination.index_copy_(0, written, source.index_select(0, read))

    def wait(self) -> None:
        """There is nothing to wait for."""


class _Ended:
    """Stands for the CUDA event after a copy."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """There is nothing to wait for."""


class TorchCopyBackend:
    """Stands for `DmaCopyBackend`."""

    def init(
        self, device: Mapping[str, torch.Tensor], host: Mapping[str, torch.Tensor], *_cuda: object
    ) -> None:
        self._stores, self._loads = TorchLink(device, host), TorchLink(host, device)

    def launch_copy(
        self,
        sources: Sequence[int],
        destinations: Sequence[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, _Ended]],
        wait_event: object = None,
    ) -> None:
        (self._stores if is_store else self._loads).copy(sources, destinations)
        events_list.append((event_idx, _Ended()))

    def shutdown(self) -> None:
        """There is no thread to stop."""


def install() -> None:
    vars(worker)["DmaCopyBackend"] = TorchCopyBackend
    # vLLM's CPU worker has put a placeholder in this class's place, which lacks the method.
    torch.cuda.Stream.priority_range = staticmethod(lambda: (0, 0))  # type: ignore[assignment]
