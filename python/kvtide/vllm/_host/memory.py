"""Whether a worker's host can give the tier its memory."""

from pathlib import Path

import psutil  # type: ignore[import-untyped]
from vllm.config import VllmConfig
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

from kvtide._sizes import format_size
from kvtide.vllm._host.config import bytes_per_worker

# For cgroups v2 and v1, the file of statistics and its entries that cannot be reclaimed.
_UNRECLAIMABLE = {
    Path("/sys/fs/cgroup/memory.stat"): ("anon", "shmem"),
    Path("/sys/fs/cgroup/memory/memory.stat"): ("total_rss", "total_shmem"),
}


def require_memory(config: VllmConfig) -> None:
    """Refuses a tier that does not fit, before the model loads. Later it would be an OOM kill."""
    parallel = config.parallel_config
    num_here = parallel.local_world_size
    # Under Ray, `local_world_size` counts every host's workers. The assigned GPUs are this host's.
    if gpus := parallel.assigned_physical_gpu_ids:
        num_here = min(num_here, len(gpus))
    needed = bytes_per_worker(config) * num_here
    memory = psutil.virtual_memory()
    limits = {"this host": (memory.available, memory.total)}
    if (limit := get_cgroup_memory_limit()) is not None:
        limits["this cgroup"] = (max(limit - _used_by_cgroup(), 0), limit)
    for place, (available, total) in limits.items():
        if needed > available:
            raise ValueError(
                f'kvtide\'s "host" needs {format_size(needed)} here, but {place} has only '
                f'{format_size(available)} available of {format_size(total)}. Lower "host".'
            )


def _used_by_cgroup() -> int:
    """The cgroup's own figure would count its page cache, which a model's files can fill."""
    for file, names in _UNRECLAIMABLE.items():
        if file.exists():
            entries = (line.split() for line in file.read_text().splitlines())
            return sum(int(value) for name, value in entries if name in names)
    return 0
