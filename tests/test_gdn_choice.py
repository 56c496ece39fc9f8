"""When the Gated DeltaNet kernels are used, and the settings that the other engines lack."""

import random
from contextlib import contextmanager

import pytest
import torch
import triton.runtime.interpreter
from vllm import LLM, EngineArgs

import tiny_models
from kvtide import kernels
from kvtide.kernels import _check
from kvtide.vllm._gdn import choice
from oracle.connector import CheckedConnector, transfer_config
from reference_model import ReferenceModel, greedy_params

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_models.save_gated_delta_net(tmp_path_factory.mktemp("model"), key_heads=1))


@pytest.fixture(scope="module")
def expected(model):
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=200)
    return ReferenceModel(model, text, tolerance=1e-4)


@pytest.fixture
def messages(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    seen = []
    for level in ("info", "warning"):
        monkeypatch.setattr(choice.logger, level, lambda text, *it: seen.append(text % it))
    return seen


@pytest.fixture
def broken_kernel(monkeypatch):
    def recur(*operands):
        kernels.recur(*operands)
        operands[-1].mul_(1.01)

    monkeypatch.setattr(_check, "recur", recur)


def arguments(model, gdn, **options):
    return {
        "model": model,
        "skip_tokenizer_init": True,
        "max_model_len": 96,
        "max_num_seqs": 2,
        "num_gpu_blocks_override": 64,
        "speculative_config": dict(MTP),
        "additional_config": {
            "kv_cache_backend": "kvtide",
            "kv_cache_backend_config": {"gdn": gdn},
        },
        **options,
    }


@contextmanager
def running(*args, **options):
    llm = LLM(**arguments(*args, **options))
    try:
        yield llm, llm.llm_engine.engine_core.engine_core
    finally:
        llm.llm_engine.engine_core.shutdown()


def states_held(core):
    groups = core.scheduler.kv_cache_manager.layout.groups
    return {group.max_held for group in groups if group.kind != "full attention"}


def test_with_no_prefix_caching_a_request_has_one_state(model, expected, messages, monkeypatch):
    launches, launch = [], triton.runtime.interpreter.GridExecutor.__call__

    def counted(executor, *args, **kwargs):
        launches.append(executor.fn.__name__)
        return launch(executor, *args, **kwargs)

    with running(model, "kvtide", enable_prefix_caching=False) as (llm, core):
        assert states_held(core) == {1}
        assert "kvtide's kernels verify the drafts" in messages[0]
        engine, outputs = llm.llm_engine, []
        engine.add_request("a", {"prompt_token_ids": expected.prompt(0, 9)}, greedy_params(14))
        outputs += engine.step() + engine.step()
        engine.add_request("b", {"prompt_token_ids": expected.prompt(50, 20)}, greedy_params(6))
        monkeypatch.setattr(triton.runtime.interpreter.GridExecutor, "__call__", counted)
        outputs += engine.step()
        # That batch was mixed. Each of three layers took two launches for its drafts.
        assert [name for name in launches if name in ("_convolve", "_recur", "_commit")] == [
            *("_convolve", "_recur") * 3
        ]
        while engine.has_unfinished_requests():
            outputs += engine.step()
    first, second = (output for output in outputs if output.finished)
    expected.assert_output_agrees(first)
    expected.assert_output_agrees(second)


class IdleConnector(CheckedConnector):
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


def test_a_connector_finds_whole_states_after_every_step(model, expected, messages, monkeypatch):
    monkeypatch.setattr("oracle.connector.CheckedConnector", IdleConnector)
    options = {"kv_transfer_config": transfer_config("fail"), "async_scheduling": False}
    with running(model, "auto", **options) as (llm, core):
        engine, prompt = llm.llm_engine, expected.prompt(100, 27)
        runner = core.model_executor.driver_worker.model_runner
        layer = runner.model_state._layers[0]
        group = next(
            number
            for number, group in enumerate(core.scheduler.kv_cache_config.kv_cache_groups)
            if layer.prefix in group.layer_names
        )
        engine.add_request("a", {"prompt_token_ids": prompt}, greedy_params(16))
        lengths = []
        while not (outputs := engine.step()) or not outputs[0].finished:
            (request,) = core.scheduler.running
            lengths.append(request.num_computed_tokens)
            tokens = torch.tensor([request.all_token_ids[: lengths[-1]]])
            cache = expected._model(tokens, use_cache=True).past_key_values
            column = int(runner.model_state._mamba_state_idx_gpu.max())
            block = core.scheduler.kv_cache_manager.get_block_ids(request.request_id)[group][column]
            wanted = cache.layers[0].recurrent_states[0][0].mT
            torch.testing.assert_close(layer.states.matrices[block], wanted, atol=1e-4, rtol=0)
    assert torch.tensor(lengths).diff().max() > 1
    expected.assert_output_agrees(outputs[0])


@pytest.mark.usefixtures("broken_kernel")
def test_auto_falls_back_if_the_check_fails(model, expected, messages):
    with running(model, "auto") as (llm, core):
        assert states_held(core) == {6}
        (output,) = llm.generate([expected.prompt(0, 9)], greedy_params(8), use_tqdm=False)
    expected.assert_output_agrees(output)
    message = messages[0]
    assert "leaves Gated DeltaNet to vLLM's kernels" in message
    assert "an output differs from the reference" in message


@pytest.mark.usefixtures("broken_kernel", "messages")
def test_kvtide_refuses_to_start_if_the_check_fails(model):
    with pytest.raises(ValueError, match="cannot run its Gated DeltaNet kernels: they failed"):
        LLM(**arguments(model, "kvtide"))


def test_pipeline_parallelism_is_refused_before_the_weights_load(model):
    with pytest.raises(ValueError, match="under pipeline parallelism"):
        EngineArgs(**arguments(model, "kvtide", pipeline_parallel_size=2)).create_engine_config()


class Ranks:
    """An executor whose ranks give the answers that a test chooses."""

    def __init__(self, *reasons):
        self.answers = {"_has_layers": [True], "_examine": reasons, "_adopt": [0]}
        self.calls = []

    def collective_rpc(self, function):
        self.calls.append(function.__name__)
        return self.answers[function.__name__]


@pytest.mark.parametrize(
    ("options", "reasons", "is_cpu", "adopts"),
    [
        ({}, [None, None], True, True),
        ({}, [None, "the second rank failed"], True, False),
        ({"pipeline_parallel_size": 2}, [None, None], True, False),
        ({}, [None, None], False, False),
    ],
)
def test_auto_needs_every_rank_and_the_cpu(model, monkeypatch, options, reasons, is_cpu, adopts):
    config = EngineArgs(**arguments(model, "auto", **options)).create_engine_config()
    monkeypatch.setattr(choice._cpu, "is_requested", lambda: is_cpu)
    monkeypatch.setattr(choice.current_platform, "is_cuda", lambda: not is_cpu)
    ranks = Ranks(*reasons)
    choice._before_the_cache_is_planned(type("Engine", (), {"vllm_config": config}), ranks)
    assert ("_adopt" in ranks.calls) == adopts
