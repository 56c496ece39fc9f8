"""vLLM's own executor: fixed memory, pipeline stages, two nodes, and experts in lockstep."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.deployment import BUDGET, Replicates, Serves, Shares, Site, neighbour_taking
from support.elastic_server import eventually
from support.local_server import ServerError, free_port


class TestFixedMemory(Serves):
    @pytest.fixture(scope="class", params=["tensor", "pipeline"])
    @classmethod
    def server(cls, tmp_path_factory, request):
        site = Site(tmp_path_factory.mktemp("fixed"), is_elastic=False)
        with site.serve(f"--{request.param}-parallel-size 2") as server:
            yield server


class TestPipelineParallelism(Shares):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with Site(tmp_path_factory.mktemp("stages")).serve("--pipeline-parallel-size 2") as server:
            yield server


def two_nodes():
    """Each node's flags."""
    flags = "--tensor-parallel-size 2 --nnodes 2 --master-addr 127.0.0.1"
    flags += f" --master-port {free_port()}"
    return [f"{flags} --node-rank {rank}" for rank in (0, 1)]


def test_a_node_that_is_not_elastic_like_the_others_stops_start_up(tmp_path):
    first, second = two_nodes()
    fixed, elastic = Site(tmp_path, is_elastic=False), Site(tmp_path)
    with fixed.follow(second, host=1), pytest.raises(ServerError), elastic.serve(first):
        pass
    assert "Not every rank has elastic memory" in (tmp_path / "log").read_text()


class TestTwoNodes(Shares):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        site = Site(tmp_path_factory.mktemp("nodes"))
        first, second = two_nodes()
        with site.follow(second, host=1), site.serve(first, num_hosts=2) as server:
            yield server


class TestExpertsInLockstep(Replicates):
    """The CPU lacks the kernels for experts, so this dense model only claims to have some."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        site = Site(tmp_path_factory.mktemp("experts"), num_engines=2)
        flags = "--data-parallel-size 2 --api-server-count 1 --distributed-executor-backend uni"
        flags += ' --hf-overrides {"num_local_experts":4}'
        with site.serve(flags) as server:
            yield server

    def test_a_rank_that_only_keeps_the_other_company_gives_memory(self, server):
        first, second = ({"X-data-parallel-rank": rank} for rank in "01")
        for _ in range(2):
            server.complete(*(server.new_prompt() for _ in range(4)), headers=second)
        eventually(lambda: not server.total("is_busy"))
        mins = server.total("min_bytes")
        assert server.resident_bytes > mins
        with ThreadPoolExecutor() as pool:
            request = pool.submit(server.complete, [1, 2], num_tokens=44, headers=first)
            eventually(lambda: server.total("is_busy"))
            with neighbour_taking(server.ledgers[0], BUDGET - mins):
                assert not request.done()
            request.result()
