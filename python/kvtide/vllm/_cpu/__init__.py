"""`KVTIDE_CPU=1`: real models with no GPU, through vLLM's ordinary CUDA wheel.

vLLM's own model runner and block tables run, with its Triton kernels interpreted, and attention
and Gated DeltaNet in plain torch. This is for trying kvtide and for testing it, not for serving.
"""

import os

_REQUIRED_ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    # vLLM accepts a Triton with no driver only when devices are hidden on purpose.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def is_requested() -> bool:
    return os.environ.get("KVTIDE_CPU", "").strip().lower() in ("1", "true", "yes", "on")


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not is_requested():
        return None
    os.environ.update(_REQUIRED_ENVIRONMENT)
    return "kvtide.vllm._cpu.platform.TorchCpuPlatform"
