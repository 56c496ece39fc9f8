"""The workers' side of a host tier, where copies take time and move nothing."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import (
    SimpleCPUOffloadMetadata,
    SimpleCPUOffloadWorkerMetadata,
)

from kvtide.simulate._engine import Engine


class _Copy(NamedTuple):
    end: float
    number: int
    request_ids: Iterable[str]


class Link:
    """Answers kvtide's tier or vLLM's `OffloadingConnector`. Each direction is a queue."""

    def __init__(self, seconds_per_block: float = 0.0) -> None:
        self._seconds_per_block = seconds_per_block
        self._stores, self._loads = deque[_Copy](), deque[_Copy]()
        self._is_simple = False

    @property
    def next_end(self) -> float:
        queues = (self._stores, self._loads)
        return min((queue[0].end for queue in queues if queue), default=math.inf)

    def start(self, metadata: Any, step_start: float, step_end: float) -> None:
        """A step's loads start with it, and its stores after it."""
        self._is_simple = isinstance(metadata, SimpleCPUOffloadMetadata)
        if self._is_simple:
            number, names = metadata.load_event, metadata.load_event_to_reqs
            self._add(self._loads, step_start, metadata.load_gpu_blocks, number, names.get(number))
            self._add(self._stores, step_end, metadata.store_gpu_blocks, metadata.store_event, ())
            return
        for number, job in metadata.load_jobs.items():
            self._add(self._loads, step_start, job.src_spec.block_ids, number, [job.req_id])
        for number, job in metadata.store_jobs.items():
            self._add(self._stores, step_end, job.src_spec.block_ids, number, ())

    def report(self, now: float) -> KVConnectorOutput | None:
        stores, loads = (self._ended(queue, now) for queue in (self._stores, self._loads))
        if not (stores or loads):
            return None
        counted = stores if self._is_simple else stores + loads
        kind = SimpleCPUOffloadWorkerMetadata if self._is_simple else OffloadingWorkerMetadata
        return KVConnectorOutput(
            finished_recving={name for load in loads for name in load.request_ids},
            kv_connector_worker_meta=kind({copy.number: 1 for copy in counted}),
        )

    def _add(self, queue: deque[_Copy], time: float, blocks: Any, number: int, names: Any) -> None:
        if len(blocks):
            start = max(time, queue[-1].end) if queue else time
            queue.append(_Copy(start + len(blocks) * self._seconds_per_block, number, names))

    @staticmethod
    def _ended(queue: deque[_Copy], now: float) -> list[_Copy]:
        ended = []
        while queue and queue[0].end <= now:
            ended.append(queue.popleft())
        return ended


def host_link(scheduler: Any, engine: Engine) -> Link:
    return Link(engine.block_bytes / engine.link_bandwidth)
