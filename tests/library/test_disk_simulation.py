"""Real processes share a folder while it meets one fault after another.

The seed chooses the faults and the traffic, and the kernel how they interleave. Each process checks
every block that it reads. `make soak` runs many more seeds.
"""

import errno
import os
import random
import shutil
import signal
import threading
import time
from contextlib import suppress

import pytest

from kvtide._core.disk import Outcome
from kvtide._native import clear_disk
from support.disk_users import MIB, Process, bytes_taken

SIZE = 4 * MIB
NUM_SEEDS = int(os.environ.get("KVTIDE_TEST_SEEDS", "1"))
# Two share their blocks, and the third has the same keys and length. The fourth's are staged.
USERS = [
    {"identity": b"a", "rows": (65536,)},
    {"identity": b"a", "rows": (65536,)},
    {"identity": b"b", "rows": (65536,)},
    {"identity": b"c", "rows": (9000, 500, 20000)},
]
SOUND = dict.fromkeys(
    ["read_errno", "write_errno", "delay_us", "index_hangs", "writes_until_kill"], 0
)
FAILING_DISKS = {
    "full": {"write_errno": errno.ENOSPC},
    "read-only": {"write_errno": errno.EROFS},
    "unreadable": {"read_errno": errno.EIO},
    "slow": {"delay_us": 2000},
    "hung": {"index_hangs": 1},
}
FILE_FAULTS = [
    (action, name)
    for action in ["flip", "cut", "delete"]
    for name in ["data", "index", "index-journal"]
]
FAULTS = [*FAILING_DISKS, *FILE_FAULTS, "kill", "kill in a write", "stop", "clear", "remove"]


def damage(path, action, rng):
    with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        if action == "delete":
            path.unlink()
        elif action == "cut":
            file.truncate(rng.randint(0, length))
        else:
            for offset in rng.choices(range(length), k=min(length, 100)):
                if byte := os.pread(file.fileno(), 1, offset):
                    os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << rng.randrange(8)]), offset)


class Simulation:
    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.processes = [self.start(options) for options in USERS]
        self.num_hits = 0

    def start(self, options, timeout_s=0.25):
        return Process(self.folder, SIZE, timeout_s=timeout_s, **options)

    def run_round(self, clock, fault):
        rng, victim = self.rng, self.rng.choice(self.processes)
        if fault == "kill in a write":
            victim.set_disk(writes_until_kill=rng.randint(1, 40))
        victim.set_disk(**FAILING_DISKS.get(fault, {}))
        num_jobs = 3 if fault in ("hung", "slow") else 30
        for process in self.processes:
            process.send("churn", (rng.random(), num_jobs, clock), {})
        time.sleep(rng.random() / 50)
        if fault in FILE_FAULTS:
            damage(self.folder / f"kvtide-v1.{fault[1]}", fault[0], rng)
        elif fault == "kill":
            victim.popen.kill()
        elif fault == "stop":
            victim.popen.send_signal(signal.SIGSTOP)
            time.sleep(0.3)
            victim.popen.send_signal(signal.SIGCONT)
        elif fault == "clear":
            clear_disk(self.folder)
        elif fault == "remove":
            shutil.rmtree(self.folder, ignore_errors=True)
        for index, process in enumerate(self.processes):
            try:
                self.num_hits += process.receive()
                process.set_disk(**SOUND)
                assert process is not victim or fault != "kill"
            except (EOFError, BrokenPipeError):
                assert process is victim
                assert process.popen.wait() == -signal.SIGKILL
                process.kill()
                self.processes[index] = self.start(USERS[index])


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
def test_no_fault_gives_a_wrong_block_or_a_hang_or_exceeds_the_size(tmp_path, seed):
    folder, most_bytes, is_over = tmp_path / "tier", 0, threading.Event()

    def measure():
        nonlocal most_bytes
        while not is_over.wait(0.005):
            with suppress(FileNotFoundError):
                most_bytes = max(most_bytes, bytes_taken(folder))

    simulation = Simulation(folder, seed)
    threading.Thread(target=measure, daemon=True).start()
    try:
        for clock, fault in enumerate(simulation.rng.sample(FAULTS, len(FAULTS))):
            simulation.run_round(clock, fault)
        for process in simulation.processes:
            # A line's words before its details are the kind of its fault.
            kinds = [line.partition('" ')[2][:15] for line in process.faults()]
            assert len(kinds) == len(set(kinds))
            assert process.exit() == 0
        # The first write may meet damage that the last round has left.
        simulation.processes = [simulation.start(USERS[0], timeout_s=60)]
        (last,) = simulation.processes
        last.write([10**6])
        assert last.write([10**7]) == last.read([10**7]) == [Outcome.DONE]
    finally:
        is_over.set()
        for process in simulation.processes:
            process.kill()
    print(f"{simulation.num_hits} blocks were read and checked")
    assert simulation.num_hits > 0
    assert SIZE / 2 < most_bytes <= SIZE
