"""Real processes on one table, some of which are killed or suspended as they write."""

import itertools
import mmap
import multiprocessing
import os
import signal

import numpy as np
import pytest

from kvtide._placement import Placement, Prompt, size_of

RANKS = SERVERS = 2


def prompt(seed, length):
    return Prompt.of_tokens(np.arange(length, dtype=np.int32) + 1_000_000 * (seed % 1_000) + seed)


def flood_rank_0(buffer, is_flooding):
    placement = Placement(RANKS, buffer, SERVERS, server=1)
    placement.place("first turn", prompt(0, 3_000), now=0, rank=1)
    placement.on_end("first turn", now=0, num_output_tokens=10)
    for name in itertools.count(1):
        placement.place(name, prompt(name, 2_000), now=0, rank=0)
        placement.on_end(name - 50, now=0)
        if name == 50:
            is_flooding.send(True)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_stops_blocks_nobody_and_its_requests_soon_count_no_more(ending):
    buffer, processes = mmap.mmap(-1, size_of(RANKS, SERVERS)), multiprocessing.get_context("fork")
    receiver, sender = processes.Pipe()
    other = processes.Process(target=flood_rank_0, args=(buffer, sender))
    other.start()
    try:
        assert receiver.poll(120)
        os.kill(other.pid, ending)
        placement = Placement(RANKS, buffer, SERVERS, server=0)

        def ranks_at(now):
            prompts = {(now, seed): Prompt.of_length(2_000) for seed in range(8)}
            ranks = {placement.place(name, prompts[name], now).rank for name in prompts}
            for name in prompts:
                placement.on_end(name, now)
            return ranks

        assert ranks_at(1) == {1}
        assert placement.place("next turn", prompt(0, 3_100), now=1)[:2] == (1, "stayed")
        placement.on_end("next turn", now=1)
        assert ranks_at(600) == {0, 1}
    finally:
        other.kill()
        other.join()
