"""An engine's process. It reads a job on stdin, and sends messages down the pipe that it is given.

Each engine has a process of its own, so that a crash ends only its row and the device is clean for
the next.
"""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide.verify._judge import largest_difference
from kvtide.verify._messages import Calibrated, Job, Message, Ran, Scored, Stopped, Unproven
from kvtide.verify._rows import ROWS
from kvtide.verify._scenarios import UnprovenError

if TYPE_CHECKING:
    from kvtide.verify._engine import Engine


def main() -> None:
    pipe = Connection(int(sys.argv[1]), readable=False)
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        for message in _run(job):
            pipe.send(message)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Stopped(f"{type(error).__name__}: {error}"))
        os._exit(1)
    # The interpreter would take seconds to tear vLLM's modules down, and the parent ends the group.
    os._exit(0)


def _die_with_parent() -> None:
    """Kills this process and vLLM's workers once stdin closes, which means the parent is gone."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _run(job: Job) -> Iterator[Message]:
    # These imports come late, so that a missing vLLM is reported like any other error.
    import torch
    from vllm.platforms import current_platform

    from kvtide.verify._engine import Engine

    # vLLM calls this as it shuts down, and torch 2.11 lacks it.
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)
    if job.model.tiny and not Path(job.model.path).exists():
        from kvtide.verify import _tiny

        _tiny.save(job.model.tiny, Path(job.model.path), current_platform.is_cpu())
    engine = Engine(job)
    yield (started := engine.describe())
    if engine.is_kvtide:
        for row in ROWS:
            if row.name in job.rows and not row.why_skipped(started):
                try:
                    evidence = row.scenario(engine)
                except UnprovenError as error:
                    engine.drain_answers()
                    yield Unproven(row.name, str(error))
                else:
                    answers = engine.drain_answers()
                    engine.scheduler.kv_cache_manager.check_integrity()
                    yield Ran(row.name, evidence, answers)
    else:
        yield _calibrate(engine)
        for name, answers in job.answers.items():
            yield Scored(name, engine.score(answers))
    engine.shutdown()


def _calibrate(engine: "Engine") -> Calibrated:
    """Measures how far stock differs from itself, and how far a wrong prompt moves it."""
    block = engine.block_size
    lengths = (4, 9, block - 2, block + 2, 2 * block - 4, 2 * block + 6)
    answers = engine.generate([engine.prompt(length) for length in lengths], 10)
    alone = [engine.score([answer])[0] for answer in answers]
    # The last token stays, as it would with a wrong cache.
    wrong = [
        replace(it, prompt=engine.prompt(len(it.prompt) - 1) + it.prompt[-1:]) for it in answers[:3]
    ]
    return Calibrated(
        noise=largest_difference(answers, alone).size,
        signal=largest_difference(wrong, engine.score(wrong)).size,
    )


if __name__ == "__main__":
    main()
