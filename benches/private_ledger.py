"""Keeps a benchmark's engines away from any that are serving on this machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


@contextmanager
def private_ledger() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix="kvtide-") as folder,
        patch.dict(os.environ, KVTIDE_LEDGER_DIR=str(Path(folder, "ledger"))),
    ):
        yield Path(folder)
