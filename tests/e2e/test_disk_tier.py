"""A tiny hybrid whose prefixes come back from a real disk in a new engine, against transformers."""

import random
import time

from vllm import LLM

from support import tiny_models
from support.reference_model import ReferenceModel, greedy_params


def test_a_conversation_goes_on_in_a_new_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    model = str(tiny_models.save_gated_delta_net(tmp_path / "model"))
    text = random.Random(0).choices(range(tiny_models.VOCABULARY), k=2000)
    reference = ReferenceModel(model, text, tolerance=1e-4)
    options = {"host": "4MiB", "disk": "16MiB", "disk_path": str(tmp_path / "disk")}
    settings = {"max_model_len": 448, "num_gpu_blocks_override": 64, "prefix_match_unit": 8}
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}

    def take_a_turn(prompt):
        llm = LLM(model, additional_config=chosen, skip_tokenizer_init=True, **settings)
        client = llm.llm_engine.engine_core
        try:
            (output,) = llm.generate([prompt], greedy_params(2), use_tqdm=False)
            # An engine in its caller's process steps only when it is asked to.
            while client.engine_core.scheduler.has_requests() or client.engine_core.batch_queue:
                client.get_output()
                time.sleep(0.001)
        finally:
            client.shutdown()
        reference.assert_output_agrees(output)
        return output.num_cached_tokens

    assert take_a_turn(reference.prompt(0, 403)) == 0
    assert take_a_turn(reference.prompt(0, 430)) == 400
