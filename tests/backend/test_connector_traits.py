"""What kvtide concludes from a user's connectors."""

import pytest
from vllm.config import KVTransferConfig

from kvtide.vllm._connectors import describe_connectors
from support.bare_scheduler import BLOCK_BYTES, build_scheduler, engine_config
from support.oracle.host import with_host
from support.vllm_releases import needs_0_36


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def described(fields, **settings):
    cache = build_scheduler(config := engine_config("kvtide", **settings), 64).kv_cache_config
    if fields is not None:
        config.kv_transfer_config = KVTransferConfig(**fields)
    return describe_connectors(config, cache)


SIZE = {"cpu_bytes_to_use": 200 * BLOCK_BYTES}
OFFLOADING, NIXL = connector("OffloadingConnector", **SIZE), connector("NixlConnector")
UNKNOWN = connector("CheckedConnector") | {"kv_connector_module_path": "support.oracle.connector"}


@pytest.mark.parametrize(
    ("fields", "given_back", "has_dedup", "has_moves"),
    [
        (OFFLOADING, 200, True, True),
        (connector("OffloadingConnector", access_mode="write", **SIZE), 0, True, True),
        (connector("OffloadingConnector", secondary_tiers=[{}], **SIZE), None, True, True),
        (connector("SimpleCPUOffloadConnector", **SIZE), 200, True, True),
        (connector("SimpleCPUOffloadConnector", num_cpu_blocks=9), 9, True, True),
        (NIXL, 0, True, False),
        (connector("NixlConnector", transfer_mode="push"), 0, True, False),
        (connector("NixlConnector", bidirectional_kv_xfer=True), None, True, False),
        pytest.param(NIXL | {"enable_kv_checksum": True}, 0, False, False, marks=needs_0_36),
        (connector("MooncakeConnector"), 0, True, False),
        (connector("MooncakeConnector", transfer_mode="layerwise"), 0, False, False),
        (connector("MooncakeStoreConnector"), None, True, False),
        (connector("ExampleConnector"), None, False, False),
        (UNKNOWN, None, False, False),
        (connector("MultiConnector", connectors=[NIXL, OFFLOADING]), 200, True, False),
        (connector("MultiConnector", connectors=[OFFLOADING, UNKNOWN]), None, False, False),
    ],
)
def test_each_feature_follows_from_what_the_connector_does(
    fields, given_back, has_dedup, has_moves
):
    found = described(fields)
    assert found.num_blocks_given_back == given_back
    assert (found.why_no_dedup is None, found.why_no_moves is None) == (has_dedup, has_moves)


def test_the_host_tier_is_no_connector_of_the_users():
    assert described(None, **with_host(10)) == described(None) == ((), 0, None, None, None, None)
