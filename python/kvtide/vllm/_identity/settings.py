"""The settings that a block's bytes can depend on, as plain values that repeat from start to start.

Left out are where things are (paths, names, addresses, the data-parallel rank), how much there is
(the pool, batches, adapters' slots), and what acts only on logits.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, get_non_weight_snapshot_path

import kvtide
from kvtide.vllm._connectors import users_connectors
from kvtide.vllm._identity.weights import UnknownWeightsError
from kvtide.vllm._options import others_settings

_SECTIONS = (
    "model_config cache_config attention_config mamba_config kernel_config lora_config "
    "speculative_config diffusion_config num_hash_lookahead_tokens"
)
# Most of `parallel_config` is addresses and time-outs, so this lists what counts.
_PARALLEL = (
    "tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size data_parallel_size "
    "decode_context_parallel_size cp_kv_cache_interleave_size dcp_kv_cache_interleave_size "
    "enable_expert_parallel expert_placement_strategy all2all_backend worker_cls"
)
# The fields that are left out, by the name of their class.
_LEFT_OUT = {
    # The overrides have been applied to `hf_config`.
    "ModelConfig": """
        model model_weights hf_config_path served_model_name revision code_revision hf_token
        config_format hf_overrides tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init
        allowed_local_media_path allowed_media_domains renderer_num_workers seed generation_config
        override_generation_config max_logprobs logprobs_mode logits_processors enforce_eager
        enable_sleep_mode enable_cumem_allocator max_model_len spec_target_max_model_len
        """,
    "CacheConfig": """
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override num_gpu_blocks
        num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency kv_offloading_size
        kv_offloading_backend enable_extensible_kv_cache _extensible_kv_cache_resolved
        user_specified_block_size prefix_cache_retention_interval
        """,
    "MultiModalConfig": """
        mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        mm_shm_cache_buffer_name mm_tensor_ipc mm_ipc_gpu_memory_gb skip_mm_profiling
        """,
    "SpeculativeConfig": """
        model revision code_revision max_model_len target_model_config target_parallel_config
        draft_parallel_config draft_load_config
        """,
    "LoRAConfig": "max_loras max_cpu_loras default_mm_loras",
    "KVCacheTensor": "size offset layer_stride",
}
_PLACES = re.compile(r"_DP_|_(PORT|HOST|IP|ADDR|PATH|DIR|ROOT|ID)$|TIMEOUT|_RAY_|BIND|INSECURE")
_PROCESSOR_FILES = "preprocessor_config processor_config video_preprocessor_config"


def of_engine(config: VllmConfig) -> dict[str, object]:
    parallel = config.parallel_config
    return {
        **{name: plain(getattr(config, name, None)) for name in _SECTIONS.split()},
        **{name: plain(getattr(parallel, name, None)) for name in _PARALLEL.split()},
        "processor": _processor_files(config.model_config),
        # Models and plugins read their own switches from here.
        "additional_config": plain(others_settings(config.additional_config)),
        # A connector is handed the KV memory, and can ask for a layout of its own.
        "connectors": sorted(connector.name for connector in users_connectors(config)),
        # With the algorithm, this decides the hash that every chain starts from.
        "hash seed": os.environ.get("PYTHONHASHSEED"),
    }


def of_worker(worker: Any) -> dict[str, object]:
    cache = worker.model_runner.kv_cache_config
    layers = worker.vllm_config.compilation_config.static_forward_context
    device, variables = worker.device, envs.compile_factors().items()
    return {
        "versions": [str(package.__version__) for package in (kvtide, vllm, torch, transformers)],
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "variables": {k: plain(v) for k, v in variables if k in os.environ and not _is_place(k)},
        "remote code": _remote_code(worker.vllm_config.model_config),
        "groups": plain(cache.kv_cache_groups),
        "tensors": plain(cache.kv_cache_tensors),
        # Each backend has its own order of a page's bytes.
        "backends": {
            name: plain(layer.get_attn_backend())
            for name, layer in layers.items()
            if hasattr(layer, "get_attn_backend")
        },
    }


def plain(value: Any) -> object:
    """A value as JSON has them. One of an unknown kind stands as its `repr`.

    If that has an address in it, each start has an identity of its own, which is safe.
    """
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, transformers.PreTrainedConfig):
        return plain(value.to_dict())
    if dataclasses.is_dataclass(value):
        return _fields_of(value)
    if isinstance(value, Mapping):
        places = ("_name_or_path", "_commit_hash")
        return {str(key): plain(item) for key, item in value.items() if key not in places}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=repr)
    return list(map(plain, value)) if isinstance(value, list | tuple) else repr(value)


def _fields_of(config: Any) -> dict[str, object]:
    kind = type(config).__name__
    names = {field.name for field in dataclasses.fields(config)}
    names -= set(_LEFT_OUT.get(kind, "").split())
    if isinstance(config, ModelConfig):
        # LongRoPE chooses its factors by the length. This one has not been fitted to the pool.
        names.add("original_max_model_len")
    return {"class": kind} | {name: plain(getattr(config, name, None)) for name in names}


def _is_place(variable: str) -> bool:
    return _PLACES.search(variable) is not None


def _processor_files(model: ModelConfig) -> list[object]:
    """An image's hash names its bytes, and these files say how it is scaled and cut."""
    names = _PROCESSOR_FILES.split() if model.is_multimodal_model else []
    return [get_hf_file_to_dict(f"{name}.json", model.model, model.revision) for name in names]


def _remote_code(model: ModelConfig) -> dict[str, str]:
    """A digest of each of a model's own Python files. Its layers and its processor may use any."""
    revision = model.code_revision or model.revision
    return _python_files(model.model, revision) if model.trust_remote_code else {}


# What an engine has imported stays as it was, even if its file is edited later.
@functools.cache
def _python_files(model: str, revision: str | None) -> dict[str, str]:
    folder = Path(get_non_weight_snapshot_path(model, revision))
    if not folder.is_dir():
        raise UnknownWeightsError(
            "the model's remote code cannot be fetched. Serve the model from a local folder"
        )
    return {
        str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in folder.rglob("*.py")
    }
