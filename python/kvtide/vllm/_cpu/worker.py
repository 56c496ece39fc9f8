"""vLLM's CPU worker, with a modest default pool and stand-ins that suit the interpreter."""

# First, because importing it patches torch for the other worker modules.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.sample import sampler

from kvtide.vllm._cpu import interpreter, offloading
from kvtide.vllm._cpu.gdn import TorchGatedDeltaNet

_DEFAULT_KV_BYTES = 1 << 30


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        interpreter.hasten()
        offloading.install()
        vars(sampler)["gumbel_sample"] = _sample
        # Top-k runs in torch: the interpreter cannot run its kernel, and the wheel lacks the CPU's.
        vars(topk_topp_sampler).update(
            HAS_TRITON=False, apply_top_k_top_p_cpu=topk_topp_sampler.apply_top_k_top_p_pytorch
        )
        # The interpreter runs a state copy's tiles one after another, so one is quickest.
        vars(mamba_utils)["_TEMPORAL_TILES"] = 1
        op_registry_oot["QwenGatedDeltaNetAttention"] = TorchGatedDeltaNet
        super().init_device()  # type: ignore[no-untyped-call]

    def determine_available_memory(self) -> int:
        """Unless told otherwise, take 1 GiB or two longest requests, not most of the machine."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            layers = self.get_kv_cache_layer_configs().values()
            longest = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
            return max(_DEFAULT_KV_BYTES, 2 * longest)
        return super().determine_available_memory()

    def sleep(self, level: int = 1) -> None:
        """Releases an extensible KV cache as a GPU's worker does. The weights stay in place."""
        if cache := getattr(self.model_runner, "extensible_kv_cache", None):
            cache.release_physical()
        else:
            super().sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        if not (cache := getattr(self.model_runner, "extensible_kv_cache", None)):
            super().wake_up(tags)
        elif tags is None or "kv_cache" in tags:
            cache.recommit()


def _sample(
    logits: torch.Tensor,
    requests: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    **_unused_by_this_caller: object,
) -> torch.Tensor:
    """Stands in for a kernel that takes seconds a token when interpreted.

    The logits come already scaled. A draw depends only on its request's seed and its position.
    """
    tokens = logits.argmax(dim=-1)
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and temperatures[request] > 0:
            draw = hash((int(seeds[request]), int(positions[row])))
            generator = torch.Generator().manual_seed(draw)
            tokens[row] = torch.multinomial(logits[row].softmax(dim=-1), 1, generator=generator)
    return tokens
