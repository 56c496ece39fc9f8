"""`make test-long`: real engines, and which of them may hit each other's blocks on disk."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
from safetensors.torch import load_file, save_file
from vllm import LLM

from kvtide.verify import _tiny
from support import tiny_models

MTP = {"method": "mtp", "num_speculative_tokens": 2}


def identity(folder, **arguments):
    """Each engine has a process of its own, which is forked to save vLLM's import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(start_and_ask, folder, arguments).result(timeout=900)


def start_and_ask(folder, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    options = {"host": "8MiB", "disk": "8MiB", "disk_path": f"{folder}-disk"}
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 64}
    llm = LLM(
        str(folder),
        additional_config={"kv_cache_backend": "kvtide", "kv_cache_backend_config": options},
        skip_tokenizer_init=True,
        max_model_len=64,
        **sizes | arguments,
    )
    engine = llm.llm_engine.engine_core.engine_core
    return engine.scheduler.kv_cache_manager.identity.of(None).hex()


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
        {"block_size": 32},
    ],
    ids=["rope", "block"],
)
def test_other_settings_are_another(dense, arguments):
    folder, first = dense
    assert identity(folder, **arguments) != first


def test_a_hybrid_repeats_and_its_drafter_counts(tmp_path):
    folder = tiny_models.save_gated_delta_net(tmp_path / "hybrid")
    first = identity(folder, speculative_config=MTP)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert identity(copy, speculative_config=MTP, num_gpu_blocks_override=40) == first
    other = copy_with_one_other_value(folder, tmp_path / "other", "mtp.fc")
    assert identity(other, speculative_config=MTP) != first
