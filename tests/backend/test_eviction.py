"""What adaptive eviction keeps, what hints do, and why tokens were missed."""

import time

import pytest
from vllm.config import KVTransferConfig
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import RequestStatus

from kvtide.vllm._cache.hints import ClientHint, hint_of
from support.bare_scheduler import BLOCK_BYTES, new_request, stock_hasher
from support.oracle import transfers
from support.oracle.elastic import Device, Neighbour
from support.oracle.engine import CheckedEngine
from support.oracle.models import hybrid

DENSELY = {"prefix_cache_retention_interval": None}
KEEP = {"kvtide_ttl_s": 60}
RELEASE = {"kvtide_release": 1}


def engine_for(usable_blocks, groups=None, eviction="adaptive", **settings):
    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"eviction": eviction}}
    return CheckedEngine("kvtide", usable_blocks + 1, groups, additional_config=options, **settings)


def text(index, num_tokens):
    return [index] * num_tokens


def cached(engine, prompt):
    """What the prompt and one more token would hit. Changes nothing."""
    probe = new_request("probe", [*prompt, 0], 1, stock_hasher(16))
    return engine.manager.get_num_cached_tokens(probe)


def flood(engine, count, num_tokens=64, first=1000, **fields):
    for index in range(first, first + count):
        engine.serve(text(index, num_tokens), **fields)
    engine.manager.check_integrity()


def envelope(action, payload, version="1.0"):
    return KvHintsEnvelope("0.1", "message", [KvHintAction("action", action, version, payload)])


@pytest.fixture
def skip_seconds(monkeypatch):
    def skip(seconds):
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)

    return skip


# With no hints


@pytest.mark.parametrize(("eviction", "kept"), [("adaptive", 64), ("lru", 0)])
@pytest.mark.parametrize("groups", [None, hybrid(16)], ids=["dense", "hybrid"])
def test_a_burst_of_one_off_prompts_spares_what_was_reused(groups, eviction, kept):
    engine = engine_for(64, groups, eviction)
    for index in [1, 2, 3, 4] * 2:
        engine.serve(text(index, 65))
    flood(engine, 160)
    assert [cached(engine, text(index, 64)) for index in (1, 2, 3, 4)] == [kept] * 4


@pytest.mark.parametrize(("num_offloaded", "kept"), [(20, 64), (500, 0)])
def test_beside_a_larger_offloading_connector_only_a_pin_outlasts_lrus_order(num_offloaded, kept):
    extra = {"kv_connector_extra_config": {"cpu_bytes_to_use": num_offloaded * BLOCK_BYTES}}
    connector = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both", **extra)
    transfers.Offloading(engine := engine_for(64, kv_transfer_config=connector))
    for index in [1, 2, 3] * 2:
        engine.serve(text(index, 65))
    engine.serve(text(4, 65), xargs=KEEP)
    flood(engine, 40)
    assert [cached(engine, text(index, 64)) for index in (1, 2, 3, 4)] == [kept] * 3 + [64]


def with_a_request_waiting_for_the_older_prefix(eviction="adaptive", answer=33, groups=None):
    engine = engine_for(10 if groups is None else 15, groups, eviction, max_num_seqs=1)
    engine.serve(text(1, 64))
    engine.serve(text(2, 64))
    engine.add("running", text(3, 32), answer)
    engine.step()
    engine.add("waiting", text(1, 65), 1)
    return engine


@pytest.mark.parametrize(("eviction", "hit"), [("adaptive", 64), ("lru", 32)])
def test_what_a_waiting_request_will_hit_is_spared(eviction, hit):
    engine = with_a_request_waiting_for_the_older_prefix(eviction)
    assert engine.num_held_blocks == 2
    assert engine.manager.prefix_cache_stats.queries == 0
    engine.drain()
    assert engine.admitted_at["waiting"] == [hit]


def test_so_is_its_state():
    engine = with_a_request_waiting_for_the_older_prefix(groups=hybrid(16))
    engine.drain()
    assert engine.admitted_at["waiting"] == [64]


def test_that_gives_way_tail_first_when_nothing_else_is_left():
    engine = with_a_request_waiting_for_the_older_prefix(answer=97)
    running = engine.scheduler.requests["running"]
    engine.drain()
    assert (running.num_preemptions, engine.admitted_at["waiting"]) == (0, [32])


def test_an_aborted_request_is_waited_for_no_longer():
    engine = with_a_request_waiting_for_the_older_prefix()
    engine.scheduler.finish_requests("waiting", RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert (cached(engine, text(1, 64)), cached(engine, text(2, 64))) == (32, 64)


def test_a_hit_that_is_computed_while_its_request_waits_is_spared_too():
    engine = engine_for(10, max_num_seqs=1)
    for name, prompt in enumerate([text(1, 64), text(2, 64), text(3, 64), text(1, 65)]):
        engine.add(str(name), prompt, 1, priority=9 if name == 0 else 0)
    engine.drain()
    assert engine.admitted_at["3"] == [64]


def test_a_hit_refreshes_only_the_state_that_it_restored():
    engine = engine_for(16, hybrid(16), max_num_batched_tokens=16, max_num_seqs=4, **DENSELY)
    for length in (48, 49):
        for index in (1, 2):
            engine.serve(text(index, length))
    before = engine.manager.num_evicted
    engine.add("pressing", text(3, 96), 1)
    while engine.manager.num_evicted < before + 3:
        engine.step()
    assert [cached(engine, text(index, 48)) for index in (1, 2)] == [48, 48]
    assert sum(cached(engine, text(index, 32)) > 0 for index in (1, 2)) <= 1


def test_attention_that_no_state_can_serve_goes_first():
    engine = engine_for(16, hybrid(16), max_num_batched_tokens=32, max_num_seqs=4)
    engine.serve(text(1, 64))
    engine.add("aborted", text(2, 160), 1)
    for _ in range(3):
        engine.step()
    engine.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    for end in (96, 64, 32):
        probe = new_request("probe", text(2, end + 1), 1, stock_hasher(16))
        _, states = engine.manager.get_computed_blocks(probe)[0].get_block_ids()
        engine.manager.evict_blocks(states[-1:])
    engine.serve(text(3, 128))
    assert engine.manager.num_evicted >= 4
    assert cached(engine, text(1, 64)) == 64


def test_a_shared_start_outlives_all_that_follows_it():
    engine = engine_for(24)
    engine.serve(text(1, 64) + text(2, 64))
    engine.serve(text(1, 65), priority=1000)
    flood(engine, 12, priority=10)
    assert cached(engine, text(1, 64) + text(2, 64)) == 128


# Hints


@pytest.mark.parametrize(
    ("valuable", "others", "hit"),
    [
        ({}, {"priority": 10}, 256),
        ({"priority": -1}, {}, 256),
        ({"xargs": KEEP}, {}, 256),
        ({"kv_hints": envelope("kvtide.retain", {"ttl_s": 60})}, {}, 256),
        ({}, {}, 0),
    ],
    ids=["over low priority", "high priority", "vllm_xargs", "kv_hints", "no hint"],
)
def test_valuable_context_outlasts_the_rest(valuable, others, hit):
    engine = engine_for(512)
    flood(engine, 8, 256, first=1, **valuable)
    flood(engine, 32, 256, **others)
    assert [cached(engine, text(index, 256)) for index in range(1, 9)] == [hit] * 8


def test_after_its_keep_a_prefix_is_evicted_like_any_other(skip_seconds):
    engine = engine_for(512)
    flood(engine, 8, 256, first=1, xargs=KEEP)
    flood(engine, 32, 256)
    skip_seconds(60)
    flood(engine, 40, 256, first=2000)
    assert not any(cached(engine, text(index, 256)) for index in range(1, 9))


@pytest.mark.parametrize("groups", [None, hybrid(16)], ids=["dense", "hybrid"])
@pytest.mark.parametrize(("ttl_s", "ends_after"), [(60, 60), (10**9, 3600)])
def test_a_keep_ends_on_time(groups, ttl_s, ends_after, skip_seconds):
    engine = engine_for(32, groups)
    engine.serve(text(1, 64), xargs={"kvtide_ttl_s": ttl_s})
    skip_seconds(ends_after - 30)
    flood(engine, 16)
    assert cached(engine, text(1, 64)) == 64
    skip_seconds(30)
    flood(engine, 16, first=2000)
    assert cached(engine, text(1, 64)) == 0


def test_a_keep_can_be_for_the_start_alone():
    engine = engine_for(32)
    engine.serve(text(1, 128), xargs=KEEP | {"kvtide_prefix_tokens": 40})
    flood(engine, 16)
    assert cached(engine, text(1, 128)) == 32


def test_keeps_cover_half_the_pool_at_most_and_give_way_to_any_allocation():
    engine = engine_for(32)
    flood(engine, 8, first=1, xargs=KEEP)
    flood(engine, 16)
    assert [cached(engine, text(index, 64)) for index in range(1, 9)] == [0] * 4 + [64] * 4
    request = engine.add("whole pool", text(9, 512), 1)
    assert engine.step().num_scheduled_tokens == {request.request_id: 512}


def test_each_turn_takes_over_its_conversations_keep():
    engine = engine_for(32)
    engine.serve(text(2, 64), xargs=KEEP)
    for length in (64, 96, 128, 160):
        engine.serve(text(1, length), xargs=KEEP)
    flood(engine, 24)
    assert (cached(engine, text(2, 64)), cached(engine, text(1, 160))) == (64, 160)


@pytest.mark.parametrize("how", [{"xargs": RELEASE}, {"kv_hints": envelope("kvtide.release", {})}])
def test_a_release_ends_a_keep_and_goes_first_but_leaves_what_is_shared(how):
    engine, system = engine_for(20), text(9, 32)
    engine.serve(text(1, 64))
    engine.serve(system + text(2, 64))
    engine.serve(system + text(3, 64), xargs=KEEP)
    engine.serve(system + text(3, 96), **how)
    engine.serve(text(4, 160))
    assert cached(engine, system + text(3, 96)) == 32
    assert (cached(engine, text(1, 64)), cached(engine, system + text(2, 64))) == (64, 96)


def test_a_release_leaves_a_long_start_that_short_questions_share():
    engine, system = engine_for(120), text(9, 640)
    engine.serve(system + text(1, 32), xargs=KEEP | {"kvtide_prefix_tokens": 640})
    for question in (2, 3):
        engine.serve(system + text(question, 32))
    engine.serve(system + text(4, 32), xargs=RELEASE)
    for _ in range(3):
        flood(engine, 30, priority=-1)
    assert cached(engine, system + text(4, 32)) == 640


def survives_a_flood(engine, prompt):
    for first in (1000, 2000, 3000):
        flood(engine, 30, first=first, priority=-1)
    return cached(engine, prompt) == len(prompt)


@pytest.mark.parametrize("length", [5, 32], ids=["short questions", "long questions"])
@pytest.mark.parametrize("also_pins", [False, True])
@pytest.mark.parametrize("release", [RELEASE, RELEASE | {"kvtide_prefix_tokens": 0}])
def test_a_release_leaves_another_clients_keep_on_a_system_prompt(release, also_pins, length):
    engine, system = engine_for(120), text(9, 640)
    keep = KEEP | {"kvtide_prefix_tokens": 640}
    engine.serve(system + text(1, length), xargs=keep)
    engine.serve(theirs := system + text(2, length + 1), xargs=keep if also_pins else None)
    engine.serve(theirs + text(3, 20), xargs=release)
    assert survives_a_flood(engine, system)


@pytest.mark.parametrize(("releasing", "is_kept"), [([1], True), ([2], True), ([1, 2], False)])
def test_a_shared_keep_ends_when_each_conversation_has_released_it(releasing, is_kept):
    engine, system = engine_for(120), text(9, 640)
    for client in (1, 2):
        engine.serve(system + text(client, 32), xargs=KEEP | {"kvtide_prefix_tokens": 640})
    for client in releasing:
        engine.serve(system + text(client, 64), xargs=RELEASE | {"kvtide_prefix_tokens": 0})
    assert survives_a_flood(engine, system) == is_kept


@pytest.mark.parametrize(("session", "is_kept"), [("mine", False), ("theirs", True)])
def test_session_ids_tell_conversations_with_the_same_prompt_apart(session, is_kept):
    engine = engine_for(120)
    engine.serve(text(9, 640), xargs=KEEP, session_id="mine")
    engine.serve(text(9, 660), xargs=RELEASE | {"kvtide_prefix_tokens": 0}, session_id=session)
    assert survives_a_flood(engine, text(9, 640)) == is_kept


def test_a_keep_with_very_many_owners_lasts_until_the_latest_deadline(skip_seconds):
    engine, system = engine_for(120), text(9, 640)
    for client in range(40):
        keep = {"kvtide_ttl_s": 60 if client else 600}
        engine.serve([*system, 0], xargs=keep, session_id=str(client))
    skip_seconds(100)
    assert survives_a_flood(engine, system)
    skip_seconds(500)
    engine.serve(text(1, 1900))
    assert cached(engine, system) < 640


def test_a_short_keep_does_not_displace_longer_ones():
    engine = engine_for(32)
    flood(engine, 4, first=1, xargs=KEEP)
    flood(engine, 1, first=5, xargs={"kvtide_ttl_s": 30})
    flood(engine, 16)
    assert [cached(engine, text(index, 64)) for index in range(1, 6)] == [64] * 4 + [0]


def test_a_client_cannot_take_the_pool_by_priority_unless_the_operator_allows_it():
    engine = engine_for(32)
    flood(engine, 8, priority=-30_000)
    hits = [[engine.serve(text(index, 65)) for index in range(3)] for _ in range(12)]
    assert hits[-1] == [64] * 3


def test_lru_ignores_hints():
    engine = engine_for(32, eviction="lru")
    engine.serve(text(1, 64), xargs=KEEP, priority=-100)
    flood(engine, 8)
    assert cached(engine, text(1, 64)) == 0


@pytest.mark.parametrize(
    ("xargs", "hint"),
    [
        ({"kvtide_ttl_s": "1.5", "theirs": [1]}, ClientHint(1.5)),
        ({"kvtide_ttl_s": 0, "kvtide_release": "true"}, ClientHint(None, True)),
        ({"kvtide_release": True, "kvtide_prefix_tokens": 2**63}, ClientHint(None, True, 20)),
        ({"theirs": 1}, None),
    ],
)
def test_hints_are_read_as_clients_write_them(xargs, hint):
    theirs = envelope("cpu.retain", {"lease_id": "x"}, version="7")
    assert hint_of(new_request("", text(1, 20), 1, None, xargs, kv_hints=theirs)) == hint


def test_a_malformed_hint_is_logged_and_ignored(vllm_log):
    amounts = [-1, float("nan"), float("inf"), "9" * 400, True, "soon\x1b[2J", [60], {}]
    malformed = [
        *({"xargs": {"kvtide_ttl_s": it}} for it in amounts),
        *({"xargs": KEEP | {"kvtide_prefix_tokens": it}} for it in amounts),
        {"xargs": KEEP | {"kvtide_release": [1]}},
        {"xargs": KEEP | {"kvtide_tll\x1b[2J": 60}},
        {"kv_hints": envelope("kvtide.retain", {}, version="2")},
        {"kv_hints": envelope("kvtide.pin", {})},
        {"kv_hints": envelope("kvtide.retain", {"lease_id": [1]})},
        {"kv_hints": envelope("kvtide.retain", None)},
        {"kv_hints": envelope(None, {})},
        {"kv_hints": {"actions": []}},
    ]
    engine = engine_for(64)
    for index, fields in enumerate(malformed, 1):
        engine.serve(text(index, 16), **fields)
    engine.serve(text(99, 16), priority=2**63 - 1)
    flood(engine, 20)
    assert not any(cached(engine, text(index, 16)) for index in range(1, 100))
    assert "kvtide ignores a cache hint: ttl_s must be a number" in vllm_log.text
    assert "\x1b" not in vllm_log.text


# Misses


def missed(engine, prompt):
    before = engine.manager.missed_tokens
    hit = engine.serve(prompt)
    causes = {cause: it - before[cause] for cause, it in engine.manager.missed_tokens.items()}
    assert hit + sum(causes.values()) == len(prompt)
    return {cause: it for cause, it in causes.items() if it}


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_miss_is_new_or_evicted_or_in_the_tail(eviction):
    engine = engine_for(16, eviction=eviction)
    assert missed(engine, text(1, 70)) == {"never_seen": 64, "unaligned_tail": 6}
    assert engine.manager.num_evicted == 0
    engine.serve(text(2, 14 * 16))
    assert engine.manager.num_evicted == 2
    assert missed(engine, text(1, 97)) == {"evicted": 32, "never_seen": 32, "unaligned_tail": 1}
    assert missed(engine, text(1, 64)) == {"unaligned_tail": 16}


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_sibling_misses_for_want_of_a_state(eviction):
    engine, system = engine_for(64, hybrid(16), eviction), text(9, 48)
    engine.serve(system + text(1, 33))
    new = {"never_seen": 32, "unaligned_tail": 1}
    assert missed(engine, system + text(2, 33)) == {"state_missing": 48} | new
    assert missed(engine, system + text(3, 33)) == new


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_miss_can_be_a_neighbours_gain(eviction):
    engine = engine_for(35, eviction=eviction, max_model_len=48, max_num_batched_tokens=16)
    device = Device(engine, 4, 36)
    flood(engine, 20, 17, first=1)
    neighbour = Neighbour(36)
    neighbour.want(24)
    device.idle()
    assert engine.manager.num_evicted == 0
    lost = next(index for index in range(1, 21) if not cached(engine, text(index, 16)))
    assert missed(engine, text(lost, 17)) == {"given_away": 16, "unaligned_tail": 1}
    engine.manager.reset_prefix_cache()
    assert missed(engine, text(lost, 17)) == {"evicted": 16, "unaligned_tail": 1}


def test_a_preempted_request_is_counted_once():
    engine = engine_for(6, max_model_len=96)
    requests = [engine.add(str(index), text(index, 33), 40) for index in (1, 2)]
    engine.drain()
    assert requests[1].num_preemptions
    assert sum(engine.manager.missed_tokens.values()) == 66
