"""The kernels under Triton's real compiler and launcher, with no GPU.

`python test_compilation.py FOLDER` compares the installed Triton with the one in that folder.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
CAPABILITIES = [80, 90, 100]


def run(script, argument, *folders):
    path = os.pathsep.join(filter(None, [*folders, str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    return json.loads(subprocess.check_output([sys.executable, script, argument], env=environment))


def compile_ahead(capability, *folders):
    return run(Path(__file__).with_name("compile_ahead.py"), str(capability), *folders)


def assert_well_compiled(binaries):
    assert [binary for binary in binaries if binary["stack"]] == []
    # The counts are for three models. Only a token index or the norm calls for another binary.
    names = Counter(binary["name"] for binary in binaries)
    assert names == {"_convolve": 6, "_recur": 9, "_accept": 3, "_commit": 3, "_find": 2}
    for binary in binaries:
        if binary["name"] in ("_recur", "_commit"):
            # A thread holds all chunks of its values, so sums along a key take few shuffles.
            assert binary["tile layouts"] == ["[1, 4, 8]"], binary
            assert binary["shuffles"] < 40, binary
        if binary["name"] == "_recur":
            assert binary["reg"] <= 128, binary  # Two programs then fit on a multiprocessor.


@pytest.mark.parametrize(
    "capability",
    [it if it == 90 else pytest.param(it, marks=pytest.mark.long) for it in CAPABILITIES],
)
def test_every_kernel_compiles_and_launches_at_real_shapes_with_no_spills(capability):
    assert_well_compiled(compile_ahead(capability)["binaries"])


def test_a_layer_launches_with_less_of_the_hosts_work_than_vllms():
    """The benchmark has the times. Here, a count of the functions that run stands for them."""
    found = run(TESTS.parent / "benches" / "gdn_launches.py", "--counts")
    theirs = found["Triton path"]["vLLM"]
    for path in found.values():
        assert path["kvtide"]["launches"] == theirs["launches"] == 2
        assert path["kvtide"]["function calls"] < theirs["function calls"]


def compare_with_the_triton_in(folder):
    for capability in CAPABILITIES:
        ours, other = compile_ahead(capability), compile_ahead(capability, folder)
        assert ours["triton"] != other["triton"], f"{folder} has no other release of Triton"
        assert_well_compiled(ours["binaries"])
        assert_well_compiled(other["binaries"])
        for one, another in zip(ours["binaries"], other["binaries"], strict=True):
            same = ("name", "tile layouts", "shuffles")
            assert [one[it] for it in same] == [another[it] for it in same], (one, another)
        print(f"sm_{capability}: Triton {other['triton']} and {ours['triton']} agree")


if __name__ == "__main__":
    compare_with_the_triton_in(sys.argv[1])
