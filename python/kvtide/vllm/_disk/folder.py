"""From the options to the folder, and to the names under which an engine's blocks are there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from kvtide._native import DiskStore
from kvtide.vllm._options import Options

logger = init_logger("vllm.kvtide")

# A part of a block is its row in each region of a worker's host memory, in vLLM's order.
_PART_VERSION = 1
WAIT_SECONDS = 1.0
"""The longest that an engine waits for the disk as it starts or stops. A step never waits."""


def open_store(config: VllmConfig, memory: Sequence[Any] = (), num_blocks: int = 0) -> DiskStore:
    options = Options.of(config.additional_config)
    assert options.disk_path is not None
    try:
        return DiskStore(
            Path(options.disk_path).expanduser(),
            options.disk_bytes,
            memory=memory,
            num_blocks=num_blocks,
            write_rate=options.disk_bytes_per_second,
        )
    except ValueError as error:
        raise ValueError(
            f'kvtide cannot have a disk tier: {error}. See "disk" and "disk_path".'
        ) from None


def require_folder(config: VllmConfig) -> None:
    """Refuses a folder that cannot be used, before the model has loaded."""
    open_store(config).close(WAIT_SECONDS)


def identity_of_part(identity: bytes, rank: int) -> bytes:
    return identity + f"/{_PART_VERSION}/{rank}".encode()


def log_faults(store: DiskStore) -> None:
    for line in store.take_faults():
        logger.warning("%s", line)
