"""Runs each setup under each load, on all the cores that this process may use."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, MutableSequence, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from threading import Thread
from typing import Any, NamedTuple

from kvtide.simulate._loads import Load
from kvtide.simulate._results import Outcome, Results, best_of
from kvtide.simulate._scheduler import scheduler_for
from kvtide.simulate._setups import Server, Setup

# Each process has its own schedulers and cache of hashes, so many would take much memory.
_MAX_PROCESSES = 16
# A run reports its progress this many times.
_NUM_SLICES = 200
_SECONDS_BETWEEN_REPORTS = 0.2


class _Run(NamedTuple):
    server: Server
    load: Load


def compare(
    setups: Sequence[Setup], loads: Sequence[Load], advance: Callable[[float], None]
) -> list[Outcome]:
    """An outcome for each load and setup. `advance` gets shares of the work as it is done."""
    runs: list[_Run] = []
    for load in loads:
        for server in (server for setup in setups for server in setup.servers):
            if _Run(server, load) not in runs:
                runs.append(_Run(server, load))
    results = _run_all(runs, advance)

    def outcome(setup: Setup, server: Server, load: Load) -> Outcome:
        total, by_class = results[runs.index(_Run(server, load))]
        return Outcome(load.level, setup.label, server.tuning, total, by_class)

    return [
        best_of([outcome(setup, server, load) for server in setup.servers])
        for load in loads
        for setup in setups
    ]


def _run_all(
    runs: Sequence[_Run], advance: Callable[[float], None]
) -> list[tuple[Results, dict[str, Results]]]:
    # A forked process has vLLM imported, and the runs with their traces.
    context = multiprocessing.get_context("fork")
    shares_done: Any = context.RawArray("d", len(runs))
    _prepare(runs)
    stop_reader, stop_writer = context.Pipe(duplex=False)
    num_processes = min(len(runs), len(os.sched_getaffinity(0)), _MAX_PROCESSES)
    shared = runs, shares_done, stop_reader, stop_writer
    with ProcessPoolExecutor(num_processes, context, _start_process, shared) as pool:
        futures = [pool.submit(_run, index) for index in range(len(runs))]
        done = 0.0
        try:
            while pending := wait(futures, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION).not_done:
                for future in set(futures) - pending:
                    future.result()
                advance(newly_done := sum(shares_done) / len(runs) - done)
                done += newly_done
            return [future.result() for future in futures]
        except BrokenProcessPool:
            raise ValueError(
                "a simulation's process was killed, perhaps for lack of memory. Try fewer clients "
                "or --max-rows"
            ) from None
        finally:
            stop_writer.close()


def _prepare(runs: Sequence[_Run]) -> None:
    """Does once what only a process's first scheduler does, such as kvtide's checks of vLLM."""
    for server in {run.server.backend: run.server for run in runs}.values():
        scheduler_for(server.hardware.engine, server.backend, **server.engine_args)


# In a forked process

_runs: Sequence[_Run] = ()
_shares_done: MutableSequence[float] = []


def _start_process(
    runs: Sequence[_Run], shares_done: MutableSequence[float], stop_reader: Any, stop_writer: Any
) -> None:
    """The process ends once the parent's end of the pipe closes, even if the parent was killed."""
    global _runs, _shares_done
    _runs, _shares_done = runs, shares_done
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stop_writer.close()
    # The collector would otherwise go through all of vLLM's objects again and again.
    gc.freeze()

    def exit_at_stop() -> None:
        stop_reader.poll(None)
        os._exit(0)

    Thread(target=exit_at_stop, daemon=True).start()


def _run(index: int) -> tuple[Results, dict[str, Results]]:
    server, load = _runs[index]
    load.connect(node := server.start())
    for number in range(1, _NUM_SLICES + 1):
        _shares_done[index] = share = number / _NUM_SLICES
        node.run(seconds=share * load.seconds)
    return node.results, node.results_by_class
