"""Starting an engine's process, reading its messages, and ending it with all its workers."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from kvtide.verify._messages import Job, Message, Stopped

# An engine that neither logs nor reports for this long is taken to hang.
_SILENCE_SECONDS = 1800
_POLL_SECONDS = 0.2
_STOP_SECONDS = 2
_LOG_TAIL_BYTES = 8000
_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def run(job: Job) -> Generator[Message, None, None]:
    """The engine's messages. If it ends badly in any way, the last is `Stopped`."""
    folder = Path(tempfile.mkdtemp(prefix=f"{job.setup.name}-", dir=job.folder))
    log = folder / "log"
    own = {
        "KVTIDE_LEDGER_DIR": str(folder / "ledger"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }
    reader, writer = Pipe(duplex=False)
    with writer, log.open("wb") as output:
        process = subprocess.Popen(
            # With -P, a folder called vllm in the working directory does not hide the package.
            [sys.executable, "-P", "-m", "kvtide.verify._child", str(writer.fileno())],
            env=_DEFAULT_ENVIRONMENT | dict(os.environ) | own,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[writer.fileno()],
            start_new_session=True,
        )
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(pickle.dumps(job))
            process.stdin.flush()
        for message in _receive(process, reader, log):
            if isinstance(message, Stopped):
                tail = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
                yield Stopped(message.reason, tail)
                return
            yield message
    finally:
        try:
            _end_group(process)
        finally:
            reader.close()
            with suppress(BrokenPipeError):
                process.stdin.close()


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM goes first, since multiprocessing's tracker outlives it and frees shared memory."""
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
            process.poll()
            os.killpg(process.pid, 0)
    except ProcessLookupError:
        pass
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _receive(process: subprocess.Popen[bytes], reader: Connection, log: Path) -> Iterator[Message]:
    """Yields messages until the process ends. Its workers can keep the pipe open after that."""
    log_size, last_active = 0, time.monotonic()
    while True:
        status = process.poll()
        try:
            while reader.poll(_POLL_SECONDS):
                yield reader.recv()
                last_active = time.monotonic()
        except (EOFError, OSError):
            time.sleep(_POLL_SECONDS)
        if status is not None:
            if status == -signal.SIGKILL:
                yield Stopped("the engine died of SIGKILL. The host may be out of memory")
            elif status < 0:
                yield Stopped(f"the engine died of signal {-status} ({signal.strsignal(-status)})")
            elif status:
                yield Stopped(f"the engine exited with status {status}")
            return
        if (size := log.stat().st_size) != log_size:
            log_size, last_active = size, time.monotonic()
        if time.monotonic() - last_active > _SILENCE_SECONDS:
            yield Stopped(f"the engine was silent for {_SILENCE_SECONDS} s")
            return
