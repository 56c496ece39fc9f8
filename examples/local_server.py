"""A real `vllm serve` on 127.0.0.1, for as long as a `with` block lasts."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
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
    arguments: Sequence[str], log: Path, environment: Path = Path(sys.prefix)
) -> Iterator[httpx.Client]:
    """Run the `vllm` of a Python `environment`, and yield a client once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as output:
        server = subprocess.Popen(
            [str(environment / "bin" / "vllm"), "serve", *arguments, *address],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env=os.environ | LOOPBACK_ONLY,
            process_group=0,
        )
    try:
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
            _wait_until_healthy(server, client, log)
            yield client
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        # The engine is a child process, and outlives a server that is stopped while it starts.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _wait_until_healthy(server: subprocess.Popen[bytes], client: httpx.Client, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.25)
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
    raise ServerError(f"vllm serve did not start. Its log, {log}, ends:\n{ending}")
