import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("module", ["kvtide", "kvtide.cli", "kvtide.vllm._plugin"])
def test_importing_brings_in_neither_torch_nor_vllm(module):
    loaded = python("-c", f"import sys, {module}; print(*sys.modules)").split()
    assert module in loaded
    assert not {"torch", "vllm", "numpy"} & set(loaded)


def test_the_checkout_does_not_hide_the_kernels_package_that_transformers_imports():
    code = "import importlib.util; print(importlib.util.find_spec('kernels').origin)"
    assert "site-packages" in python("-c", code)


def test_the_stubs_match_the_extension():
    assert "Success" in python("-m", "mypy.stubtest", "kvtide._native")


def test_the_wheel_has_the_kernels_and_they_need_no_vllm(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(site := tmp_path / "site")}
    python("-m", "maturin", "build", "--release", "--out", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "uv", "pip", "install", "--no-deps", "--target", site, wheel)
    code = "import sys, kvtide.kernels as it; print(it.__file__, 'vllm' in sys.modules)"
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert found.split() == [str(site / "kvtide" / "kernels" / "__init__.py"), "False"]


@pytest.mark.parametrize("page", ["library.md", "kernels.md"])
def test_the_manuals_examples_print_what_they_say(page):
    manual = (ROOT / "docs" / page).read_text()
    examples = re.findall(r"```python\n(.*?)```.*?```text\n(.*?)```", manual, re.DOTALL)
    assert len(examples) == manual.count("```python") > 0
    for code, output in examples:
        assert python("-c", code).rstrip() == output.rstrip()
