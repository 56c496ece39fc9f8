"""The workers' side of vLLM's own connectors, on the oracle's memory.

A transfer ends at some later step, and only then reads its source or writes its destination.
"""

from collections import Counter

from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import data as mooncake
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiKVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

from kvtide.vllm._cache import remaps
from support.oracle.memory import Sequence, fingerprints
from support.oracle.recurrent import CachedState


class Transfers:
    """Joins a `CheckedEngine`. `start` takes the connector's metadata before each step runs."""

    chance_of_ending = 0.4

    def __init__(self, engine):
        self.engine, self.seen, self.host = engine, Counter(), {}
        self.num_ranks = engine.config.parallel_config.world_size
        self.under_way = {}
        """By name, the function that ends each transfer."""
        self._report = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        engine.transfers = self

    def finish_some(self):
        """After the step has run."""
        for name in list(self.under_way):
            if self.engine.rng.random() < self.chance_of_ending:
                self.under_way.pop(name)()
        return self.take_report()

    def take_report(self):
        report = self._report
        self._report = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        return report

    def read(self, block):
        """By each layer's index, so that another engine can take it."""
        memory, layers = self.engine.worker.memory, self.engine.worker.layers
        return {i: slots[:] for i, it in enumerate(layers) if (slots := memory.read(block, it))}

    def write(self, block, contents):
        assert block, "a load wrote to the null block"
        worker = self.engine.worker
        worker.memory.blocks[block] = {worker.layers[i]: it[:] for i, it in contents.items()}
        self.seen["blocks loaded"] += 1

    def _store(self, blocks, places):
        for block, place in zip(blocks, places, strict=True):
            self.host[place] = self.read(block)
            self.seen["blocks stored"] += 1

    def _load(self, places, blocks):
        for place, block in zip(places, blocks, strict=True):
            self.write(block, self.host[place])

    def _tell(self, metadata):
        known = self._report.kv_connector_worker_meta
        self._report.kv_connector_worker_meta = known.aggregate(metadata) if known else metadata


class Offloading(Transfers):
    """It pins nothing. A store is flushed when its block is handed out again."""

    failure_rate = 0.0

    def start(self, metadata):
        for number, job in (metadata.store_jobs | metadata.load_jobs).items():
            is_store = number in metadata.store_jobs
            self.under_way[number] = lambda args=(number, job, is_store): self._end(*args)
        for number in (metadata.jobs_to_flush or set()) & self.under_way.keys():
            self.seen["flushes"] += 1
            self.under_way.pop(number)()

    def _places(self, device, host):
        """Each device block's chunk on the host, and its place in that."""
        extra = self.engine.config.kv_transfer_config.kv_connector_extra_config
        size, chunks = extra.get("blocks_per_chunk", 1), iter(host.block_ids.tolist())
        for num_blocks, first in zip(device.group_sizes, device.block_indices, strict=True):
            for column in range(first, first + num_blocks):
                if column == first or column % size == 0:
                    chunk = next(chunks)
                yield chunk, column % size

    def _end(self, number, job, is_store):
        device, host = (job.src_spec, job.dst_spec) if is_store else (job.dst_spec, job.src_spec)
        blocks, places = device.block_ids.tolist(), list(self._places(device, host))
        has_failed = not is_store and self.engine.rng.random() < self.failure_rate
        if is_store:
            self._store(blocks, places)
        elif has_failed:
            self._report.failed_recving.add(job.req_id)
            self.seen["failed loads"] += 1
        else:
            self._load(places, blocks)
        if not is_store:
            self._report.finished_recving.add(job.req_id)
        self._tell(
            OffloadingWorkerMetadata({number: self.num_ranks}, {number} if has_failed else set())
        )


class SimpleOffloading(Transfers):
    def start(self, it):
        def store():
            self._store(it.store_gpu_blocks, it.store_cpu_blocks)
            self._tell(SimpleCPUOffloadWorkerMetadata({it.store_event: self.num_ranks}))

        def load():
            self._load(it.load_cpu_blocks, it.load_gpu_blocks)
            self._report.finished_recving.update(it.load_event_to_reqs[it.load_event])

        if it.store_gpu_blocks:
            self.under_way["store", it.store_event] = store
        if it.load_gpu_blocks:
            self.under_way["load", it.load_event] = load
        # Its loads wait for no step.
        for earlier in self.engine._in_flight:
            if not remaps.waits_for_copies(earlier.step):
                written = {block for _, block in earlier.step.kv_cache_block_copies or ()}
                assert written.isdisjoint(it.load_gpu_blocks), "a load raced with a move"


class NoTransfers(Transfers):
    """The workers' side of a connector whose loads the engine makes itself."""

    def start(self, metadata):
        pass


class Multi:
    """A `MultiConnector`'s children, in order."""

    def __init__(self, engine, kinds):
        self.children = [kind(engine) for kind in kinds]
        engine.transfers = self

    @property
    def under_way(self):
        return [name for child in self.children for name in child.under_way]

    def start(self, metadata):
        for child, own in zip(self.children, metadata.metadata, strict=True):
            child.start(own)

    def finish_some(self):
        reports = [child.finish_some() for child in self.children]
        metadata = tuple(it.kv_connector_worker_meta for it in reports)
        return KVConnectorOutput(
            finished_recving=set().union(*(it.finished_recving for it in reports)),
            kv_connector_worker_meta=MultiKVConnectorWorkerMetadata(metadata),
        )


class Nixl(Transfers):
    """Pulls from `peer`, the transfers of the engine that prefills."""

    peer = None

    def start(self, metadata):
        for name, pull in metadata.reqs_to_recv.items():
            self.under_way[name] = lambda args=(name, pull): self._pull(*args)

    def _pull(self, name, pull):
        for local, remote in zip(pull.local_block_ids, pull.remote.block_ids, strict=False):
            assert len(local) <= len(remote)
            for block, source in zip(local[::-1], remote[::-1], strict=False):
                self.write(block, self.peer.read(source))
        if pull.local_block_ids:
            self._report.finished_recving.add(name)
        self.peer._report.finished_sending.add(pull.remote.request_id)


class MooncakeStore(Transfers):
    """Checks each block that a save has pinned, at the moment when the save ends."""

    def __init__(self, engine):
        super().__init__(engine)
        self.requests, self.puts = {}, []
        add = engine.add
        engine.add = lambda name, *a, **k: self.requests.setdefault(name, add(name, *a, **k))

    def start(self, metadata):
        for save in metadata.requests:
            if save.store_job_id is not None:
                self.under_way[save.store_job_id] = lambda save=save: self._check(save)

    def _check(self, save):
        prefixes = fingerprints(self.requests[save.req_id].all_token_ids)
        for layer in self.engine.worker.layers:
            puts = [it for it in save.boundary_puts or () if it.group_id == layer.group]
            if isinstance(layer, CachedState):
                for _, block, position in puts:
                    assert layer.memory.read(block, layer) == [prefixes[position]]
                    self.puts.append((save.req_id, layer.group, position))
                continue
            size = layer.block_size
            whole = zip(save.block_ids[layer.group], range(size, save.token_len_chunk + 1, size))  # noqa: B905
            for block, end in [*whole, *(it[1:] for it in puts)]:
                if block:
                    rows = {layer.group: {(end - 1) // size: block}}
                    layer.check(
                        Sequence("save", rows, prefixes, 0, 0), (end - 1) // size * size, end
                    )
                    self.seen["blocks stored"] += 1
        self._tell(mooncake.MooncakeStoreWorkerMetadata({save.store_job_id: self.num_ranks}))
