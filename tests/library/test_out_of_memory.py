import json
import subprocess
import sys
from pathlib import Path

import pytest

REPLAY = """
import resource, sys
from kvtide.cli import main
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + int(sys.argv.pop(1)), resource.RLIM_INFINITY))
sys.exit(main())
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_each_call_raises_memory_error_and_changes_nothing(eviction):
    result = python(Path(__file__).with_name("out_of_memory.py"), eviction)
    assert result.stdout == "19 calls were refused, and 120000 blocks are free\n", result.stderr


@pytest.mark.parametrize("spare_mib", [20, 150])
def test_replay_says_so_in_a_line(spare_mib, tmp_path):
    """The first runs short in reading, and the second would in the core."""
    rows = [{"input_length": 512 * 200, "hash_ids": [it, *range(199)]} for it in range(2000)]
    (trace := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    result = python("-c", REPLAY, str(spare_mib << 20), "replay", trace, "--sizes", "200M")
    assert result.returncode == 1
    assert result.stderr.startswith("kvtide: out of memory.")
    assert result.stderr.count("\n") == 1
