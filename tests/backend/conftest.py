import logging

import pytest


@pytest.fixture
def vllm_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog
