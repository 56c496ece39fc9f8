"""Failures reported against other KV caches. The oracle checks every read on the way.

Sleep needs a real engine, so its tests are in `test_offline.py` and `test_serving.py`.
"""

import pytest
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.request import RequestStatus

from support.bare_scheduler import attention_group, new_request, state_group, stock_hasher
from support.oracle.connector import transfer_config
from support.oracle.engine import CheckedEngine, image
from support.oracle.memory import continuation
from support.oracle.models import hybrid, window_group
from support.vllm_releases import IS_0_35, plan_workers

DENSELY = {"prefix_cache_retention_interval": None}
MTP = {"drafts": 3, "reads_ahead": 1}


def engine_for(groups, num_blocks=64, **settings):
    block_size = min(group.block_size for group in groups)
    return CheckedEngine("kvtide", num_blocks, groups, block_size=block_size, **settings)


def budget(num_tokens):
    return {"max_num_batched_tokens": num_tokens, "max_num_seqs": 4}


def hit(engine, prompt):
    scheduler = engine.scheduler
    hasher = stock_hasher(scheduler.hash_block_size, lookahead=scheduler.num_hash_lookahead_tokens)
    probe = new_request("probe", list(prompt), 1, hasher)
    blocks, num_tokens, _ = engine.manager.get_computed_blocks(probe)
    return num_tokens, blocks.get_block_ids()


def chunk_ends(engine, name):
    request, ends = engine.scheduler.requests[name], []
    while request.num_computed_tokens < request.num_prompt_tokens:
        if name in engine.step().num_scheduled_tokens:
            ends.append(request.num_computed_tokens)
    return ends


def abort(engine, name):
    engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)


# Lifecycle


def test_a_retry_after_an_abort_hits_the_chunk_that_was_dispatched():
    engine = engine_for(hybrid(16), async_scheduling=True, **budget(32), **DENSELY)
    engine.add("aborted", range(100), 4)
    engine.step()
    engine.step()
    abort(engine, "aborted")
    assert engine.serve(range(100), 4) == 64


def test_a_state_whose_chunk_was_withdrawn_is_never_found():
    engine = engine_for(hybrid(16), **budget(32), **DENSELY)
    request = engine.add("withdrawn", range(100), 4)
    engine.step()
    # What the scheduler does when a more urgent request needs the blocks.
    engine.manager.allocate_slots(request, 32)
    assert hit(engine, range(100))[0] == 64
    engine.scheduler._preempt_request(engine.scheduler.running.pop(), timestamp=0)
    assert hit(engine, range(100))[0] == 32
    engine.drain()
    assert engine.answers["withdrawn"] == continuation(range(100), 4)


def test_a_state_is_not_hit_in_the_step_that_writes_it():
    engine = engine_for(hybrid(16))
    engine.add("first", range(33), 1)
    engine.add("second", range(33), 1)
    assert engine.step().num_scheduled_tokens == {"first": 32}
    engine.drain()
    assert engine.admitted_at["second"] == [32]


@pytest.mark.parametrize("groups", [[attention_group(16)], hybrid(16)], ids=["dense", "hybrid"])
def test_a_prefix_that_two_requests_computed_is_found_while_a_copy_lasts(groups):
    engine = engine_for(groups, 16)
    requests = [new_request(name, list(range(33)), 1, stock_hasher(16)) for name in "ab"]
    for request in requests:
        engine.manager.allocate_slots(request, 32, delay_cache_blocks=True)
    copies = [engine.manager.get_block_ids(name)[-1][1] for name in "ab"]
    for request in requests:
        engine.manager.cache_blocks(request, 32)
    assert all(map(engine.is_cached, copies))
    for request in requests:
        engine.manager.free(request)
    engine.manager.evict_blocks(copies[:1])
    assert hit(engine, range(33))[0] == 32
    engine.manager.evict_blocks(range(16))
    assert hit(engine, range(33))[0] == 0
    assert engine.manager.block_pool.get_num_free_blocks() == 15


@pytest.mark.parametrize("way", ["pressure", "id", "reset"])
@pytest.mark.parametrize(("groups", "num_blocks"), [([attention_group(16)], 4), (hybrid(16), 6)])
def test_a_recycled_block_loses_its_hash(groups, num_blocks, way):
    engine = engine_for(groups, num_blocks, max_model_len=48)
    engine.serve(range(33))
    assert hit(engine, range(33))[0] == 32
    if way == "id":
        engine.manager.evict_blocks(range(num_blocks))
    if way == "reset":
        assert engine.scheduler.reset_prefix_cache()
    engine.serve(range(100, 133))
    assert (hit(engine, range(33))[0], engine.serve(range(100, 133))) == (0, 32)


@pytest.mark.parametrize("is_in_flight", [False, True])
@pytest.mark.parametrize("groups", [[attention_group(16)], hybrid(16)], ids=["dense", "hybrid"])
def test_a_forced_reset_recomputes_and_loses_no_token(groups, is_in_flight):
    engine = engine_for(groups, 32, async_scheduling=True)
    request = engine.add("request", range(40), 20)
    while request.num_output_tokens < 5:
        engine.step()
    if not is_in_flight:
        engine.settle()
    assert bool(request.num_in_flight_tokens) == is_in_flight
    assert not engine.scheduler.reset_prefix_cache()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert engine.admitted_at["request"] == [0, 0]
    assert engine.answers["request"] == continuation(range(40), 20)
    assert (request.num_output_placeholders, engine.manager.usage) == (0, 0)


def test_a_window_keeps_a_block_until_the_step_that_reads_it_has_finished():
    engine = engine_for([window_group(32, 128)], async_scheduling=True)
    engine.add("request", range(158), 9)
    engine.dispatch()
    engine.settle()
    first_block = []
    for action in (engine.dispatch, engine.dispatch, engine.settle, engine.dispatch):
        action()
        first_block.append(engine.manager.get_block_ids("request")[0][0] != 0)
    assert first_block == [True, True, True, False]


def test_a_window_keeps_what_rejected_drafts_will_read_again():
    engine = engine_for([window_group(32, 128)], async_scheduling=True, drafts=3)
    engine.worker.chance_of_a_right_draft = 0
    request = engine.add("request", range(156), 9)
    for _ in range(3):
        engine.step()
    assert request.num_computed_tokens >= 160
    assert engine.manager.get_block_ids("request")[0][0] != 0
    engine.drain()


# Hybrid models


@pytest.mark.parametrize("ending", ["stop", "abort"])
def test_the_next_turn_starts_from_the_state_at_the_end_of_the_answer(ending):
    """A stop string reaches the scheduler as an abort, so an abort keeps the state too."""
    engine = engine_for(hybrid(16))
    request, most_held = engine.add("first", range(40), 30), 0
    while request.num_output_tokens < (30 if ending == "stop" else 29):
        engine.step()
        most_held = max(most_held, sum(map(bool, engine.manager.get_block_ids("first")[1])))
    abort(engine, "first")
    assert (most_held, engine.manager.usage) == (2, 0)
    assert engine.serve([*range(40), *continuation(range(40), 30), *range(10)]) == 64


@pytest.mark.parametrize("checkpoint_alignment", [None, 64])
@pytest.mark.parametrize("length", [480_000, 960_000])
def test_old_states_are_released_past_gaps_in_the_row(length, checkpoint_alignment):
    engine = engine_for(
        hybrid(3584, 5, checkpoint_alignment),
        1024,
        drafts=5,
        async_scheduling=True,
        max_model_len=1 << 20,
        hf_overrides={"max_position_embeddings": 1 << 20},
        **budget(8192),
        **DENSELY,
    )
    request, scheduler, held = engine.add("long", range(length), 1), engine.scheduler, []
    # No worker, as a million slots would be slow to check. One chunk stays in flight.
    while request.num_computed_tokens < length:
        request.num_in_flight_tokens = scheduler.schedule().total_num_scheduled_tokens
        held.append(sum(map(bool, engine.manager.get_block_ids("long")[1])))
    # From 0.36 a checkpoint is in no row.
    assert max(held) == (10 if checkpoint_alignment and IS_0_35 else 8)
    abort(engine, "long")
    assert engine.manager.usage == 0


def test_states_follow_their_own_block_size_and_not_the_smallest():
    engine = engine_for([attention_group(16), state_group(64)], 128, **budget(100))
    engine.add("first", range(200), 1)
    assert chunk_ends(engine, "first") == [64, 128, 192, 200]
    num_tokens, (_, states) = hit(engine, range(200))
    assert (num_tokens, [bool(block) for block in states]) == (192, [False, False, True])
    assert engine.serve(range(200)) == 192


def test_a_conversations_old_states_are_evicted_before_older_prefixes():
    engine = engine_for(hybrid(16), 40, max_model_len=128)
    engine.serve(range(1000, 1017))
    for length in (17, 33, 49):
        engine.serve(range(length))
    while hit(engine, range(17))[0]:
        engine.serve(range(start := 2000 * len(engine.admitted_at), start + 17))
    assert [hit(engine, it)[0] for it in (range(1000, 1017), range(33), range(49))] == [16, 32, 48]


def test_a_shared_prefix_gets_a_state_once_a_second_request_shows_that_it_is_shared():
    engine = engine_for(hybrid(16))
    siblings = [[*range(40), *range(start, start + 30)] for start in (100, 200, 300)]
    assert [engine.serve(prompt) for prompt in siblings] == [0, 0, 32]


# Speculative decoding


@pytest.mark.parametrize("others_decode", [False, True])
def test_a_state_from_inside_a_block_is_not_published_as_the_boundarys(others_decode):
    """After other prefills the request waits. After decodes it goes ahead, privately."""
    engine = engine_for(hybrid(1600, 3), 4096, max_num_batched_tokens=2048, max_num_seqs=512, **MTP)
    if others_decode:
        for index in range(421):
            engine.add(f"other {index}", [index, index], 99)
        engine.step()
        engine.scheduler.update_draft_token_ids(engine.full_drafts())
    else:
        engine.add("other", range(5000, 6600), 1)
        engine.add("another", range(7000, 7084), 1)
    engine.add("request", range(2002), 1)
    first = engine.step().num_scheduled_tokens.get("request", 0)
    assert first == (364 if others_decode else 0)
    assert hit(engine, range(2100))[0] == 0
    assert 1600 in chunk_ends(engine, "request")
    assert engine.serve(range(2100)) == 1600


def test_a_drafters_lookahead_shortens_the_hit_in_every_group():
    engine = engine_for(hybrid(16, 3), **budget(16), **MTP, **DENSELY)
    engine.serve(range(60))
    # The keys for 48 tokens depend on the next one.
    prompt = [*range(48), *range(100, 112)]
    num_tokens, (attention, states) = hit(engine, prompt)
    assert (num_tokens, len(attention), len(states)) == (32, 2, 2)
    engine.manager.evict_blocks([states[-1], hit(engine, range(20))[1][1][-1]])
    assert hit(engine, prompt)[0] == 0
    assert engine.serve(range(60)) == 48


@pytest.mark.parametrize("chance", [0, 0.5, 1])
def test_each_accepted_count_finds_its_state_inside_the_row(chance):
    """The kernel's own bounds are the kernel's. The row has a private block for every count."""
    engine = engine_for(hybrid(16, 2), drafts=2, async_scheduling=True)
    engine.worker.chance_of_a_right_draft = chance
    for name in "ab":
        engine.add(name, [ord(name)] * 14, 40)
    for _ in range(10):
        engine.step()
        tails = [block for name in "ab" for block in engine.manager.get_block_ids(name)[1][-3:]]
        assert len(set(tails) - {0}) == 6
    engine.drain()
    assert engine.answers["a"] == continuation([ord("a")] * 14, 40)


@pytest.mark.parametrize(
    ("reads_ahead", "cached", "expected"), [(0, [2, 3], 8), (1, [2], 0), (1, [1, 2], 6)]
)
def test_a_drafters_lookahead_leaves_a_whole_window_before_the_hit(reads_ahead, cached, expected):
    engine = engine_for([window_group(2, 4)], 16, drafts=1, reads_ahead=reads_ahead, **DENSELY)
    engine.add("first", range(9), 2)
    engine.step()
    (row,) = engine.manager.get_block_ids("first")
    engine.drain()
    # With a drafter, another ninth token changes the keys of block 3.
    engine.manager.evict_blocks(row[index] for index in range(3) if index not in cached)
    assert engine.serve([*range(8), 99]) == expected


# Scheduling


def plan_pool(engine, num_blocks, sizing):
    """How many blocks vLLM's start-up gives the pool."""
    groups, config = engine.scheduler.kv_cache_config.kv_cache_groups, engine.config
    layers = {
        name: KVCacheLayerConfig(group.manager_config, spec)
        for group in groups
        for name, spec in group.kv_cache_specs.items()
    }
    config.cache_config.kv_cache_layout = "BLHNC"
    page = max(layer.spec.page_size_bytes for layer in layers.values())
    config.cache_config.num_gpu_blocks_override = num_blocks if sizing == "blocks" else None
    memory = 1 << 30 if sizing == "blocks" else num_blocks * page
    (planned,) = plan_workers(config, [layers], [memory], groups)
    return planned.num_blocks


@pytest.mark.parametrize("sizing", ["blocks", "bytes"])
@pytest.mark.parametrize(("groups", "smallest"), [([attention_group(16)], 9), (hybrid(16), 11)])
def test_a_pool_that_is_one_block_short_is_refused_and_the_next_size_serves(
    groups, smallest, sizing
):
    engine = engine_for(groups, smallest, max_model_len=128, async_scheduling=True, **budget(32))
    with pytest.raises(ValueError, match="KV cache"):
        plan_pool(engine, smallest - 1, sizing)
    assert plan_pool(engine, smallest, sizing) == smallest
    request = engine.add("request", range(120), 8)
    engine.drain()
    assert (request.num_output_tokens, request.num_preemptions) == (8, 0)


def test_a_prefill_advances_when_decodes_leave_less_than_a_block():
    def steps_to_first_token(backend):
        settings = {"block_size": 1600, "max_num_batched_tokens": 1620, "max_num_seqs": 64}
        engine = CheckedEngine(backend, 256, hybrid(1600), **settings)
        for index in range(40):
            engine.add(f"decode {index}", [index], 300)
        engine.step()
        request, num_steps = engine.add("long", range(5000), 1), 0
        while not request.num_output_tokens:
            engine.step()
            num_steps += 1
        return num_steps

    assert steps_to_first_token("kvtide") == 7
    assert steps_to_first_token("default") > 300


@pytest.mark.parametrize(("step_budget", "num_decodes"), [(12, 0), (17, 3)])
def test_a_prefill_does_not_wait_behind_one_that_the_encoder_has_blocked(step_budget, num_decodes):
    engine = engine_for(hybrid(16), 200, max_num_batched_tokens=step_budget, max_num_seqs=5)
    engine.add_encoder(cache_size=40)
    for index in range(num_decodes):
        engine.add(f"decode {index}", [index], 300)
    engine.add("blocked", [1] * 100, 2, mm_features=[image("late", 32, 40)])
    engine.add("holder", [2] * 100, 2, mm_features=[image("early", 0, 40)])
    for _ in range(40):
        engine.step()
    assert not {"blocked", "holder"} & engine.scheduler.requests.keys()


# Loads


def test_one_groups_load_does_not_evict_anothers_hit():
    groups = [attention_group(16), window_group(16, 128)]
    engine = engine_for(groups, 11, max_model_len=80, kv_transfer_config=transfer_config())
    engine.serve(range(33))
    engine.serve(range(100, 133))
    engine.scheduler.connector.offers["loaded"] = (64, False)
    engine.add("loaded", range(65), 2)
    engine.step()
    assert len(engine.held_by("loaded")) == 10
    rows = engine.manager.get_block_ids("loaded")
    assert engine.scheduler.connector.unhashed["loaded"] == [row[4:] for row in rows]
    engine.drain()
    assert (engine.admitted_at["loaded"], engine.manager.usage) == ([64], 0)


@pytest.mark.parametrize("fails", [False, True])
def test_what_is_still_loading_cannot_be_hit(fails):
    engine = engine_for(hybrid(16), kv_transfer_config=transfer_config())
    engine.scheduler.connector.offers["loaded"] = (64, True)
    engine.failing_loads.update(["loaded"] * fails)
    engine.add("loaded", range(70), 2)
    engine.dispatch()
    attention, states = engine.manager.get_block_ids("loaded")
    assert engine.scheduler.connector.unhashed["loaded"] == [attention, states[3:]]
    assert hit(engine, range(70))[0] == 0
    engine.drain()
    assert engine.admitted_at["loaded"] == [0 if fails else 64]
    assert engine.serve(range(70)) == 64
