"""What vLLM switches on for a connector, with a host tier and in stock vLLM with none."""

import pickle
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from vllm.config import KVTransferConfig, MultiModalConfig, replace
from vllm.distributed.aux_output_connector import connector as routed_experts
from vllm.distributed.kv_transfer.kv_connector import utils
from vllm.renderers import online_renderer
from vllm.sampling_params import SamplingParams

from support.bare_scheduler import build_scheduler, engine_config
from support.oracle.host import with_host
from support.vllm_releases import needs_0_36


def what_clients_may_send(config):
    params = SamplingParams(extra_args={"kv_transfer_params": {"mrope_position_delta": -7}})
    media = config.model_config.multimodal_config = MultiModalConfig()
    config._resolve_mm_embedding_inputs()
    config.model_config.multimodal_config = None
    chat = SimpleNamespace(kv_transfer_params={"prompt_token_ids": [1, 2, 3]})
    renderer = MagicMock(config=config, model_config=config.model_config)
    transfer = config.kv_transfer_config
    return {
        "token ids": online_renderer._reused_prompt_token_ids(chat, renderer),
        "positions": utils.get_transferred_mrope_position_delta(config, params),
        "embeddings": (media.enable_mm_embeds, media.allow_missing_mm_embeddings),
        # The front ends are told these, the one in Rust too.
        "is a consumer": bool(transfer and transfer.is_kv_consumer),
        "is a producer": bool(transfer and transfer.is_kv_producer),
    }


@pytest.mark.parametrize("role", [None, "kv_producer", "kv_consumer"])
def test_the_tier_lets_clients_send_nothing_more(role):
    def config_of(backend, **settings):
        users = role and KVTransferConfig(kv_connector="NixlConnector", kv_role=role)
        return engine_config(backend, kv_transfer_config=users, **settings)

    stock = what_clients_may_send(config_of("default"))
    assert (stock["positions"] == -7) == (role == "kv_consumer")
    config = config_of("kvtide", **with_host(10))
    for copied in (config, replace(config), pickle.loads(pickle.dumps(config))):
        assert what_clients_may_send(copied) == stock


def test_attention_keeps_the_fast_paths_that_it_has_with_no_connector():
    assert not utils.kv_connector_may_load_foreign_kv(engine_config("kvtide", **with_host(10)))


@needs_0_36
def test_the_store_of_routed_experts_has_room_for_the_hosts_blocks():
    config = engine_config("kvtide", **with_host(100))
    cache = build_scheduler(config, 10).kv_cache_config
    assert routed_experts._cpu_tier_tokens(config, cache, 16) == 100 * 16


def test_frees_are_deferred_as_for_any_connector_that_loads():
    config = engine_config("kvtide", **with_host(10), async_scheduling=True)
    assert build_scheduler(config, 10).defer_block_free
