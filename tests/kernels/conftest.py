import pytest

from kvtide.vllm._cpu import interpreter


@pytest.fixture(scope="session")
def device():
    """tests/gpu runs the same tests with another device."""
    interpreter.hasten()
    return "cpu"
