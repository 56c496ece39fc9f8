"""The workers' side of the host tier. vLLM lays out and pins the memory, and two threads copy."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.simple_kv_offload.metadata import (
    SimpleCPUOffloadMetadata,
    SimpleCPUOffloadWorkerMetadata,
)
from vllm.v1.simple_kv_offload.worker import SimpleCPUOffloadWorker

from kvtide.vllm._disk.folder import open_store
from kvtide.vllm._disk.worker import Answer, DiskWorker, Order
from kvtide.vllm._host import memory
from kvtide.vllm._host.copier import Copier, Link
from kvtide.vllm._host.cuda import CudaLink
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

_SHUTDOWN_SECONDS = 5.0


@dataclass
class MetadataWithDisk(SimpleCPUOffloadMetadata):
    disk_orders: list[Order] = field(default_factory=list)


@dataclass
class Report(SimpleCPUOffloadWorkerMetadata):
    """The stores that have ended, with the number of workers for each, and the copies that failed.

    vLLM itself carries the loads that have ended, in the same answer.
    """

    failed: set[int] = field(default_factory=set)
    disk_answers: list[Answer] = field(default_factory=list)

    def aggregate(self, other: Any) -> "Report":
        stores: Any = super().aggregate(other)
        answers = self.disk_answers + other.disk_answers
        return Report(stores.completed_store_events, self.failed | other.failed, answers)


class HostWorker(SimpleCPUOffloadWorker):
    """vLLM's own copy thread cannot report a failure, and ends at its first."""

    _stores: Copier
    _loads: Copier

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._copiers: tuple[Copier, ...] = ()
        self._before_the_step: object = None
        self._failed: set[int] = set()
        self._load_names: dict[int, list[str]] = {}
        self._disk: DiskWorker | None = None

    def _init_cpu_mode(
        self, unique_gpu_caches: dict[str, torch.Tensor], total_bytes_per_block: int, device: Any
    ) -> None:
        memory.take_claimed(self.cpu_capacity_bytes)
        on_device = unique_gpu_caches
        on_host = self.cpu_kv_caches = self._alloc_cpu_caches(on_device, PIN_MEMORY)
        links: tuple[Link, Link]
        if device.type == "cpu":
            from kvtide.vllm._cpu.offloading import TorchLink

            links = TorchLink(on_device, on_host), TorchLink(on_host, on_device)
        else:
            links = (
                CudaLink(on_device, on_host, self.store_stream, is_store=True),
                CudaLink(on_host, on_device, self.load_stream, is_store=False),
            )
        self._stores, self._loads = (
            Copier(links[0], "kvtide-store"),
            Copier(links[1], "kvtide-load"),
        )
        self._copiers = self._stores, self._loads
        if Options.of(self.vllm_config.additional_config).disk is not None:
            regions = [region.view(torch.uint8).numpy() for region in on_host.values()]
            store = open_store(self.vllm_config, regions, self.num_cpu_blocks)
            parallel = self.vllm_config.parallel_config
            self._disk = DiskWorker(store, parallel.rank % parallel.world_size)

    def bind_connector_metadata(self, metadata: Any) -> None:
        """Orders the step's loads after all that the device has been given so far.

        A block that is free can still be written: by a move, or by a drafter that runs after its
        step has been answered. vLLM calls this just before the forward pass, which the loads thus
        still overlap.
        """
        self._connector_metadata = metadata
        if metadata.load_gpu_blocks:
            self._before_the_step = self._loads.link.mark()
        if self._disk is not None:
            self._disk.start(metadata.disk_orders)

    def start_load_kv(self) -> None:
        if (step := self._connector_metadata) is not None and step.load_gpu_blocks:
            number = step.load_event
            self._load_names[number] = step.load_event_to_reqs[number]
            sources, destinations = step.load_cpu_blocks, step.load_gpu_blocks
            self._loads.start(number, sources, destinations, self._before_the_step)

    def wait_for_save(self) -> None:
        if (step := self._connector_metadata) is not None and step.store_gpu_blocks:
            after = self._stores.link.mark()
            self._stores.start(
                step.store_event, step.store_gpu_blocks, step.store_cpu_blocks, after
            )

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        if not self._load_names:
            return None, None
        ended = self._take_ended(self._loads)
        return None, {name for number in ended for name in self._load_names.pop(number)} or None

    def build_connector_worker_meta(self) -> Report | None:
        stores = self._take_ended(self._stores)
        answers = [] if self._disk is None else self._disk.take_answers()
        if not (stores or answers or self._failed):
            return None
        failed, self._failed = self._failed, set()
        return Report(dict.fromkeys(stores, 1), failed, answers)

    def wait_for_copies(self, timeout_s: float) -> dict[int, bool]:
        """Whether each of the latest copies has succeeded. One that has not ended is left out."""
        self._wait(timeout_s)
        return self._stores.recent_outcomes() | self._loads.recent_outcomes()

    def shutdown(self) -> None:
        if self._disk is not None:
            self._disk.close()
        for copier in self._copiers:
            copier.close()
        if self._wait(_SHUTDOWN_SECONDS):
            super().shutdown()
        else:
            logger.warning("kvtide leaves its host tier pinned, since a copy has not ended")

    def _take_ended(self, copier: Copier) -> list[int]:
        outcomes = copier.take_outcomes()
        self._failed.update(number for number, succeeded in outcomes.items() if not succeeded)
        return list(outcomes)

    def _wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        return all(copier.wait(deadline - time.monotonic()) for copier in self._copiers)
