"""Checks for a real GPU. They need torch, triton, pytest and the built extension, and no vLLM."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _require_a_gpu():
    # A skip would look like a pass.
    if not torch.cuda.is_available():
        pytest.exit(f"these checks need an NVIDIA GPU, and torch {torch.__version__} sees none", 1)


@pytest.fixture(scope="session")
def device():
    return "cuda"
