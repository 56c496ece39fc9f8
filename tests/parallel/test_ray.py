"""vLLM's Ray executor. Ray keeps to loopback only as a single node, so that is what this has."""

import json
import secrets
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.deployment import Shares, Site
from support.elastic_server import eventually
from support.local_server import free_port, running


@contextmanager
def ray_node(site):
    """Yields the variables that lead to it."""
    # Short, since the paths of its sockets are.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        socket.socket() as nowhere,
    ):
        nowhere.bind(("127.0.0.1", 0))
        # Unless this file names its provider, Ray asks the clouds' metadata addresses, even with
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        port, log = free_port(), site.folder / "ray"
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_worker_niceness": "0",  # Or they starve on a busy machine.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            # It still reports that they are off. This port is ours, and refuses.
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nowhere.getsockname()[1]}",
            # On Linux too, this makes Ray use loopback, and not look for a route to the internet.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [f"{sys.prefix}/bin/ray", "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false"]
        command += ["--num-cpus=1", "--num-gpus=2", f"--object-store-memory={2**27}"]
        # Ray would ask a metadata address about any TPU that it found.
        command += ["--resources", json.dumps({"TPU": 0})]
        own = site.variables(host=0) | {"PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
        with running(command, log, variables | own):
            eventually(lambda: "Ray runtime started" in log.read_text(), seconds=180)
            yield variables


class TestRay(Shares):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        site = Site(tmp_path_factory.mktemp("ray"))
        flags = "--tensor-parallel-size 2 --distributed-executor-backend ray"
        with ray_node(site) as variables, site.serve(flags, variables=variables) as server:
            yield server
