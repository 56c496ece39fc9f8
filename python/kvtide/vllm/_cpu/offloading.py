"""Lets vLLM's offloading worker run on the CPU, where its copies are torch's and end at once."""

from collections.abc import Mapping, Sequence

import torch
from vllm.v1.simple_kv_offload import worker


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
        self._regions = [(device[name], host[name]) for name in device]

    def launch_copy(
        self,
        sources: Sequence[int],
        destinations: Sequence[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, _Ended]],
        wait_event: object = None,
    ) -> None:
        read, written = torch.tensor(sources), torch.tensor(destinations)
        for device, host in self._regions:
            source, destination = (device, host) if is_store else (host, device)
            destination.index_copy_(0, written, source.index_select(0, read))
        events_list.append((event_idx, _Ended()))

    def shutdown(self) -> None:
        """There is no thread to stop."""


def install() -> None:
    vars(worker)["DmaCopyBackend"] = TorchCopyBackend
    # vLLM's CPU worker has put a placeholder in this class's place, which lacks the method.
    torch.cuda.Stream.priority_range = staticmethod(lambda: (0, 0))  # type: ignore[assignment]
