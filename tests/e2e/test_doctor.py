"""`kvtide doctor`, as a real process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import vllm


def doctor(**environment):
    command = [Path(sys.prefix, "bin", "kvtide"), "doctor"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert result.returncode == int("FAIL" in result.stdout)
    return " ".join(result.stdout.split())


def test_a_working_installation():
    report = doctor()
    for line in (
        f"ok vLLM {vllm.__version__} with torch",
        "ok device the CPU",
        "ok plugin",
        "ok features",
        "Ready",
    ):
        assert line in report


def test_plugins_left_out_of_vllms_list():
    report = doctor(VLLM_PLUGINS="another")
    assert "FAIL plugin vLLM does not load it Add kvtide to VLLM_PLUGINS" in report
    assert "Add kvtide_cpu to VLLM_PLUGINS" in report


def test_no_gpu_and_the_cpu_is_not_chosen_unasked():
    report = doctor(KVTIDE_CPU="0", CUDA_VISIBLE_DEVICES="")
    assert "FAIL device" in report
    assert "KVTIDE_CPU=1 to try" in report


@pytest.mark.parametrize(
    ("source", "finding"),
    [
        ("raise ModuleNotFoundError(name='vllm')", "vLLM not installed Run `pip install"),
        ("raise OSError('libcudart.so')", "vLLM importing it raised OSError('libcudart.so')"),
        ("__version__ = '0.34.0'", "vLLM 0.34.0, but kvtide supports 0.35"),
        ("__version__ = '0.35.0'", "features kvtide cannot run: this vLLM differs"),
    ],
)
def test_a_vllm_that_is_absent_broken_or_different(tmp_path, source, finding):
    (tmp_path / "vllm.py").write_text(source)
    assert f"FAIL {finding}" in doctor(PYTHONPATH=str(tmp_path))
