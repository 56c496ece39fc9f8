"""The adapters that a worker loads. This runs in the worker.

No call announces most loads. A worker reads an adapter's files inside a step: when a request first
names it, when it has dropped it for another, and whenever a request says `load_inplace`. Mostly
the files are as they were, and the adapter's blocks stay right. So the worker compares each load's
files with those of the load before, and reports with that step's output.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.lora import worker_manager
from vllm.lora.request import LoRARequest
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from kvtide.vllm._cache.adapters import Adapter, Content
from kvtide.vllm._patches import patched, wrap

logger = init_logger("vllm.kvtide")


class Report(NamedTuple):
    num_loads: int
    """The answer to a call can overtake a step's output. This tells which report is the later."""
    changed: set[Adapter]
    """The adapters that have been loaded from other files, since the report before."""
    loaded: dict[int, Adapter | None]
    """As `Adapters.loaded`."""
    contents: dict[Adapter, Content]
    """Those of the adapters that the worker has. It is empty unless there is a disk tier."""


@dataclass(slots=True)
class OutputWithReport(ModelRunnerOutput):
    """vLLM's class has slots, and so takes no attribute of ours."""

    report: Report | None = None


class Loads:
    """Hooks on a worker's LoRA manager and model runner."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.reads_contents = False
        self._contents: dict[Adapter, Content] = {}
        self._latest: dict[Adapter, object] = {}
        self._by_id: dict[int, tuple[Adapter, object]] = {}
        self._changed: set[Adapter] = set()
        self._num_loads = self._num_reported = 0

    def _load_adapter(self, stock: Callable[[LoRARequest], object], lora: LoRARequest) -> object:
        before: dict[str, object] = {}
        stock_resolve = worker_manager.get_adapter_absolute_path  # type: ignore[attr-defined]

        def resolve(path: str) -> str:
            # A path on the Hub is resolved over the network, so that must not happen twice.
            folder = stock_resolve(path)
            before[folder] = _stamp(folder)
            return folder

        with patched(worker_manager, "get_adapter_absolute_path", resolve):
            weights = stock(lora)
        self._num_loads += 1
        # A file can be written during the load. Tensors with no files are taken to be new.
        version = [(stamp, _stamp(folder)) for folder, stamp in before.items()] or self._num_loads
        adapter = Adapter.of(lora)
        if self.reads_contents:
            is_known = self._latest.get(adapter) == version and not lora.load_inplace
            digest = self._contents[adapter].digest if is_known else _digest(lora, before)
            self._contents[adapter] = Content(self._num_loads, digest)
        if self._latest.get(adapter, version) != version:
            self._changed.add(adapter)
        self._latest[adapter], self._by_id[lora.lora_int_id] = version, (adapter, version)
        return weights

    def sample_tokens(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        if self._num_reported == self._num_loads:
            return output
        finish = partial(_with_report, self.take_report())
        if not isinstance(output, AsyncModelRunnerOutput):
            return output and finish(output)
        wrap(output, "get_output", lambda get_output: finish(get_output()))
        return output

    pool = sample_tokens

    def take_report(self) -> Report:
        held = self._manager.list_adapters()
        self._by_id = {number: load for number, load in self._by_id.items() if number in held}
        loaded = {
            number: adapter if version == self._latest[adapter] else None
            for number, (adapter, version) in self._by_id.items()
        }
        changed, self._changed, self._num_reported = self._changed, set(), self._num_loads
        adapters = {adapter for adapter, _ in self._by_id.values()} & self._contents.keys()
        contents = {adapter: self._contents[adapter] for adapter in adapters}
        return Report(self._num_loads, changed, loaded, contents)


def can_follow(runner: Any) -> bool:
    """Whether a model runner loads adapters as vLLM's own do. Another platform's may not."""
    manager = getattr(runner, "lora_manager", None)
    if isinstance(manager, worker_manager.WorkerLoRAManager) and hasattr(runner, "pool"):
        return True
    logger.warning(
        "kvtide cannot see when %s loads a LoRA adapter. It drops an adapter's blocks at each call "
        "that loads it, but not if the worker reads new files by itself.",
        type(runner).__name__,
    )
    return False


def take_report(worker: Any) -> Report:
    """Runs in each worker, through `collective_rpc`."""
    loads: Loads = worker.model_runner.kvtide_loads
    return loads.take_report()


def read_contents(worker: Any) -> None:
    """Runs in each worker, through `collective_rpc`, before any adapter is loaded."""
    if loads := getattr(worker.model_runner, "kvtide_loads", None):
        loads.reads_contents = True


def _with_report(report: Report, output: ModelRunnerOutput) -> OutputWithReport:
    values = {field.name: getattr(output, field.name) for field in fields(output)}
    return OutputWithReport(**values, report=report)


def _digest(lora: LoRARequest, stamps: dict[str, object]) -> bytes | None:
    """A digest of the files that were loaded, if each folder still has its stamp from before."""
    digest = hashlib.sha256(bytes([lora.is_3d_lora_weight]))
    for folder, stamp in stamps.items():
        try:
            for path in filter(Path.is_file, sorted(Path(folder).glob("adapter_*"))):
                with path.open("rb") as file:
                    digest.update(bytes(path.relative_to(folder)))
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:
            return None
        if not stamp or _stamp(folder) != stamp:
            return None
    return digest.digest() if stamps else None


def _stamp(folder: str) -> list[tuple[object, ...]]:
    """What changes when an adapter's files are written or replaced, even with their mtime kept."""
    stamp: list[tuple[object, ...]] = []
    for file in sorted(Path(folder).glob("adapter_*")):
        try:
            stat = file.stat()
        except OSError:
            # vLLM's own load reports a file that it needs and cannot read.
            continue
        stamp.append((file.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamp
