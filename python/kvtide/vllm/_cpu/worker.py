"""vLLM's CPU worker, with a modest default pool and sampling that suits the interpreter."""

# First, because importing it patches torch for the other worker modules.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

from typing import Any

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, sampler

_DEFAULT_KV_BYTES = 1 << 30


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        vars(sampler)["gumbel_sample"] = _sample
        # The interpreter cannot run the top-k kernel. This selects vLLM's torch version.
        vars(topk_topp_sampler)["HAS_TRITON"] = False
        super().init_device()  # type: ignore[no-untyped-call]

    def determine_available_memory(self) -> int:
        """Unless told otherwise, take 1 GiB or two longest requests, not most of the machine."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            layers = self.get_kv_cache_layer_configs().values()
            longest = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
            return max(_DEFAULT_KV_BYTES, 2 * longest)
        return super().determine_available_memory()


def _sample(
    logits: torch.Tensor, rows: torch.Tensor, temperature: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The interpreted kernel takes a tenth of a second a token, so skip it when all is greedy."""
    if temperature[rows.long()].any():
        return gumbel.gumbel_sample(logits, rows, temperature, *args, **kwargs)
    return logits.argmax(dim=-1)
