"""Real servers with several workers on one host."""

import json
import os
import signal

import pytest

from support.deployment import Replicates, Shares, Site
from support.elastic_server import eventually, kvtide, using


class TestTensorParallelism(Shares):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with Site(tmp_path_factory.mktemp("tensor")).serve("--tensor-parallel-size 2") as server:
            yield server

    def test_an_operator_sees_and_limits_one_engine(self, server):
        server.fill(2 * 2**20)
        with using(server.ledgers[0]):
            kvtide("limit", "wide", "1MiB")
            eventually(lambda: server.resident_bytes <= 2**20)
            (engine,) = json.loads(kvtide("status", "--json"))["engines"]
        assert (engine["name"], engine["mapped_bytes"]) == ("wide", server.resident_bytes)

    def test_one_killed_worker_frees_the_share_of_all(self, server):
        os.kill(server.rows()[0]["pid"], signal.SIGKILL)
        eventually(lambda: not server.rows(), seconds=60)


class TestDataParallelism(Replicates):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        flags = "--data-parallel-size 2 --api-server-count 1 --distributed-executor-backend uni"
        with Site(tmp_path_factory.mktemp("data"), num_engines=2).serve(flags) as server:
            yield server
