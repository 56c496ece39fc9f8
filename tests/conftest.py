import gc
import os
import sys
from pathlib import Path

import pytest

from support.local_server import LOOPBACK_ONLY

# vLLM and Triton read these as they are imported. They make the tests the same on every machine.
os.environ.update(LOOPBACK_ONLY, KVTIDE_CPU="1", TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
# This is the default. A config with NIXL would otherwise set another for all later tests.
os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "SD"


def pytest_addoption(parser):
    parser.addoption(
        "--environment",
        type=Path,
        default=Path(sys.prefix),
        help="the Python environment whose `vllm serve` the serving tests start",
    )
    parser.addoption(
        "--oracle-seeds",
        type=int,
        default=16,
        help="how many random engines of each model the oracle runs, for 500 steps each",
    )
    parser.addoption(
        "--long", action="store_true", help="of the usual files, run only the tests marked `long`"
    )
    parser.addoption(
        "--soak-requests", type=int, default=4000, help="how many requests the soak serves"
    )


def pytest_collection_modifyitems(config, items):
    """A file whose name does not start with `test_` was asked for by name, so all of it runs."""

    def is_wanted(item):
        is_long = item.get_closest_marker("long") is not None
        return not item.path.name.startswith("test_") or is_long == config.getoption("--long")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    """Python's default collections walk all that vLLM imported, for a third of the tests' time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def reference():
    from support.reference_model import ReferenceModel

    return ReferenceModel()


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """A ledger of the test's own."""
    monkeypatch.setenv("KVTIDE_LEDGER_DIR", str(folder := tmp_path / "ledger"))
    return folder
