"""vLLM's CPU platform, less the compiled kernels that the CUDA wheel lacks."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM imports this module while it is still importing itself, so other imports must wait.


class TorchCpuPlatform(CpuPlatform):
    # Ray places workers only by accelerator, and `ray start --num-gpus` needs no real one.
    ray_device_key = "GPU"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # What `--dtype auto` gives. Triton's interpreter is silently wrong in bfloat16.
        return [torch.float32]

    def is_sleep_mode_available(self) -> bool:
        """So that a GPU's command line runs here. Only elastic KV memory is freed."""
        return True

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        """vLLM would want a NUMA node for each data-parallel rank, but nothing here is bound."""
        from vllm.utils.cpu_resource_utils import get_memory_affinity

        return get_memory_affinity()[0]

    @classmethod
    def import_kernels(cls) -> None:
        # The worker calls this to bind itself to a NUMA node.
        vars(torch.ops._C)["init_cpu_memory_env"] = lambda nodes: None
        # These activations look their kernels up as they are built, and then run in torch.
        vars(torch.ops._C).update(dict.fromkeys(("gelu_new", "gelu_fast", "gelu_quick")))

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """vLLM's overrides tune for a compiler, and here nothing is compiled."""

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from kvtide.vllm._cpu.attention import TorchAttentionBackend

        settings = attn_selector_config._asdict()
        if reasons := TorchAttentionBackend.validate_configuration(
            device_capability=None,  # type: ignore[arg-type]
            **settings,
        ):
            raise ValueError(
                f"KVTIDE_CPU=1 cannot run this model's attention: {'; '.join(reasons)}. "
                "Use a GPU, or a decoder with full or sliding-window attention."
            )
        return ".".join(TorchAttentionBackend.full_cls_name())

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops[:] = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "kvtide.vllm._cpu.worker.TorchCpuWorker"
        # vLLM's CPU platform overrides both. Keep what a GPU would run.
        as_on_gpu = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = as_on_gpu
