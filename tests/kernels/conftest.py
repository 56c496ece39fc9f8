import pytest

from kvtide.vllm._cpu import interpreter


@pytest.fixture(scope="session")
def device():
    """The device of the kernels' tests. tests/gpu runs the same tests on a GPU."""
    interpreter.hasten()
    return "cpu"
