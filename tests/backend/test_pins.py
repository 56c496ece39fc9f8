"""A connector's pins, and loads that race, fail or never report back."""

import pytest
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

from kvtide import InvalidArgumentError, InvalidBlockError
from support.bare_scheduler import attention_group
from support.oracle.connector import transfer_config
from support.oracle.elastic import Device, Neighbour
from support.oracle.engine import CheckedEngine
from support.oracle.memory import continuation
from support.oracle.models import hybrid


def engine_for(num_blocks, groups=None, backend="kvtide", **settings):
    settings = {"max_model_len": 80, "max_num_batched_tokens": 80, "max_num_seqs": 4} | settings
    settings["kv_transfer_config"] = transfer_config()
    return CheckedEngine(backend, num_blocks, groups, **settings)


def serve_and_pin(engine, prompt, **fields):
    """Pins the request's blocks while it runs, as a store does."""
    engine.add(name := f"pinned {prompt}", prompt, 1, **fields)
    engine.dispatch()
    pool = engine.manager.block_pool
    pool.touch(blocks := [pool.blocks[it] for it in engine.manager.get_block_ids(name)[0]])
    engine.drain()
    return blocks


def abort(engine, name):
    engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)


# Pins


def test_a_pinned_block_outlasts_pressure_and_refuses_a_reset():
    engine = engine_for(9)
    blocks = serve_and_pin(engine, range(33))
    hashes = [it.block_hash for it in blocks]
    for start in (100, 200):
        engine.serve(range(start, start + 70))
    assert not engine.scheduler.reset_prefix_cache()
    assert [it.block_hash for it in blocks] == hashes
    assert (engine.num_held_blocks, engine.serve(range(33))) == (3, 32)
    engine.manager.block_pool.free_blocks(blocks)
    assert engine.scheduler.reset_prefix_cache()


def test_a_free_without_a_pin_is_refused_and_changes_nothing():
    engine = engine_for(9)
    pool, pinned = engine.manager.block_pool, serve_and_pin(engine, range(20))
    engine.add("running", range(100, 120), 5)
    engine.step()
    held = pool.blocks[min(engine.held_by("running"))]
    for blocks in ([*pinned, pinned[0]], [*pinned, held]):
        with pytest.raises(InvalidArgumentError, match="more often than it was pinned"):
            pool.free_blocks(blocks)
    with pytest.raises(InvalidBlockError):
        pool.core.pin([pinned[0].block_id, 9])
    pool.free_blocks(pinned)
    engine.drain()
    engine.manager.check_integrity()
    assert engine.manager.usage == 0


def test_a_blank_block_and_the_null_block_can_be_pinned_as_in_vllm():
    engine = engine_for(9)
    pool = engine.manager.block_pool
    pool.touch(pool.blocks[:3])
    engine.add("other", range(70), 1)
    engine.dispatch()
    assert not engine.held_by("other") & {1, 2}
    engine.drain()
    engine.manager.check_integrity()
    pool.free_blocks(pool.blocks[:3])
    assert engine.manager.usage == 0


@pytest.mark.usefixtures("ledger")
def test_a_pinned_block_keeps_its_memory():
    engine = engine_for(40)
    device, pool = Device(engine, 2, 40), engine.manager.block_pool
    pins = [serve_and_pin(engine, range(start, start + 70)) for start in range(0, 500, 100)]
    neighbour = Neighbour(40)
    neighbour.want(30)
    device.idle()
    extents = {block.block_id // 2 for blocks in pins for block in blocks}
    assert extents <= device.mapped
    for blocks in pins:
        pool.free_blocks(blocks)
    neighbour.want(30)
    device.idle()
    (gone, *_) = extents - device.mapped
    with pytest.raises(InvalidArgumentError, match="memory has been given back"):
        pool.touch([pool.blocks[2 * gone]])
    engine.manager.check_integrity()


@pytest.mark.parametrize("order", [list, reversed])
def test_blocks_come_back_to_where_their_request_would_have_left_them(order):
    """A released prefix goes first, from its tail, though its pins outlast the request."""
    engine = engine_for(9)
    engine.serve(range(100, 149))
    released = {"kvtide_release": 1, "kvtide_prefix_tokens": 0}
    blocks = serve_and_pin(engine, range(49), xargs=released)
    engine.manager.block_pool.free_blocks(order(blocks))
    engine.serve(range(200, 240))
    assert [it.block_hash_num_tokens for it in blocks[:2]] == [16, 32]
    assert engine.serve(range(100, 149)) == 48


@pytest.mark.parametrize("settings", [{}, {"prefix_match_unit": 4}])
def test_blocks_show_the_hashes_that_stock_shows(settings):
    def labels(backend):
        engine = engine_for(32, hybrid(16), backend, **settings)
        request = engine.add("labelled", range(42), 1)
        engine.drain()
        find = engine.manager.block_pool.get_cached_block
        found = [find(it, groups) for it in request.block_hashes for groups in ([0], [1], [0, 1])]
        return [it and [(b.block_hash, b.block_hash_num_tokens) for b in it] for it in found]

    assert any(ours := labels("kvtide"))
    assert ours == labels("default")


@pytest.mark.parametrize("fate", ["kept", "evicted", "freed"])
def test_a_state_is_offered_only_while_its_block_still_holds_it(fate):
    engine = engine_for(32, hybrid(16))
    manager, request = engine.manager, engine.add("saver", range(20), 1)
    manager.allocate_slots(request, 16)
    (block,) = manager.get_block_ids("saver")[1]
    if fate == "evicted":
        manager.evict_blocks({block})
    elif fate == "freed":
        manager.free(request)
    expected = {"saver": [(1, block, 16)]} if fate == "kept" else {}
    assert manager.take_boundary_state_offloads() == expected


# Loads


@pytest.mark.parametrize("ending", ["stop", "abort", "preemption"])
@pytest.mark.parametrize(("groups", "num_blocks"), [(None, 4), (hybrid(16), 14)])
def test_a_load_waits_for_the_step_that_still_writes_its_blocks(groups, num_blocks, ending):
    engine = engine_for(num_blocks, groups, async_scheduling=True, max_model_len=48)
    first = engine.add("first", range(40), 8)
    while first.num_computed_tokens < 40:
        engine.step()
    engine.dispatch()
    still_written = engine._in_flight[-1].touched["first"]
    if ending == "stop":
        first.max_tokens = 1
    engine.settle()
    if ending == "abort":
        abort(engine, "first")
    elif ending == "preemption":
        engine.scheduler.running.remove(first)
        engine.scheduler._preempt_request(first, 0.0)
        abort(engine, "first")
    assert "first" not in engine.scheduler.requests
    engine.scheduler.connector.offers["loaded"] = (32, True)
    engine.add("loaded", range(100, 140), 3)
    engine.dispatch()
    assert not engine.held_by("loaded") & still_written
    assert engine.num_held_blocks >= len(still_written)
    engine.drain()
    assert engine.answers["loaded"] == continuation(range(100, 140), 3)
    assert (engine.admitted_at["loaded"], engine.manager.usage) == ([32], 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_load_that_fails_partway_keeps_what_arrived(is_async):
    engine = engine_for(64, [attention_group(16)], async_scheduling=is_async)
    engine.scheduler.connector.offers["loaded"] = (64, True)
    request = engine.add("loaded", range(70), 4)
    engine.dispatch()
    third = engine.manager.get_block_ids("loaded")[0][2]
    engine.worker.memory.blocks.pop(third, None)
    engine._in_flight[0].result.kv_connector_output.invalid_block_ids = {third}
    engine.settle()
    assert request.num_computed_tokens == 32
    assert engine.manager.get_num_cached_tokens(request) == 0
    engine.drain()
    assert engine.answers["loaded"] == continuation(range(70), 4)
    assert (engine.admitted_at["loaded"], engine.manager.usage) == ([32], 0)


@pytest.mark.parametrize("num_blocks", range(17, 23))
def test_loaded_requests_leave_each_other_room_to_start(num_blocks):
    settings = {"drafts": 3, "prefix_match_unit": 2, "block_size": 8}
    engine = engine_for(num_blocks, hybrid(8, drafts=3), **settings)
    for name, start in (("first", 0), ("second", 100)):
        engine.scheduler.connector.offers[name] = (30, True)
        engine.add(name, range(start, start + 31), 4)
    engine.drain()
    assert engine.admitted_at["first"][0] == engine.admitted_at["second"][0] == 30


def test_an_aborted_loads_blocks_stay_reserved_until_the_connector_gives_up():
    engine = engine_for(9)
    scheduler = engine.scheduler
    scheduler.connector.offers["loaded"] = (64, True)
    request = engine.add("loaded", range(70), 4)
    scheduler.update_from_output(scheduler.schedule(), ModelRunnerOutput(req_ids=[]))
    scheduler.connector.loads.clear()
    abort(engine, "loaded")
    engine.add("next", range(100, 170), 2)
    for _ in range(3):
        assert not engine.step().num_scheduled_tokens
    assert (engine.num_held_blocks, engine.manager.get_num_cached_tokens(request)) == (4, 0)

    engine.dispatch()
    given_up = KVConnectorOutput(finished_recving={"loaded"})
    engine._in_flight[0].result.kv_connector_output = given_up
    engine.settle()
    assert engine.num_held_blocks == 0
    engine.step()
    engine.manager.free(request)
    assert engine.num_held_blocks == 5, "a second free touched the new owner"
    engine.drain()
    assert engine.answers["next"] == continuation(range(100, 170), 2)
