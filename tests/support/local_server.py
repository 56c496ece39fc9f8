"""A real `vllm serve` on 127.0.0.1, for as long as a `with` block lasts."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

LOOPBACK_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}
_START_SECONDS = 900
_STOP_SECONDS = 20


class ServerError(RuntimeError):
    """The server did not come up."""


@contextmanager
def vllm_serve(
    arguments: Sequence[str],
    log: Path,
    environment: Path = Path(sys.prefix),
    variables: Mapping[str, str] = {},
) -> Iterator[httpx.Client]:
    """Run the `vllm` of a Python `environment`, and yield a client once it answers."""
    command = [str(environment / "bin" / "vllm"), "serve", *arguments, "--host", "127.0.0.1"]
    with (
        _reserved_port() as port,
        running([*command, "--port", str(port)], log, variables) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        wait_until_healthy(server, client, log)
        yield client


@contextmanager
def running(
    command: Sequence[str], log: Path, variables: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[bytes]]:
    """A process, which ends with all its children."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env={**os.environ, **LOOPBACK_ONLY, **variables},
            process_group=0,
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        # The engine is a child process, and outlives a server that is stopped while it starts.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def _reserved_port() -> Iterator[int]:
    """A port that vLLM can bind, and that no other test is given while the server is starting.

    Two servers on one port would both start, and one would get the other's requests.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


def wait_until_healthy(server: subprocess.Popen[bytes], client: httpx.Client, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.25)
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
    raise ServerError(f"vllm serve did not start. Its log, {log}, ends:\n{ending}")
