"""The disk tier under vLLM's scheduler, one situation at a time. The oracle checks every read."""

from functools import partial
from unittest.mock import Mock

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvtide._core.disk import Outcome
from kvtide.vllm._disk.worker import Answer
from kvtide.vllm._metrics import Reporter
from kvtide.vllm._options import Options
from kvtide.vllm._patches import patched
from support.bare_scheduler import attention_group
from support.oracle import models, transfers
from support.oracle.connector import transfer_config
from support.oracle.disk import DiskTransfers, Folder, with_disk
from support.oracle.engine import CheckedEngine, image
from support.oracle.router import EVENTS, Router
from support.oracle.weights import Trainer

SIZES = {"max_model_len": 96, "max_num_batched_tokens": 96, "max_num_seqs": 4}
EACH_KIND_OF_MODEL = pytest.mark.parametrize(
    ("groups", "settings", "hit"),
    [
        ([attention_group(4)], {}, 68),
        ([attention_group(4), models.window_group(4, 9)], {}, 68),
        (models.hybrid(8, 0), {}, 64),
        (models.hybrid(8, 0), {"prefix_match_unit": 2}, 70),
    ],
    ids=["dense", "window", "hybrid", "hits inside blocks"],
)


def start(folder=None, num_host_blocks=40, groups=None, options=None, **settings):
    """An engine whose disk answers at the first asking."""
    tiers = with_disk(num_host_blocks, **options or {})
    engine = CheckedEngine("kvtide", 41, groups, **tiers, **SIZES | settings)
    copies = DiskTransfers(engine, folder)
    copies.chance_of_ending = copies.index.chance_of_ending = copies.store.chance_of_ending = 1
    return engine, copies


def prefix(index, length=65):
    """By default four blocks, and a token."""
    return [index + 10] * length


def folder_with(*prompts, **settings):
    engine, copies = start(**settings)
    for prompt in prompts:
        engine.serve(prompt)
    return copies.folder


def run_until(engine, is_done):
    for _ in range(200):
        if is_done():
            return
        engine.step()
    raise AssertionError("the engine never got there")


def hang_in_a_read(engine, copies):
    copies.store.is_hung = True
    engine.add("reading", prefix(0), 1)
    run_until(engine, lambda: copies.store.is_busy_with("read"))


def abort(engine, name):
    engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)


# Reads


@EACH_KIND_OF_MODEL
def test_another_engine_hits_a_finished_prompt(groups, settings, hit):
    settings = {"groups": groups, "block_size": groups[0].block_size, **settings}
    engine, copies = start(folder_with(prefix(0, 71), **settings), **settings)
    assert engine.serve(prefix(0, 71) + [1] * 9) == hit
    assert copies.disk.core.stats.num_hit_tokens == hit
    assert copies.seen["blocks read"] == copies.seen["blocks loaded"]


def test_vllm_counts_the_hit_as_the_disks():
    engine, _ = start(folder_with(prefix(0)))
    engine.add("a", prefix(0), 2)
    while not engine.dispatch().scheduled_new_reqs:
        engine.settle()
    stats = engine.scheduler.connector_prefix_cache_stats
    assert stats.hits_by_source == {CacheHitSource.DISK: 64}


def test_requests_with_one_prefix_share_a_read():
    engine, copies = start(folder_with(prefix(0)))
    for name in "abc":
        engine.add(name, prefix(0), 1)
    engine.drain()
    assert engine.admitted_at == {name: [64] for name in "abc"}
    assert copies.seen["blocks read"] == 4


def test_a_prefix_is_read_before_its_requests_turn():
    engine, copies = start(folder_with(prefix(0)), max_num_seqs=1)
    engine.add("running", prefix(1, 5), 60)
    engine.step()
    engine.add("waiting", prefix(0), 1)
    run_until(engine, lambda: copies.seen["blocks read"] == 4)
    assert "running" in engine.scheduler.requests


def test_admission_counts_what_the_disk_has():
    """The longer prompt has less to compute."""
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": 8192, "max_num_seqs": 1}
    sizes |= {"groups": [attention_group(256)], "block_size": 256}
    engine, _ = start(folder_with(prefix(0, 4097), **sizes), num_host_blocks=24, **sizes)
    engine.add("cold", prefix(1, 3000), 1)
    engine.add("on disk", prefix(0, 4097), 1)
    engine.scheduler.admission.begin_step()
    assert engine.scheduler.admission.next_in_line().request_id == "on disk"


def test_a_hit_ends_where_the_host_does():
    engine, _ = start(folder_with(prefix(0)), num_host_blocks=4)
    assert engine.serve(prefix(0)) == 48


def test_a_disk_that_is_slower_than_the_prefill_is_not_read():
    engine, copies = start(folder_with(prefix(0), prefix(1)))
    copies.store.read_seconds_per_block = 10_000.0
    assert [engine.serve(prefix(0)), engine.serve(prefix(1))] == [64, 0]
    assert copies.disk.core.stats.num_unread_tokens == 64


def test_a_block_that_is_lost_after_the_lookup_shortens_the_hit():
    engine, copies = start(folder := folder_with(prefix(0)))
    hang_in_a_read(engine, copies)
    del folder.blobs[sorted(folder.blobs, key=folder.values.get)[1]]
    copies.store.is_hung = False
    engine.drain()
    assert engine.admitted_at["reading"] == [32]


def test_a_hit_needs_every_workers_part():
    engine, copies = start(folder_with(prefix(0)))
    copies.disk._num_workers = 2
    hang_in_a_read(engine, copies)
    (number,) = copies.disk._sent
    outcomes = bytes([Outcome.DONE, Outcome.MISSING, Outcome.DONE, Outcome.DONE])
    copies.disk.on_answers([Answer(number, outcomes, 0.0)])
    copies.store.is_hung = False
    run_until(engine, lambda: "reading" in engine.admitted_at)
    assert engine.admitted_at["reading"] == [16]


@pytest.mark.parametrize("hung", ["index", "store"])
def test_a_hung_disk_delays_one_request_briefly_and_is_used_again(hung):
    engine, copies = start(folder_with(*map(prefix, range(3))))
    getattr(copies, hung).is_hung = True
    assert engine.serve(prefix(0)) == 0
    assert copies.disk.is_stalled
    assert engine.manager.host.is_any_stalled
    assert not engine.manager.host.disk.has_work
    engine.add("next", prefix(1), 1)
    assert engine.step().num_scheduled_tokens == {"next": 65}
    getattr(copies, hung).is_hung = False
    run_until(engine, lambda: not copies.disk.core.is_stalled)
    assert engine.serve(prefix(2)) == 64


def test_a_stalled_host_is_not_reported_as_a_stalled_disk():
    engine, copies = start()
    copies.is_stalled = True
    engine.add("stored", prefix(0), 1)
    run_until(engine, lambda: engine.manager.host.is_stalled)
    stats = Reporter(engine.scheduler).make_stats(engine.scheduler.make_stats)
    figures = stats.num_kv_fetch_reqs_by_stage
    assert (figures["kvtide:host_stalled"], figures["kvtide:disk_stalled"]) == (1, 0)


# Changes of weights


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_a_read_across_a_change_of_weights_is_void(keeps_cache):
    engine, copies = start(folder_with(prefix(0)))
    hang_in_a_read(engine, copies)
    Trainer(engine).update_model(keeps_cache)
    copies.folder.weights += 1
    copies.store.is_hung = False
    engine.drain()
    assert engine.admitted_at["reading"] == [0]


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_a_later_request_does_not_hit_what_a_void_read_has_brought(keeps_cache):
    engine, copies = start(folder_with(prefix(0)))
    hang_in_a_read(engine, copies)
    abort(engine, "reading")
    Trainer(engine).update_model(keeps_cache)
    copies.folder.weights += 1
    copies.store.is_hung = False
    engine.drain()
    assert engine.serve(prefix(0)) == 0


def test_what_is_read_between_two_changes_goes_with_the_second():
    engine, copies = start(folder_with(prefix(0)))
    changes = Trainer(engine).changes
    changes.apply("an update")
    hang_in_a_read(engine, copies)
    abort(engine, "reading")
    copies.store.is_hung = False
    engine.drain()
    changes.apply("an update")
    assert engine.manager.host.core.stats.num_only_on_host == 0


def test_blocks_that_are_kept_across_a_change_never_reach_the_disk():
    engine, copies = start()
    copies.store.is_hung = True
    engine.add("old", prefix(0), 1)
    run_until(engine, lambda: copies.store.jobs)
    engine.manager.core.keep(None)
    copies.store.is_hung = False
    assert engine.serve(prefix(0, 90)) == 64
    copies.disk.core.flush()
    engine.drain()
    assert not copies.folder.blobs


# Writes


def answer_for_a_while(engine, prompt, **fields):
    """Ten seconds pass on the tiers' clock, and the answer goes on."""
    engine.add(name := f"answering {len(engine.admitted_at)}", prompt, 24, **fields)
    for _ in range(20):
        engine.step()
        engine.now += 10
    assert name in engine.scheduler.requests


@EACH_KIND_OF_MODEL
def test_a_prompt_is_on_the_disk_before_its_answer_ends(groups, settings, hit):
    settings = {"groups": groups, "block_size": groups[0].block_size, **settings}
    engine, copies = start(**settings)
    answer_for_a_while(engine, prefix(0, 71))
    assert start(copies.folder, **settings)[0].serve(prefix(0, 71) + [1] * 9) == hit


@pytest.mark.parametrize(
    "xargs", [{"kvtide_release": 1}, {"kv_transfer_params": {"max_offload_tokens": 32}}]
)
def test_a_prompt_that_its_client_releases_or_withholds_is_offered_only_at_its_end(xargs):
    engine, copies = start()
    answer_for_a_while(engine, prefix(0), xargs=xargs)
    assert copies.store.num_jobs == 0


def test_a_full_host_does_not_keep_a_prompt_from_the_disk_nor_lose_its_room():
    engine, copies = start(num_host_blocks=40, max_num_batched_tokens=16)
    for index in range(17):
        engine.serve(prefix(index))
    assert len(copies.folder.blobs) == 17 * 4
    assert engine.manager.core.num_evicted == 0


def test_a_block_that_is_being_written_is_not_overwritten():
    engine, copies = start(num_host_blocks=8)
    copies.store.hangs_at_a_write = True
    engine.add("first", prefix(0), 1)
    run_until(engine, lambda: copies.store.is_hung)
    assert engine.manager.reset_prefix_cache()
    for index in range(1, 4):
        engine.serve(prefix(index))
    copies.store.is_hung = False
    run_until(engine, lambda: not copies.store.jobs)
    assert start(copies.folder)[0].serve(prefix(0)) == 16


def test_a_full_disk_gets_only_what_is_likely_to_be_read_until_a_stop():
    engine, copies = start(folder := Folder())
    folder.lowest_value = 0.0
    answer_for_a_while(engine, prefix(59))
    assert len(folder.blobs) == 4, "at first, all is presumed to be reused"
    engine.drain()
    for index in range(300):
        engine.serve([index % 50 + 10, index // 50] + [0] * 15)
    num_written = len(folder.blobs)
    num_jobs = copies.store.num_jobs
    answer_for_a_while(engine, prefix(60))
    assert copies.store.num_jobs == num_jobs
    engine.drain()
    assert len(folder.blobs) == num_written
    copies.disk.core.flush()
    engine.drain()
    assert start(folder)[0].serve(prefix(60)) == 64


def test_a_prefixs_value_falls_towards_its_end_and_rises_with_each_use():
    engine, copies = start()
    engine.serve(prefix(0))
    first = list(copies.folder.values.values())
    engine.serve(prefix(0))
    second = list(copies.folder.values.values())
    assert first == sorted(set(first), reverse=True)
    assert min(second) > max(first)
    assert copies.seen["blocks written"] == 4


def test_what_a_client_releases_or_withholds_is_not_written():
    engine, copies = start()
    engine.serve(prefix(0), xargs={"kvtide_release": 1})
    engine.serve(prefix(1), xargs={"kv_transfer_params": {"max_offload_tokens": 32}})
    assert len(copies.folder.blobs) == 2


@pytest.mark.parametrize("is_async", [False, True])
def test_after_a_connectors_load_the_disk_is_only_read(is_async):
    tiers, folder = with_disk(40), folder_with(prefix(0))
    engine = CheckedEngine("kvtide", 41, **tiers, **SIZES, kv_transfer_config=transfer_config())
    _, users = engine.scheduler.connector.sub_connectors
    kinds = [partial(DiskTransfers, folder=folder), transfers.NoTransfers]
    copies, _ = transfers.Multi(engine, kinds=kinds).children
    copies.chance_of_ending = copies.index.chance_of_ending = copies.store.chance_of_ending = 1
    engine.scheduler.connector.loads = users.loads
    engine.serve(prefix(1))
    assert len(folder.blobs) == 8

    users.offers["loaded"] = (32, is_async)
    engine.add("loaded", prefix(2), 1)
    engine.drain()
    assert engine.serve(prefix(2, 90)) == 64, "these blocks depend on the loaded ones"
    assert engine.serve(prefix(0)) == 64
    copies.disk.core.flush()
    engine.drain()
    assert len(folder.blobs) == 8


def test_an_image_that_an_encoder_connector_may_load_ends_the_writes():
    engine, copies = start()
    engine.add_encoder(cache_size=64)
    engine.serve(prefix(0), mm_features=[image("computed here", 4, 8)])
    with patched(engine.scheduler, "ec_connector", Mock()):
        engine.add("text", prefix(1), 1)
    engine.drain()
    assert len(copies.folder.blobs) == 8
    with patched(engine.scheduler, "ec_connector", Mock()):
        engine.add("image", prefix(2), 1, mm_features=[image("loaded", 4, 8)])
    engine.drain()
    assert len(copies.folder.blobs) == 8


def test_a_refused_write_ends_its_prompts_writes():
    engine, copies = start(num_host_blocks=8)
    copies.store.refusal = Outcome.THROTTLED
    engine.serve(prefix(0))
    assert copies.store.num_jobs == 2, "one keep, and one write of one block"


def test_a_pause_does_not_wait_long_for_writes():
    engine, copies = start()
    copies.store.hangs_at_a_write = True
    engine.add("a", prefix(0), 1)
    run_until(engine, lambda: copies.store.is_hung)
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    run_until(engine, lambda: not engine.scheduler.has_requests())
    assert copies.disk.core.has_work


def test_routers_are_told_what_is_written_and_what_is_gone():
    engine, copies = start(**EVENTS)
    router = Router.behind(engine)
    router.follows_host = True
    engine.serve(prefix(0))
    assert router.on_disk == router.index
    assert len(router.on_disk) == 4
    copies.folder.blobs.clear()
    copies.store.refusal = Outcome.DECLINED
    engine.serve(prefix(0))
    assert not router.on_disk


# Options


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"disk": "2TiB", "host": "1GiB"}, 'also needs "disk_path", its folder'),
        ({"disk": "2TiB", "disk_path": "/a"}, 'also needs "host"'),
        ({"disk_write_rate": "1GB"}, 'also needs "disk", .*, and "disk_path", .*, and "host"'),
        ({"disk": "50%"}, "\"disk\": '50%' is not a size"),
        ({"disk_write_rate": "0/s"}, "more than nothing"),
        ({"disk_path": " "}, "must be some text"),
    ],
)
def test_options_that_are_refused(options, refusal):
    with pytest.raises(ValueError, match=refusal):
        Options.parse(options)


@pytest.mark.parametrize("rate", ["200MB", "200 MB/s", 200_000_000])
def test_a_write_rate_is_a_size_a_second(rate):
    options = {"host": "1GiB", "disk": "1TiB", "disk_path": "/a", "disk_write_rate": rate}
    assert Options.parse(options).disk_bytes_per_second == 200_000_000
