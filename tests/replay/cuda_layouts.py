"""`make test-long`: replay's blocks beside those that vLLM plans for the same config on CUDA.

vLLM builds its own model on torch's meta device, with CUDA's attention backends, and groups the
layers itself. Only the GPU is faked.
"""

import json
from collections import Counter
from functools import partial

import pytest
import torch
from vllm.config import CacheConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, Platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backends
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import kv_cache_planning
from vllm.v1.worker import workspace

from kvtide.replay._hub import load_model
from kvtide.replay._sizing import Sizing
from support.model_configs import CONFIGS


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    def backend_for(_selected, attn_selector_config, num_heads=None):
        dense = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        name = "FLASHMLA_SPARSE" if attn_selector_config.use_sparse else dense
        return AttentionBackendEnum[name].get_path()

    patch = partial(monkeypatch.setattr, type(current_platform))
    patch("supported_dtypes", [torch.bfloat16])
    patch("get_attn_backend_cls", staticmethod(backend_for))
    patch("get_device_capability", staticmethod(lambda device_id=0: DeviceCapability(9, 0)))
    patch("num_compute_units", staticmethod(lambda device_id=0: 132))
    for name in ("check_and_update_config", "verify_quantization"):
        patch(name, staticmethod(lambda _: None))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("meta")))
    yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def planned_by_vllm(folder, dtype):
    """The bytes of a block, and the block size of each group."""
    arguments = {"skip_tokenizer_init": True, "max_model_len": 4096, "kv_cache_dtype": dtype}
    config = EngineArgs(model=str(folder), **arguments).create_engine_config()
    config.quant_config = None  # The weights' kernels need a GPU. The cache's type is set by now.
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.initialize_model_parallel()
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(config)
        Platform.update_block_size_for_backend(config)
        layers = {
            name: it
            for name, it in config.compilation_config.static_forward_context.items()
            if isinstance(it, AttentionLayerBase)
            and not getattr(it, "kv_sharing_target_layer_name", None)
        }
        caches = {name: it.get_kv_cache_config(config) for name, it in layers.items()}
        layouts = backends.get_supported_kv_cache_layouts(
            {it.get_attn_backend() for it in layers.values()}
        )
        backends.resolve_kv_cache_layout(config, [[it.name for it in layouts]], caches.values())
        groups = kv_cache_planning.get_kv_cache_groups(config, caches)
    block_bytes = kv_cache_planning._pool_bytes_per_block(config, groups)
    return block_bytes, Counter(group.block_size for group in groups)


def planned_by_replay(folder, dtype):
    geometry = Sizing(load_model(str(folder)), dtype, CacheConfig.DEFAULT_BLOCK_SIZE).geometry(1)
    return geometry.block_bytes, Counter(group.block_size for group in geometry.groups)


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_models_blocks_are_those_that_vllm_plans(name, dtype, hopper, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name].config))
    expected = planned_by_vllm(tmp_path, dtype)
    assert planned_by_replay(tmp_path, dtype) == expected
    if dtype == "auto":
        assert CONFIGS[name][1:] == expected
