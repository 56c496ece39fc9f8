"""The runner behind `make gpu-check`, and its map benchmark on the host's pages."""

import os
import subprocess
import sys
import time

from gpu import check
from gpu.check import Part


def test_a_part_that_fails_or_hangs_does_not_hide_the_next(capfd):
    parts = [
        Part("fails", 2, ["-c", "raise SystemExit(3)"]),
        Part("hangs", 0.1, ["-c", "import time; time.sleep(60)"]),
        Part("works", 30, ["-c", "pass"]),
    ]
    started = time.monotonic()
    assert not check.run_all(parts)
    assert time.monotonic() - started < 40
    outcomes = [line.split(" s  ")[1] for line in capfd.readouterr().out.splitlines()[-3:]]
    assert outcomes == ["FAILED: exit status 3", "FAILED: out of time", "passed"]
    assert check.run_all(parts[2:])


def test_the_parts_fit_in_ten_minutes():
    assert sum(part.seconds + check.STOP_SECONDS for part in check.all_parts([])) < 10 * 60


def test_the_callers_path_is_kept_and_the_cpu_cannot_stand_in():
    given = {"PYTHONPATH": "/site", "KVTIDE_CPU": "1", "TRITON_INTERPRET": "1"}
    environment = check.environment(given)
    assert environment["PYTHONPATH"].split(os.pathsep) == [str(check.ROOT / "python"), "/site"]
    assert given.keys() & environment.keys() == {"PYTHONPATH"}


def test_the_map_benchmark_times_a_steps_bytes():
    command = [sys.executable, "benches/map_step.py", "--host", "--tokens=512", "--rounds=1"]
    title, *timings = subprocess.check_output(command, cwd=check.ROOT, text=True).splitlines()
    assert "512 tokens take 64 MiB" in title
    assert [line.count(" ms ") for line in timings] == [2, 2]
