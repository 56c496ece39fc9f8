"""The disk tier under the checked worker: jobs that end late, hang or fail, on a shared folder."""

from kvtide._core.disk import DiskStats, Ended, Outcome
from kvtide.vllm._disk.tier import Disk
from kvtide.vllm._disk.worker import Answer, DiskWorker
from kvtide.vllm._host.worker import Report
from support.bare_scheduler import BLOCK_BYTES
from support.oracle.host import HostTraffic, HostTransfers, with_host
from support.oracle.traffic import MAX_LENGTH


def with_disk(num_host_blocks, **options):
    """The engine arguments for both tiers."""
    return with_host(num_host_blocks, disk=1000 * BLOCK_BYTES, disk_path="unused", **options)


class Folder:
    """What any number of engines share."""

    def __init__(self):
        self.blobs, self.values = {}, {}
        self.lowest_value = None
        self.weights = 0


class Store:
    """Stands for a `DiskStore`. A job reads or writes each block at some moment before its end."""

    is_hung = hangs_at_a_write = False
    failure_rate = 0.0
    chance_of_ending = 0.5
    read_seconds_per_block = 0.0
    refusal = None
    """The outcome of every write, if none succeeds."""

    def __init__(self, folder, transfers):
        self._folder, self._transfers, self._rng = folder, transfers, transfers.engine.rng
        self.jobs, self.num_jobs, self._read_seconds = {}, 0, 0.0

    def lookup(self, identity, keys):
        return self._start(self._find, identity, keys)

    def raise_values(self, identity, keys, values):
        return self._start(self._find, identity, keys, values)

    def read(self, identity, keys, blocks):
        return self._start(self._read, identity, keys, blocks)

    def write(self, identity, keys, blocks, values):
        self.is_hung, self.hangs_at_a_write = self.is_hung or self.hangs_at_a_write, False
        return self._start(self._write, identity, keys, blocks, values)

    def poll(self):
        ended = []
        for number, (act, left, outcomes) in [] if self.is_hung else list(self.jobs.items()):
            ends = self._rng.random() < self.chance_of_ending
            for _ in range(len(left) if ends else self._rng.randint(0, len(left)) // 2):
                outcomes.append(act(*left.pop(0)))
            if ends:
                del self.jobs[number]
                ended.append(Ended(number, bytes(outcomes), 0.0))
        return ended

    def stats(self):
        lowest = self._folder.lowest_value
        return DiskStats(*[0] * len(DiskStats._fields))._replace(
            is_full=lowest is not None, lowest_value=lowest, read_seconds=self._read_seconds
        )

    def take_faults(self):
        return []

    def is_busy_with(self, operation):
        return any(act.__name__ == f"_{operation}" for act, *_ in self.jobs.values())

    def _start(self, act, identity, keys, *columns):
        self.num_jobs += 1
        number, names = self.num_jobs, [(identity, key) for key in keys]
        self.jobs[number] = act, list(zip(names, *columns, strict=True)), []
        return number

    def _fails(self):
        return self.failure_rate and self._rng.random() < self.failure_rate

    def _find(self, name, value=0.0):
        if self._fails():
            return Outcome.FAILED
        if name not in self._folder.blobs:
            return Outcome.MISSING
        self._folder.values[name] = max(self._folder.values[name], value)
        return Outcome.DONE

    def _read(self, name, block):
        """A read that fails leaves poison."""
        outcome = self._find(name)
        self._transfers.host[block] = self._folder.blobs[name] if outcome == Outcome.DONE else {}
        self._transfers.seen["blocks read" if outcome == Outcome.DONE else "failed reads"] += 1
        self._read_seconds += self.read_seconds_per_block
        return outcome

    def _write(self, name, block, value):
        if self.refusal is not None or self._fails():
            return self.refusal or Outcome.FAILED
        if name in self._folder.blobs:
            return Outcome.PRESENT
        self._folder.blobs[name] = self._transfers.host.get(block, {})
        self._folder.values[name] = value
        self._transfers.seen["blocks written"] += 1
        return Outcome.DONE


class DiskTransfers(HostTransfers):
    """With several workers, the last one has the blocks' contents, and answers after the others."""

    def __init__(self, engine, folder=None):
        super().__init__(engine)
        self.folder = folder or Folder()
        self.index, self.store = Store(self.folder, self), Store(self.folder, self)
        self._worker = DiskWorker(self.store, rank=0)
        self.disk = engine.manager.host.disk = Disk(engine.scheduler, self.index, self.identity_of)
        self.disk.wall_clock = lambda: engine.now
        # On this clock, a step is quick beside the prefill of even a few tokens.
        engine.manager.host.clock = lambda: engine.now / 20

    def identity_of(self, adapter):
        return repr((self.folder.weights, adapter)).encode()

    def start(self, metadata):
        super().start(metadata)
        for _, job in metadata.disk_orders:
            assert set(job.host_blocks) <= set(range(self.num_host_blocks))
            answer = Answer(job.number, bytes([Outcome.DONE]) * len(job.keys), 0.0)
            self._tell(Report({}, disk_answers=[answer] * (self.num_ranks - 1)))
        self._worker.start(metadata.disk_orders)

    def finish_some(self):
        self._tell(Report({}, disk_answers=self._worker.take_answers()))
        return super().finish_some()


class DiskTraffic(HostTraffic):
    """The disk fails, hangs, fills up and loses blocks to other engines."""

    transfers_class = DiskTransfers
    most_idle_steps = 150

    def __init__(self, engine):
        super().__init__(engine)
        self.copies.index.failure_rate, self.copies.store.failure_rate = 0.005, 0.02
        self.copies.index.chance_of_ending = 0.8
        self._hung_for = 0

    def run(self, num_steps):
        seen = super().run(num_steps)
        seen["disk hits"] += self.copies.disk.core.stats.num_hit_tokens
        return seen

    def _disturb(self):
        super()._disturb()
        rng, copies, folder = self.rng, self.copies, self.copies.folder
        self._hung_for -= 1
        if copies.store.jobs and rng.random() < 0.002:
            self._hung_for = 120
        copies.index.is_hung = copies.store.is_hung = self._hung_for > 0
        self.seen["steps without the disk"] += copies.disk.core.is_stalled
        if folder.blobs and rng.random() < 0.02:
            del folder.blobs[rng.choice(list(folder.blobs))]
        if rng.random() < 0.01:
            folder.lowest_value = rng.choice([None, None, 0.0])
        if rng.random() < 0.3:
            copies.disk.offer_prompts()
        if not self.scheduler.kv_holding_waiting and rng.random() < 0.02:
            self._lose_memory()

    def _add(self):
        """Most prompts go on from an old one, and have short answers."""
        if not self._requests or self.rng.random() < 0.3:
            return super()._add()
        earlier = self.rng.choice(list(self._requests.values())[-self.reach :])
        prompt = [*earlier.all_token_ids[: MAX_LENGTH - 12], *self.rng.choices(range(3), k=3)]
        return self._submit(prompt, self.rng.randint(1, 6))

    def _lose_memory(self):
        """As after a restart, only the disk has anything."""
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)
        self.engine.worker.memory.blocks.clear()

    def _change_weights(self):
        super()._change_weights()
        folder = self.copies.folder
        folder.weights += 1
        folder.blobs = {name: {} for name in folder.blobs}

    def _finish(self):
        self.copies.index.is_hung = self.copies.store.is_hung = False
        self.copies.disk.core.flush()
        super()._finish()
        # An engine does not step for an overdue job alone.
        while self.copies.index.jobs or self.copies.store.jobs or self.scheduler.has_requests():
            self.engine.step()
            self.engine.drain()
