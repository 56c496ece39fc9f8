"""What an operator reads in the log when a client's hint is not taken as it was sent."""

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvtide.vllm._cache import hints
from kvtide.vllm._cache.hints import ClientHint, Rejected, read_hint
from support.bare_scheduler import new_request
from support.oracle.engine import CheckedEngine

KEYS = "Choose from: kvtide_ttl_s, kvtide_release, kvtide_prefix_tokens"


@pytest.fixture(autouse=True)
def _nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(hints, "_warnings", set())


def read(xargs=None, action=None, payload=None):
    actions = [KvHintAction(action_id="a", action_type=action, action_version="1", payload=payload)]
    envelope = action and KvHintsEnvelope(protocol_version="0.1", message_id="m", actions=actions)
    return read_hint(new_request("", [1] * 20, 1, None, xargs, kv_hints=envelope))


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"xargs": {"kvtide_ttl": 60}}, f"'kvtide_ttl' (did you mean kvtide_ttl_s?). {KEYS}"),
        ({"xargs": {"kvtide.ttl_s": 60}}, "'kvtide.ttl_s' (did you mean kvtide_ttl_s?)"),
        ({"xargs": {"KVTIDE-TTL_S": 60}}, "'KVTIDE-TTL_S' (did you mean kvtide_ttl_s?)"),
        ({"xargs": {"kvtid_ttl_s": 60}}, "'kvtid_ttl_s' (did you mean kvtide_ttl_s?)"),
        ({"xargs": {"KVTIDE_\x1b[2J" + "x" * 999: 1}}, rf"'KVTIDE_\x1b[2J{'x' * 29}'. {KEYS}"),
        ({"action": "kvtide.retain", "payload": {"ttl": 9}}, "'ttl' (did you mean ttl_s?)"),
        ({"action": "kvtide.pin", "payload": {}}, "Choose from: kvtide.retain, kvtide.release"),
    ],
)
def test_a_misspelt_hint_is_logged_with_its_key_and_the_real_ones(sent, message, vllm_log):
    assert isinstance(read(**sent), Rejected)
    assert message in vllm_log.text


def test_a_ttl_over_the_limit_is_cut_and_logged_once(vllm_log):
    assert read({"kvtide_ttl_s": 3600}) == ClientHint(3600)
    assert "cuts" not in vllm_log.text
    assert read({"kvtide_ttl_s": 3601}) == read({"kvtide_ttl_s": 1e9}) == ClientHint(3600)
    assert vllm_log.text.count("cuts a cache hint's ttl_s to the limit of 3600 seconds") == 1


def test_a_client_cannot_fill_the_log_with_wrong_keys(vllm_log):
    for number in range(200):
        assert isinstance(read({f"kvtide_{number}": 1}), Rejected)
    assert vllm_log.text.count("kvtide ignores") == 64
    assert vllm_log.text.count("No more hints will be logged") == 1


@pytest.mark.parametrize(("eviction", "outcome"), [("adaptive", "accepted"), ("lru", "ignored")])
def test_each_requests_hint_is_counted_once(eviction, outcome):
    chosen = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"eviction": eviction}}
    engine = CheckedEngine("kvtide", 20, max_model_len=64, additional_config=chosen)
    for xargs in (None, {"kvtide_ttl_s": 5}, {"kvtide_release": 1}, {"kvtide_ttl": 5}):
        engine.serve([1] * 20, xargs=xargs)
    assert +engine.manager.num_hints == {outcome: 2, "rejected": 1}
