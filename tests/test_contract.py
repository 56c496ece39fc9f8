"""Every seam that kvtide relies on in vLLM, with a test for each.

To see which of them another release of vLLM breaks, install it and run this file. Nothing here
checks its version, or imports the parts of kvtide that would fail with it.
"""

import os
import subprocess
import sys

import pytest

from kvtide.vllm import _seams

SEAMS = [
    pytest.param(seam, id=f"{group}-{seam.target}")
    for group, seams in vars(_seams).items()
    if group.endswith("SEAMS")
    for seam in seams
]


@pytest.mark.parametrize("seam", SEAMS)
def test_seam(seam):
    if fault := seam.fault():
        pytest.fail(fault, pytrace=False)


def test_another_release_is_told_apart_seam_by_seam(tmp_path):
    """This release has one seam as it was and one changed, and lacks the rest."""
    files = {
        "__init__.py": '__version__ = "0.99.0"',
        "v1/token_buffer.py": "def token_slice(tokens, start, stop): ...",
        "v1/kv_cache_interface.py": "def get_reusable_prefix_length(length): ...",
    }
    for name, text in files.items():
        (file := tmp_path / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    options = ["--tb=line", "-rp", "-p", "no:cacheprovider"]
    report = subprocess.run(
        [sys.executable, "-m", "pytest", f"{__file__}::test_seam", *options],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    ).stdout
    assert f"{len(SEAMS) - 1} failed, 1 passed" in report
    assert "::test_seam[SEAMS-vllm.v1.token_buffer:token_slice]" in report
    assert "get_reusable_prefix_length takes (length), not (num_tokens" in report
    assert "Scheduler.schedule is missing" in report
