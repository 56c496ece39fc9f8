"""A modelled disk tier behind every rank's host tier. It outlives a restart."""

from typing import Any, cast

from vllm.v1.outputs import KVConnectorOutput

from kvtide._disk_model import ModelledDisk, ModelledStore
from kvtide._native import DiskStore
from kvtide.simulate._engine import Engine
from kvtide.simulate._link import Link
from kvtide.vllm._disk.tier import Disk
from kvtide.vllm._disk.worker import DiskWorker
from kvtide.vllm._host.worker import Report


class SharedDisk:
    """Makes a node's links. Its ranks must have the options `host` and `options`."""

    def __init__(self, engine: Engine, num_bytes: int, bandwidth: float) -> None:
        self.model = ModelledDisk(num_bytes // engine.block_bytes, engine.block_bytes / bandwidth)
        self.options = {"disk": num_bytes, "disk_path": "modelled"}

    def __call__(self, scheduler: Any, engine: Engine) -> Link:
        return LinkWithDisk(scheduler, engine.block_bytes / engine.link_bandwidth, self.model)


class LinkWithDisk(Link):
    def __init__(self, scheduler: Any, seconds_per_block: float, model: ModelledDisk) -> None:
        super().__init__(seconds_per_block)
        host = scheduler.kv_cache_manager.host

        def clock() -> float:
            # The rank gives the tier its virtual clock only later.
            return float(host.clock())

        host.disk = Disk(scheduler, cast(DiskStore, ModelledStore(model, clock)), lambda _: b"")
        host.disk.wall_clock = clock
        self._store = ModelledStore(model, clock)
        self._worker = DiskWorker(cast(DiskStore, self._store), rank=0)

    @property
    def next_end(self) -> float:
        return min(super().next_end, self._store.next_end)

    def start(self, metadata: Any, step_start: float, step_end: float) -> None:
        super().start(metadata, step_start, step_end)
        self._worker.start(metadata.disk_orders)

    def report(self, now: float) -> KVConnectorOutput | None:
        output, answers = super().report(now), self._worker.take_answers()
        if output is None and not answers:
            return None
        output = output or KVConnectorOutput()
        stores = getattr(output.kv_connector_worker_meta, "completed_store_events", {})
        output.kv_connector_worker_meta = Report(stores, disk_answers=answers)
        return output
