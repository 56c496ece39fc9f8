"""A request that only nearly repeats an earlier one loses its tail, and not its whole prefix."""

import random

import pytest
from vllm.v1.request import RequestStatus

from support.bare_scheduler import attention_group, build_scheduler, new_request, stock_hasher
from support.oracle.engine import CheckedEngine
from support.oracle.models import hybrid, window_group

BLOCK, CHUNK = 16, 128
MODELS = {
    "hybrid": hybrid(BLOCK, num_states=3),
    "hybrid, mid-chunk states": hybrid(BLOCK, checkpoint_alignment=4, num_states=3),
    "window": [attention_group(BLOCK), *[window_group(BLOCK, 32)] * 5],
    "states and a window": [*hybrid(BLOCK), window_group(BLOCK, 32)],
    "window of odd length": [attention_group(2 * BLOCK), window_group(BLOCK, 27)],
}
on_each_model = pytest.mark.parametrize("model", MODELS)
with_and_without_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def engine_for(model, is_async=False, num_blocks=2000, eviction="adaptive", **settings):
    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"eviction": eviction}}
    sizes = {"max_model_len": 1600, "max_num_batched_tokens": CHUNK, "max_num_seqs": 8}
    settings = sizes | settings | {"additional_config": options, "async_scheduling": is_async}
    groups = MODELS[model] if isinstance(model, str) else model
    return CheckedEngine("kvtide", num_blocks, groups, **settings)


def text(seed, num_tokens):
    return random.Random(seed).choices(range(1000), k=num_tokens)


def cached(engine, prompt):
    """The hit that a prompt would have. It changes nothing."""
    return engine.manager.get_num_cached_tokens(new_request("", prompt, 1, stock_hasher(BLOCK)))


@with_and_without_async
@on_each_model
def test_a_fork_starts_within_a_chunk_of_where_it_branches(model, is_async):
    engine, prompt = engine_for(model, is_async), text(0, 1500)
    engine.serve(prompt)
    for shared in (1100, 700, 200):
        assert shared - CHUNK < engine.serve(prompt[:shared] + text(shared, 40)) <= shared


@with_and_without_async
@on_each_model
def test_a_template_that_drops_the_thinking_marker_loses_only_the_tail(model, is_async):
    engine, marker = engine_for(model, is_async, max_num_batched_tokens=1024), text(0, 4)
    for length in range(720, 752, 3):
        history = text(length, length)
        engine.serve(history + marker, max_tokens=3)
        hit = engine.serve(history + text(1, 20) + marker)
        assert hit >= length - length // 8 - 4 * BLOCK, length


def test_that_holds_where_checkpoints_are_further_apart_than_the_prompt_is_long():
    groups = [*hybrid(BLOCK), window_group(BLOCK, 512)]
    engine = CheckedEngine("kvtide", 2000, groups, max_model_len=1024, max_num_batched_tokens=1024)
    engine.serve(prompt := text(0, 900))
    assert engine.manager.core.checkpoint_spacing > 900
    assert cached(engine, [*prompt[:890], 0]) == 784


def test_a_full_pool_keeps_the_tails_checkpoints_once_the_traffic_shows_that_they_pay():
    engine, marker, hits = engine_for("window", num_blocks=900), text(0, 4), []
    histories = [text(index, 1022) for index in range(1, 60)]
    for earlier, history in zip([None, None, *histories], histories, strict=False):
        engine.serve(history + marker)
        if earlier:
            hits.append(engine.serve(earlier + text(0, 30)[4:]))
    assert hits[-20:] == [1008] * 20


@pytest.mark.parametrize("unit", [None, 4])
@pytest.mark.parametrize("stride", [4, 16])
def test_the_state_before_the_tail_costs_one_step_at_most(stride, unit):
    def num_steps(eviction, length):
        engine, count = engines[eviction], 0
        engine.add(str(length), text(length, length), 1)
        while engine.scheduler.has_unfinished_requests():
            count += bool(engine.step().num_scheduled_tokens)
        return count

    groups, sizes = hybrid(48, checkpoint_alignment=stride), {"max_num_batched_tokens": 1024}
    engines = {
        it: engine_for(groups, eviction=it, prefix_match_unit=unit, **sizes)
        for it in ("lru", "adaptive")
    }
    assert max(num_steps("adaptive", it) - num_steps("lru", it) for it in range(900, 1000, 7)) == 1


@pytest.mark.parametrize("reads_ahead", [1, 3])
def test_a_drafter_that_reads_ahead_does_not_cost_the_answers_window(reads_ahead):
    engine = engine_for("window", drafts=3, reads_ahead=reads_ahead)
    for length in range(60, 92):
        request = engine.add(str(length), text(length, 50), length)
        engine.drain()
        hit = engine.serve([*request.all_token_ids, *text(0, 8)])
        assert hit == (request.num_tokens - reads_ahead) // BLOCK * BLOCK


@with_and_without_async
@on_each_model
def test_the_next_turn_hits_the_whole_answer(model, is_async):
    engine = engine_for(model, is_async)
    for length in range(100, 132):
        request = engine.add(str(length), text(length, 50), length)
        engine.drain()
        num_computed, unit = request.num_tokens - 1, engine.scheduler.block_size
        assert engine.serve([*request.all_token_ids, 0]) == num_computed // unit * unit


@with_and_without_async
@on_each_model
@pytest.mark.parametrize("chunk", [2 * BLOCK, CHUNK])
def test_retries_after_a_timeout_compute_the_prompt_only_once(model, is_async, chunk):
    engine, prompt = engine_for(model, is_async, max_num_batched_tokens=chunk), text(0, 1500)
    for attempt in range(3):
        engine.add(name := str(attempt), prompt, 1)
        for _ in range(3):
            engine.dispatch()
            engine.settle()
        engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        assert engine.admitted_at[name] == [attempt * 3 * chunk]


@with_and_without_async
@on_each_model
def test_a_preempted_prefill_resumes_where_it_stopped(model, is_async):
    engine = engine_for(model, is_async, max_num_batched_tokens=2 * BLOCK)
    request = engine.add("preempted", text(0, 400), 1)
    for _ in range(3):
        engine.dispatch()
        engine.settle()
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, 0)
    engine.drain()
    assert engine.admitted_at["preempted"] == [0, 6 * BLOCK]


@on_each_model
def test_under_pressure_they_go_before_anything_that_stock_would_keep(model):
    prompts = [text(index, 610) for index in range(6)]

    def hits(eviction, num_blocks):
        engine = engine_for(model, num_blocks=num_blocks, eviction=eviction, max_model_len=640)
        return [engine.serve(prompt) for prompt in prompts * 2]

    # This is the smallest pool, to within ten blocks, in which LRU loses nothing.
    num_blocks = next(it for it in range(150, 500, 10) if all(hits("lru", it)[6:]))
    assert hits("adaptive", num_blocks)[6:] == [608] * 6


def test_they_thin_out_evenly():
    engine, prompt = engine_for("hybrid", num_blocks=128, max_model_len=1100), text(0, 1040)
    engine.serve(prompt)
    ends = range(CHUNK, 1024, CHUNK)
    assert [cached(engine, prompt[: end + 1]) for end in ends] == list(ends)
    for index in range(1, 100):
        engine.serve(text(index, 17))
        kept = [end for end in ends if cached(engine, prompt[: end + 1]) == end]
        if len(kept) <= 3:
            break
    assert {256, 512, 768} >= set(kept) >= {512}
    assert cached(engine, prompt) == 1024


@on_each_model
def test_they_add_at_most_one_step_to_a_prompt_and_cause_no_preemption(model):
    def run(eviction):
        engine = engine_for(model, num_blocks=330, eviction=eviction, max_model_len=1024)
        requests = [engine.add(str(it), text(it, 700 + 13 * it), 20) for it in range(12)]
        num_steps = 0
        while engine.scheduler.has_unfinished_requests():
            num_steps += bool(engine.step().num_scheduled_tokens)
        return num_steps, sum(it.num_preemptions for it in requests)

    (stock_steps, stock_preemptions), (steps, preemptions) = run("lru"), run("adaptive")
    assert steps <= stock_steps + 12
    assert preemptions <= stock_preemptions


@on_each_model
def test_a_block_that_was_evicted_by_id_does_not_come_back_in_a_checkpoint(model):
    engine = engine_for(model, max_num_batched_tokens=2 * BLOCK)
    engine.add("aborted", prompt := text(0, 400), 1)
    engine.step()
    engine.manager.evict_blocks(set().union(*engine.manager.get_block_ids("aborted")[1:]) - {0})
    engine.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    assert cached(engine, prompt) == 0


@pytest.mark.parametrize(
    ("eviction", "interval", "hit"),
    [("lru", 0, 0), ("adaptive", 512, 512), ("adaptive", None, 688)],
)
def test_lru_or_a_retention_interval_decides_instead(eviction, interval, hit):
    engine = engine_for("window", eviction=eviction, prefix_cache_retention_interval=interval)
    engine.serve(prompt := text(0, 1500))
    assert cached(engine, prompt[:700]) == hit


@pytest.mark.parametrize("position", [0, 1, 2, None])
def test_so_does_an_interval_of_0_wherever_its_flag_stands(configure, position):
    flags = ["--kv-cache-backend=kvtide", '--additional-config={"theirs": 1}']
    if position is not None:
        flags.insert(position, "--prefix-cache-retention-interval=0")
    core = build_scheduler(configure(*flags), 100, MODELS["window"]).kv_cache_manager.core
    assert core.has_extra_checkpoints == (position is None)


def test_that_flag_leaves_a_stock_engines_config_alone(configure):
    assert configure("--prefix-cache-retention-interval=0").additional_config == {}
