"""The check that a host can give the tier its memory."""

import subprocess
import sys

import pytest

from kvtide.vllm._host import memory
from support.bare_scheduler import engine_config
from support.oracle.host import with_host

MIB = 2**20


@pytest.fixture(autouse=True)
def cgroup_with_3_mib_left(monkeypatch, tmp_path):
    (statistics := tmp_path / "memory.stat").write_text(f"anon {MIB}\nfile {2**30}\nshmem 0\n")
    monkeypatch.setattr(memory, "_UNRECLAIMABLE", {statistics: ("anon", "shmem")})
    monkeypatch.setattr(memory, "get_cgroup_memory_limit", lambda: 4 * MIB)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(memory, "_claim", None)


def start_a_rank(num_blocks):
    """Returns its claim, which the next rank in this process would otherwise replace."""
    memory.require_memory(engine_config("kvtide", **with_host(num_blocks)))
    claim, memory._claim = memory._claim, None
    return claim


def test_a_size_that_the_cgroup_cannot_give_is_refused_with_the_numbers():
    start_a_rank(768).close()
    refusal = "needs 3.12 MiB here, but this cgroup has only 3 MiB available of 4 MiB"
    with pytest.raises(ValueError, match=refusal):
        start_a_rank(800)


def test_the_ranks_that_start_together_are_counted_together():
    claims = [start_a_rank(256) for _ in range(3)]
    with pytest.raises(ValueError, match="needs 4 MiB here, for the 4 workers that are starting"):
        start_a_rank(256)
    claims.pop().close()
    start_a_rank(256)


def test_a_killed_workers_claim_does_not_count(tmp_path):
    (claim := tmp_path / "kvtide-host-claim-other").write_text(f"{3 * MIB}\n{memory._own_cgroup()}")
    hold = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1]), 2); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, claim], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="for the 2 workers"):
            start_a_rank(256)
        other.kill()
    start_a_rank(256)


def test_memory_that_has_gone_while_the_model_loaded_is_an_error_and_no_oom_kill(monkeypatch):
    memory.require_memory(engine_config("kvtide", **with_host(768)))
    memory.take_claimed(3 * MIB)
    monkeypatch.setattr(memory, "get_cgroup_memory_limit", lambda: 2 * MIB)
    with pytest.raises(ValueError, match="has only 1 MiB available"):
        memory.take_claimed(3 * MIB)
