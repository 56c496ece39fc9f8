"""Users of a disk tier's folder whose every read is checked, here or in a process of their own."""

import ctypes
import hashlib
import mmap
import os
import pickle
import random
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from kvtide._core.disk import Outcome
from kvtide._native import DiskStore

MIB = 2**20
NUM_BLOCKS = 64
PATIENCE_S = 60


def keys_of(numbers):
    return [b"%d" % number for number in numbers]


def bytes_taken(folder):
    """The larger of the files' lengths and their allocations, with the folder's own."""
    total = 0
    for path in [folder, *folder.glob("kvtide-*")]:
        try:
            stat = path.lstat()
        except FileNotFoundError:
            continue
        total += max(stat.st_size, stat.st_blocks * 512)
    return total


class User:
    """A key is a number, and its block's bytes follow from it and the identity."""

    def __init__(self, folder, size=8 * MIB, rows=(8192, 4096, 4096), identity=b"model", **options):
        self.rows, self.identity = rows, identity
        self.regions = [mmap.mmap(-1, NUM_BLOCKS * row) for row in rows]
        self.store = DiskStore(folder, size, memory=self.regions, num_blocks=NUM_BLOCKS, **options)
        self._open_reads = {}

    def contents(self, number):
        return hashlib.shake_128(b"%s %d" % (self.identity, number)).digest(sum(self.rows))

    def block(self, block):
        pairs = zip(self.regions, self.rows, strict=True)
        return b"".join(region[block * row : (block + 1) * row] for region, row in pairs)

    def fill(self, block, contents):
        contents = memoryview(contents)
        for region, row in zip(self.regions, self.rows, strict=True):
            region[block * row : (block + 1) * row], contents = contents[:row], contents[row:]

    def start_write(self, numbers, values=None):
        for block, number in enumerate(numbers):
            self.fill(block, self.contents(number))
        values = numbers if values is None else values
        return self.store.write(self.identity, keys_of(numbers), range(len(numbers)), values)

    def start_read(self, numbers):
        for block in range(len(numbers)):
            self.fill(block, bytes(sum(self.rows)))
        job = self.store.read(self.identity, keys_of(numbers), range(len(numbers)))
        self._open_reads[job] = numbers
        return job

    def poll(self):
        """The outcomes of each job that has ended. This is the oracle."""
        ended = {job: list(map(Outcome, outcomes)) for job, outcomes, _ in self.store.poll()}
        for job, outcomes in ended.items():
            for block, number in enumerate(self._open_reads.pop(job, [])):
                if outcomes[block] is Outcome.DONE:
                    assert self.block(block) == self.contents(number), f"key {number} is wrong"
        return ended

    def finish(self, job):
        deadline = time.monotonic() + PATIENCE_S
        while job not in (ended := self.poll()):
            assert time.monotonic() < deadline, "a job has not ended"
            self.store.wait(0.01)
        return ended[job]

    def write(self, numbers, values=None):
        return self.finish(self.start_write(numbers, values))

    def read(self, numbers):
        return self.finish(self.start_read(numbers))

    def lookup(self, numbers):
        return self.finish(self.store.lookup(self.identity, keys_of(numbers)))

    def held(self, numbers):
        found = zip(numbers, self.lookup(numbers), strict=True)
        return [number for number, outcome in found if outcome is Outcome.DONE]

    def churn(self, seed, num_jobs, clock):
        """Writes, reads and cancels chains that other users have too. Returns the hits."""
        rng, num_hits = random.Random(seed), 0
        for _ in range(num_jobs):
            first = 100 * (clock + rng.randrange(12))
            chain = range(first, first + rng.randint(1, 12))
            is_write = rng.random() < 0.4
            values = [first - depth for depth in range(len(chain))]
            job = self.start_write(chain, values) if is_write else self.start_read(chain)
            if rng.random() < 0.1:
                self.store.cancel(job)
            num_done = self.finish(job).count(Outcome.DONE)
            num_hits += 0 if is_write else num_done
        name = f"learned by {self.identity}"
        self.finish(self.store.write_record(name, self.contents(-1)))
        assert self.store.read_record(name, 0.1) in (None, self.contents(-1))
        return num_hits

    def faults(self):
        return self.store.take_faults()

    def free_memory(self):
        del self.store
        for region in self.regions:
            region.close()

    def call_store(self, method, *arguments):
        return getattr(self.store, method)(*arguments)

    def set_disk(self, **variables):
        """Sets variables of failing_disk.c, which only a `Process` has."""
        for name, value in variables.items():
            ctypes.c_int.in_dll(ctypes.CDLL(None), name).value = value

    def await_hang(self):
        deadline = time.monotonic() + PATIENCE_S
        while not ctypes.c_int.in_dll(ctypes.CDLL(None), "num_hanging").value:
            assert time.monotonic() < deadline, "no call hangs"
            time.sleep(0.001)


class Process:
    """A `User` in a process whose disk can fail. A call raises `EOFError` once that is killed."""

    def __init__(self, *arguments, disk=None, **options):
        environment = os.environ | {"LD_PRELOAD": f"{_failing_disk().name}/library.so"}
        self.popen = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
        self.send(disk or {}, arguments, options)
        self.receive()

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.send(method, arguments, options)
            return self.receive()

        return call

    def send(self, *message):
        pickle.dump(message, self.popen.stdin)
        self.popen.stdin.flush()

    def receive(self):
        answer = pickle.load(self.popen.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def exit(self):
        self.popen.communicate(timeout=PATIENCE_S)
        return self.popen.returncode

    def kill(self):
        self.popen.kill()
        with suppress(BrokenPipeError), self.popen:
            pass


@cache
def _failing_disk():
    folder, source = TemporaryDirectory(), Path(__file__).with_name("failing_disk.c")
    flags = ["-shared", "-fPIC", "-o", f"{folder.name}/library.so"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-ldl"], check=True)
    return folder


def _serve():
    disk, arguments, options = pickle.load(sys.stdin.buffer)
    User.set_disk(None, **disk)
    user, answer = User(*arguments, **options), None
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
        try:
            method, arguments, options = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = getattr(user, method)(*arguments, **options)
        except Exception as error:
            answer = error


if __name__ == "__main__":
    _serve()
