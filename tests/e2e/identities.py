"""Real engines, each in a new process: which of them may hit each other's blocks on disk."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from kvtide.verify import _tiny

MTP = {"method": "mtp", "num_speculative_tokens": 2}


def identity(folder, **arguments):
    """An engine's identity with the first block's hash, which must repeat too."""
    command = [sys.executable, __file__, str(folder), json.dumps(arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("identity "))
    return line


def copy_with_one_other_value(folder, copy, part_of_name):
    shutil.copytree(folder, copy)
    weights = load_file(file := copy / "model.safetensors")
    next(tensor for name, tensor in weights.items() if part_of_name in name).view(-1)[-1] += 1
    save_file(weights, file, {"format": "pt"})
    return copy


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = _tiny.save_dense(tmp_path_factory.mktemp("dense"), head_dim=16)
    return folder, identity(folder)


def test_a_restart_from_another_path_with_another_pool_is_the_same(dense, tmp_path):
    folder, first = dense
    copy = shutil.copytree(folder, tmp_path / "copy")
    sizes = {"num_gpu_blocks_override": 40, "max_num_seqs": 3, "max_num_batched_tokens": 96}
    assert identity(copy, served_model_name="other", seed=5, **sizes) == first


@pytest.mark.parametrize(
    "arguments",
    [
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"dtype": "bfloat16"},
        {"block_size": 32},
    ],
    ids=["rope", "config", "dtype", "block"],
)
def test_other_settings_are_another(dense, arguments):
    folder, first = dense
    assert identity(folder, **arguments).split()[1] != first.split()[1]


def test_a_hybrid_repeats_and_its_drafter_counts(tmp_path):
    from support import tiny_models

    folder = tiny_models.save_gated_delta_net(tmp_path / "hybrid")
    first = identity(folder, speculative_config=MTP)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert identity(copy, speculative_config=MTP, num_gpu_blocks_override=40) == first
    other = copy_with_one_other_value(folder, tmp_path / "other", "mtp.fc")
    assert identity(other, speculative_config=MTP) != first


def main(folder, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams
    from vllm.v1.request import Request

    from kvtide.vllm import _install

    _install._has_disk_tier = lambda scheduler: True
    defaults = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64}
    options = {"host": "8MiB"}
    llm = LLM(
        folder,
        additional_config={"kv_cache_backend": "kvtide", "kv_cache_backend_config": options},
        skip_tokenizer_init=True,
        **defaults | {"num_gpu_blocks_override": 64} | arguments,
    )
    engine = llm.llm_engine.engine_core.engine_core
    request = Request("", [1] * 50, SamplingParams(), None)
    digest = engine.scheduler.kv_cache_manager.identity.of(None)
    print("identity", digest.hex(), engine.request_block_hasher(request)[0].hex())
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
