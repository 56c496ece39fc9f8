"""Three engines in processes of their own, which have room for one longest request between them.

Each has vLLM's scheduler, the checked worker on two devices, and three clients that each send one
request after another. The parent kills and suspends the engines at random.
"""

import mmap
import os
import random
import signal
import time
import traceback
from itertools import count

from support.ledger_processes import stop
from support.oracle.elastic import DEVICES, Device
from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation

NUM_ENGINES, MAX_LENGTH, EXTENT_SIZE = 3, 640, 4
# A longest request takes 11 extents, and each `min` is 2.
MIN_EXTENTS, BUDGET = 2, 16 * EXTENT_SIZE
# For each client, the range of its prompts' lengths, and its longest answer.
CLIENTS = {"short": (5, 20, 10), "long prompts": (400, 600, 30), "long answers": (100, 300, 120)}
_PATIENCE_SECONDS = 120
# The ledger takes an engine to have stopped after three seconds.
_LONG_SUSPENSION_SECONDS = 3.5


class Counts:
    """What the processes share: the blocks that each has mapped, and each client's answers."""

    def __init__(self):
        self.mapped = [mmap.mmap(-1, 8) for _ in DEVICES]
        self.answers = [memoryview(mmap.mmap(-1, 64)).cast("Q") for _ in range(NUM_ENGINES)]

    def follow(self, index, rank, mapped):
        def counting(stock):
            def call(*arguments):
                result = stock(*arguments)
                mapped[index] = len(rank) * EXTENT_SIZE
                # One aligned read of eight bytes sees all engines at one instant.
                everyone = list(memoryview(mapped).cast("Q")[0].to_bytes(8))
                assert sum(everyone) <= BUDGET, f"over budget: {everyone}"
                return result

            return call

        rank.map_extent, rank.unmap_extent = counting(rank.map_extent), counting(rank.unmap_extent)


def serve(engine, index, counts, rng):
    parent, numbers, sent = os.getppid(), count(), {}
    device = Device(engine, EXTENT_SIZE, BUDGET, str(index), 0, MIN_EXTENTS, is_awake=False)
    for rank, mapped in zip(device.ranks, counts.mapped, strict=True):
        counts.follow(index, rank, mapped)
    # A real engine waits for its first extent too, while its `min` makes the room.
    while not all(rank.mapper.charge_first_extent() for rank in device.ranks):
        time.sleep(0.01)
    device.controller.wake()
    while os.getppid() == parent:
        for client, (shortest, longest, most_tokens) in enumerate(CLIENTS.values()):
            if (request := sent.get(client)) and not request.is_finished():
                continue
            if request:
                expected = continuation(request.prompt_token_ids, request.max_tokens)
                assert engine.answers.pop(request.request_id) == expected
                counts.answers[index][client] += 1
            prompt = rng.choices(range(100), k=rng.randint(shortest, longest))
            sent[client] = engine.add(str(next(numbers)), prompt, rng.randint(1, most_tokens))
        engine.step()
        time.sleep(0.002)


def kill_and_suspend(seed, num_faults):
    rng, counts, pids = random.Random(seed), Counts(), {}
    # Each child starts with a copy of this one.
    engine = CheckedEngine("kvtide", BUDGET, max_model_len=MAX_LENGTH, max_num_batched_tokens=256)

    def start(index):
        own_rng, pids[index] = random.Random(rng.random()), os.fork()
        if pids[index] == 0:
            try:
                serve(engine, index, counts, own_rng)
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def kill(index):
        # Its memory goes before its account does, as when a process exits.
        stop(pids[index])
        for mapped in counts.mapped:
            mapped[index] = 0
        os.kill(pids[index], signal.SIGKILL)
        os.waitpid(pids.pop(index), 0)

    def await_answers(indices, clients):
        before = {(i, client): counts.answers[i][client] for i in indices for client in clients}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while waiting := [(i, c) for (i, c), n in before.items() if counts.answers[i][c] == n]:
            assert time.monotonic() < deadline, f"these engines and clients stalled: {waiting}"
            for index, pid in list(pids.items()):
                if os.waitpid(pid, os.WNOHANG)[0]:
                    del pids[index]
                    raise AssertionError(f"engine {index} failed")
            time.sleep(0.01)

    try:
        for index in range(NUM_ENGINES):
            start(index)
        await_answers(pids, range(len(CLIENTS)))
        for number in range(num_faults):
            time.sleep(rng.uniform(0, 0.1))
            index = rng.randrange(NUM_ENGINES)
            if number % 2:
                kill(index)
                start(index)
            else:
                stop(pids[index])
                time.sleep(_LONG_SUSPENSION_SECONDS if number % 8 == 0 else rng.uniform(0, 0.2))
                await_answers(pids.keys() - {index}, [0])
                os.kill(pids[index], signal.SIGCONT)
            await_answers(pids, range(len(CLIENTS)))
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
