"""Two real engines: one stores a prefix through vLLM's connector, and the other loads it."""

from contextlib import contextmanager

import pytest
import zmq
from vllm import LLM
from vllm.config import KVEventsConfig, KVTransferConfig

from support.oracle.router import Router, cached_prefixes
from support.reference_model import ReferenceModel, greedy_params
from support.tiny_models import VOCABULARY, save_dense

TEXT = [(7 * index + index // 5) % VOCABULARY for index in range(400)]


class Subscriber(Router):
    def __init__(self):
        super().__init__(hash_block_size=16)
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe(b"")
        port = self.socket.bind_to_random_port("tcp://127.0.0.1")
        endpoint = f"tcp://127.0.0.1:{port}"
        self.config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)

    def listen_until(self, condition, seconds=30):
        while not condition() and self.socket.poll(1000 * seconds):
            self.receive(self.socket.recv_multipart()[-1])
        return condition()


@contextmanager
def engine(model, store, **settings):
    transfer = KVTransferConfig(
        kv_connector="ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(store)},
    )
    llm = LLM(
        str(model),
        skip_tokenizer_init=True,
        additional_config={"kv_cache_backend": "kvtide"},
        kv_transfer_config=transfer,
        max_model_len=128,
        num_gpu_blocks_override=12,
        max_num_seqs=2,
        **settings,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
        yield save_dense(tmp_path_factory.mktemp("model"))


def test_a_second_engine_loads_what_the_first_stored_and_a_subscriber_follows(model, tmp_path):
    reference, subscriber = ReferenceModel(model, TEXT), Subscriber()

    def cached_tokens(llm, start):
        prompt = {"prompt_token_ids": reference.prompt(start, 70)}
        (output,) = llm.generate(prompt, greedy_params(4), use_tqdm=False)
        reference.assert_output_agrees(output)
        return output.num_cached_tokens

    with engine(model, tmp_path) as first:
        assert cached_tokens(first, 0) == 0

    with subscriber.socket, engine(model, tmp_path, kv_events_config=subscriber.config) as second:
        manager = second.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
        # ZeroMQ drops what is sent before it has connected.
        has_heard = subscriber.seen.total
        resets = (second.reset_prefix_cache() for _ in range(30))
        assert any(subscriber.listen_until(has_heard, seconds=1) for _ in resets)

        assert [cached_tokens(second, start) for start in (0, 1, 2, 3)] == [64, 0, 0, 0]
        assert subscriber.listen_until(lambda: subscriber.index == cached_prefixes(manager))
        assert min(subscriber.seen["BlockRemoved"], subscriber.seen["rehashed"]) > 0
        assert second.reset_prefix_cache()
        assert subscriber.listen_until(lambda: not subscriber.index)
