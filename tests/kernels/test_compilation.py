"""What Triton's real compiler makes of the kernels. It needs no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_kernel_compiles_at_real_shapes_with_no_spills(capability):
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    binaries = json.loads(subprocess.check_output(command, env=environment))
    assert [binary for binary in binaries if binary["stack"]] == []
    # For each of three models. Only a token index, and no batch size, calls for another binary.
    names = Counter(binary["name"] for binary in binaries)
    assert names == {"_convolve": 6, "_recur": 6, "_accept": 3, "_commit": 3, "_find": 2}
    # Two programs then fit on a multiprocessor, and sums along a key stay inside a warp.
    recurrences = [binary for binary in binaries if binary["name"] == "_recur"]
    assert all(binary["reg"] <= 128 and binary["shuffles"] < 50 for binary in recurrences)
