"""The option `record` under vLLM's real scheduler, and the replay of what it writes."""

import json
import os
import pickle
import random
import stat
import subprocess
import sys
import time

import pytest
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from kvtide.cli import main
from kvtide.replay._geometry import Geometry
from kvtide.replay._recording import Origin
from kvtide.replay._trace import load_trace
from kvtide.vllm import _record
from kvtide.vllm._record import Recorder, Server
from support.bare_scheduler import (
    attention_group,
    build_scheduler,
    engine_config,
    new_request,
    stock_hasher,
)
from support.oracle.models import hybrid, window_group

LAYOUT = Geometry.dense(16).layout(100, "adaptive")
HASHES = [bytes([it]) * 32 for it in range(3)]
VERSION_1 = """\
{"kvtide_recording":1,"block_bytes":4096,"step_tokens":2048,"layout":{"num_blocks":40,"groups":[\
{"kind":{"name":"full attention"},"block_size":16,"is_cached":true,"is_zeroed":false,\
"max_blocks_per_request":null,"same_step_hits":true},\
{"kind":{"name":"sliding window","lookback":23,"extra_retained":0},"block_size":16,\
"is_cached":true,"is_zeroed":false,"max_blocks_per_request":9,"same_step_hits":true}],\
"hash_block_size":16,"hash_lookahead":0,"partial_hash_hits":false,"shared_prefix_checkpoint":false,\
"retention_interval":0,"extra_checkpoints":true,"min_last_chunk":0,"max_steps_in_flight":2,\
"eviction":"adaptive","detached_checkpoints":false}}
{"timestamp":5.0,"start":5.2,"end":90.1,"input_length":20,"output_length":14,"hit_length":0,\
"hash_ids":["8f14e45fceea167a","c9f0f895fb98ab91"]}
{"timestamp":95,"start":96,"end":99,"input_length":40,"output_length":1,"hit_length":32,\
"hash_ids":["8f14e45fceea167a","c9f0f895fb98ab91"]}
"""


@pytest.fixture
def replay(capsys):
    def run(path, *options, status=0):
        capsys.readouterr()
        assert main(["replay", str(path), "--json", *options]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(_record.logger, "handlers", [caplog.handler])
    caplog.set_level("INFO", _record.logger.name)
    return caplog


def recording_scheduler(path, num_blocks=100, groups=None, **engine_args):
    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"record": str(path)}}
    config = engine_config("kvtide", additional_config=options, **engine_args)
    return build_scheduler(config, num_blocks, groups)


def chat(scheduler, clock, hash_size, num_requests=400):
    """Sixteen clients, with a step each millisecond. Returns the number of preemptions."""
    rng, hasher, ended, running = random.Random(0), stock_hasher(hash_size), [], {}
    chats = [[] for _ in range(48)]
    while len(ended) < num_requests:
        clock[0] += 0.001
        for client in set(range(16)) - running.keys():
            if len(ended) + len(running) < num_requests and rng.random() < 0.1:
                history = rng.choice(chats[client::16])
                if not 0 < len(history) < 300:
                    history[:] = [7] * 70
                history += rng.choices(range(999), k=rng.randint(4, 40))
                name = str(len(ended) + len(running))
                request = new_request(name, list(history), rng.randint(1, 60), hasher)
                scheduler.add_request(request)
                running[client] = request, history
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        is_chunk = [scheduler.requests[name].is_prefill_chunk for name in names]
        sampled = [[] if it else [rng.randrange(999)] for it in is_chunk]
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
        for client, (request, history) in list(running.items()):
            if request.is_finished():
                history += request.output_token_ids
                ended.append(running.pop(client)[0])
    return sum(request.num_preemptions for request in ended)


@pytest.mark.parametrize(
    ("groups", "num_blocks", "settings"),
    [
        ([attention_group(16)], 150, {}),
        ([attention_group(16)], 350, {}),
        ([attention_group(32), window_group(16, 40)], 300, {}),
        (hybrid(64), 250, {"prefix_match_unit": 16}),
    ],
    ids=["preempting", "dense", "window", "hits inside blocks"],
)
def test_a_replay_hits_what_the_engine_did(groups, num_blocks, settings, tmp_path, replay):
    scheduler = recording_scheduler(tmp_path / "trace", num_blocks, groups, **settings)
    clock = [time.monotonic()]

    def tick():
        clock[0] += 2e-6
        return clock[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", tick)
        num_preemptions = chat(scheduler, clock, 16)
    scheduler.shutdown()
    result = replay(tmp_path / "trace")
    own = next(pool for pool in result["pools"] if pool["blocks"] == num_blocks)
    num_missed = sum(scheduler.kv_cache_manager.missed_tokens.values())
    assert result["requests"] == 400
    assert result["recorded"]["hit_rate"] == pytest.approx(1 - num_missed / result["prompt_tokens"])
    assert own["adaptive"]["hit_rate"] == pytest.approx(result["recorded"]["hit_rate"], abs=0.02)
    assert own["adaptive"]["hit_rate"] < result["max_hit_rate"] - 0.05
    assert num_preemptions or num_blocks > 150
    assert load_trace(tmp_path / "trace").recorded.geometry.template == (
        scheduler.kv_cache_manager.layout
    )


def test_a_request_that_never_ran_has_no_row(tmp_path):
    scheduler = recording_scheduler(tmp_path / "trace")
    for name in ("ran", "waited"):
        scheduler.schedule()
        scheduler.add_request(new_request(name, [1] * (20 + len(name)), 9, stock_hasher(16)))
    scheduler.finish_requests(["ran", "waited"], RequestStatus.FINISHED_ABORTED)
    scheduler.shutdown()
    assert [it[:2] for it in load_trace(tmp_path / "trace").requests] == [(23, 0)]


def test_the_retry_of_an_aborted_prompt_hits_only_what_was_computed(tmp_path, replay):
    scheduler = recording_scheduler(tmp_path / "trace", max_num_batched_tokens=256)
    for name in ("aborted", "retried"):
        scheduler.add_request(new_request(name, [1] * 500, 1, stock_hasher(16)))
        step, answer = scheduler.schedule(), [] if name == "aborted" else [0]
        scheduler.update_from_output(step, ModelRunnerOutput([name], sampled_token_ids=[answer]))
        scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    scheduler.shutdown()
    result = replay(tmp_path / "trace", "--sizes", "10k")
    assert result["recorded"]["hit_rate"] == result["pools"][0]["lru"]["hit_rate"] == 256 / 1000


def test_a_recording_is_replayed_with_its_engines_host_tier_too(tmp_path, replay):
    (path := tmp_path / "trace").write_text(
        VERSION_1.replace('"eviction"', '"num_host_blocks":90,"eviction"')
    )
    result = replay(path, "--sizes", "160KiB")
    assert result["recorded"]["host_tokens"] == 90 * 16
    assert [it["host_blocks"] for it in result["pools"]] == [0, 90]


def test_no_hit_is_replayed_across_a_reset(tmp_path, replay):
    scheduler = recording_scheduler(tmp_path / "trace")
    for name in "abcd":
        assert name != "c" or scheduler.reset_prefix_cache()
        scheduler.add_request(new_request(name, [1] * 40, 1, stock_hasher(16)))
        step = scheduler.schedule()
        scheduler.update_from_output(step, ModelRunnerOutput([name], sampled_token_ids=[[0]]))
    scheduler.shutdown()
    result = replay(tmp_path / "trace")
    assert result["recorded"]["hit_rate"] == result["max_hit_rate"] == 2 * 32 / (4 * 40)


def serve(scheduler, name, prompt, num_output=1, num_steps=1):
    scheduler.add_request(new_request(name, prompt, num_output, stock_hasher(16)))
    for _ in range(num_steps):
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        answers = ModelRunnerOutput(names, sampled_token_ids=[[0] for _ in names])
        scheduler.update_from_output(step, answers)


def test_a_request_that_runs_across_a_reset_hits_before_it_and_is_hit_after_it(tmp_path, replay):
    scheduler = recording_scheduler(tmp_path / "trace")
    serve(scheduler, "before", [1] * 40)
    serve(scheduler, "across", [1] * 70, num_output=3)
    assert scheduler.reset_prefix_cache(reset_running_requests=True)
    serve(scheduler, "after", [1] * 70, num_steps=3)
    scheduler.shutdown()
    result = replay(tmp_path / "trace")
    assert result["recorded"]["hit_rate"] == result["max_hit_rate"] == (32 + 64) / 180


def ranks_of_a_server(path, num_ranks, **engine_args):
    """Schedulers whose configs have made the trip that vLLM's make to its engines."""
    options = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"record": str(path)}}
    engine_args |= {"additional_config": options, "data_parallel_size": num_ranks}
    sent = pickle.dumps(engine_config("kvtide", **engine_args))
    for rank in range(num_ranks):
        config = pickle.loads(sent)
        config.parallel_config.data_parallel_index = rank
        config.parallel_config.reconfigure_for_independent_dp_rank()
        config.__post_init__()
        yield build_scheduler(config, 100)


def test_a_servers_ranks_share_a_key_that_is_nowhere_to_be_read(tmp_path):
    ranks = list(ranks_of_a_server(tmp_path / "trace.jsonl", 2))
    serve(ranks[0], "first", [1] * 40)
    # A reset of the one rank leaves what the other has.
    assert ranks[1].reset_prefix_cache()
    serve(ranks[1], "second", [1] * 70)
    for scheduler in ranks:
        scheduler.shutdown()
    first, second = (trace := load_trace(tmp_path)).rows
    assert (first.rank, second.rank, trace.recorded.num_ranks, trace.warnings) == (0, 1, 2, [])
    assert first.request.prefixes == second.request.prefixes[:2]
    assert "had 2 ranks" in load_trace(tmp_path / "trace.jsonl").warnings[0]
    config = ranks[0].vllm_config
    key = config.scheduler_config.server.key
    shown = f"{config!r} {vars(config.scheduler_config)} {(tmp_path / 'trace.jsonl').read_text()}"
    assert key.hex() not in shown
    assert repr(key) not in shown


def test_ranks_whose_hashes_are_seeded_apart_are_not_said_to_share_a_key(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    for scheduler in ranks_of_a_server(tmp_path / "t.json", 2, prefix_caching_hash_algo="xxhash"):
        serve(scheduler, "request", [1] * 40)
        scheduler.shutdown()
    assert "under 2 keys" in load_trace(tmp_path).warnings[0]


def test_steps_are_sampled_with_their_work_and_their_time(tmp_path, monkeypatch):
    scheduler = recording_scheduler(tmp_path / "trace", max_num_seqs=7)
    scheduler.add_request(new_request("a", [1] * 40, 4, stock_hasher(16)))
    now = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        for seconds in (0.06, 0.06, 0.03, 0.03):
            step = scheduler.schedule()
            now += seconds
            scheduler.update_from_output(step, ModelRunnerOutput(["a"], sampled_token_ids=[[0]]))
    scheduler.shutdown()
    recorded = load_trace(tmp_path / "trace", max_rows=2).recorded
    assert recorded.steps == [(0.06, 1, 40, 800, 40), (0.03, 1, 1, 41, 42)]
    assert recorded.max_num_seqs == 7


@pytest.mark.parametrize(("executor", "seconds"), [("uni", 0.5), ("mp", 0.75)])
def test_a_step_that_the_engines_thread_computes_is_not_charged_for_the_next(
    executor, seconds, tmp_path, monkeypatch
):
    settings = {"async_scheduling": True, "distributed_executor_backend": executor}
    scheduler = recording_scheduler(tmp_path / "trace", **settings)
    scheduler.add_request(new_request("a", [1] * 40, 2, stock_hasher(16)))
    now, steps = int(time.monotonic()) + 1, []
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        for elapsed in (0.5, 0.25):
            steps.append(scheduler.schedule())
            now += elapsed
        for step in steps:
            scheduler.update_from_output(step, ModelRunnerOutput(["a"], sampled_token_ids=[[0]]))
    scheduler.shutdown()
    assert [step.seconds for step in load_trace(tmp_path / "trace").recorded.steps] == [seconds]


def open_recorder(path):
    return Recorder(str(path), LAYOUT, 0, 64, Origin(), Server().key)


def record(recorder, num_requests):
    for _ in range(num_requests):
        recorder.on_arrival("secret name", 40)
        recorder.on_start("secret name", 0)
        recorder.on_end("secret name", 50, HASHES)


def test_ids_cannot_be_matched_with_hashes_or_with_another_recording(tmp_path):
    for _ in range(2):
        record(recorder := open_recorder(tmp_path / "trace.jsonl"), 2)
        recorder.close()
    files = sorted(tmp_path.iterdir())
    assert [it.name for it in files] == ["trace.1.jsonl", "trace.jsonl"]
    rows = [[json.loads(line) for line in it.read_text().splitlines()[1:]] for it in files]
    assert [one["hash_ids"] == two["hash_ids"] for one, two in rows] == [True, True]
    assert len({it for file in rows for it in file[0]["hash_ids"]}) == 6
    assert "secret" not in files[0].read_text()
    assert stat.S_IMODE(files[0].stat().st_mode) == 0o600


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 4), ("MAX_BLOCKS", 14)])
def test_a_recording_ends_at_its_limit(tmp_path, monkeypatch, log, limit, value):
    monkeypatch.setattr(_record, limit, value)
    record(recorder := open_recorder(tmp_path / "trace"), 9)
    recorder.close()
    assert len(load_trace(tmp_path / "trace").rows) == 4
    assert "the limits are" in log.text


def test_a_disk_that_hangs_ends_the_recording_and_never_blocks(tmp_path, monkeypatch, log):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as pipe:
        monkeypatch.setattr(_record, "_create", lambda name: (name, os.fdopen(writer, "wb")))
        monkeypatch.setattr(_record, "_MAX_BACKLOG", 4000)
        record(recorder := open_recorder("trace"), 5000)
        assert "the disk does not keep up" in log.text
        monkeypatch.setattr(_record, "_SECONDS_TO_CLOSE", 0)
        recorder.close()
        assert 1000 <= pipe.read().count(b"\n") < 2000
    monkeypatch.undo()
    recorder.close()


FULL_DISK = """
import resource, sys, time
from kvtide.replay._geometry import Geometry
from kvtide.vllm._record import Origin, Recorder
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
recorder = Recorder(sys.argv[1], Geometry.dense(16).layout(100, "lru"), 0, 64, Origin(), b"")
for _ in range(100):
    recorder.on_arrival("r", 40), recorder.on_start("r", 0), recorder.on_end("r", 40, [b"1", b"2"])
recorder.close()
print("still serving")
"""


def test_a_full_disk_ends_the_recording_which_still_replays(tmp_path, replay):
    command = [sys.executable, "-c", FULL_DISK, tmp_path / "trace"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "still serving\n"
    assert result.stderr.startswith("kvtide has stopped recording to")
    assert (tmp_path / "trace").stat().st_size == 2000
    assert 5 < replay(tmp_path / "trace")["requests"] < 15


def test_a_bad_setting_is_refused_at_start_up(tmp_path):
    for name, message in [
        (f"{tmp_path}/missing/trace", "cannot record to .*No such file"),
        ("~no-such-user/trace", "cannot record to .*home directory"),
        (f"{tmp_path}/{'x' * 300}", "cannot record to .*too long"),
        (f"{tmp_path}/trace.jsonl.gz", "writes plain text"),
        (f"{tmp_path}/new/", "must name a file"),
        (str(tmp_path), "must name a file"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_recorder(name)
    with pytest.raises(ValueError, match="needs prefix caching"):
        recording_scheduler(tmp_path / "trace", enable_prefix_caching=False)
    assert not list(tmp_path.iterdir())


def test_a_file_of_the_first_version_replays_wherever_its_last_row_is_cut(tmp_path, replay):
    (path := tmp_path / "trace").write_text(VERSION_1)
    result = replay(path, "--sizes", "160KiB")
    assert result["recorded"] == {
        "tokens": 640,
        "blocks": 40,
        "eviction": "adaptive",
        "hit_rate": 32 / 60,
        "host_tokens": 0,
        "ranks": 1,
        "other_rank_rate": 0,
    }
    assert [(it["blocks"], it["adaptive"]["hit_tokens"]) for it in result["pools"]] == [(40, 32)]
    for end in range(VERSION_1.rindex("{") + 1, len(VERSION_1) - 1):
        path.write_text(VERSION_1[:end])
        trace = load_trace(path)
        assert (len(trace.rows), trace.left_out) == (1, {"cut short": 1})


def test_hits_that_the_recording_cannot_explain_are_pointed_out(tmp_path, replay):
    (path := tmp_path / "trace").write_text(VERSION_1)
    assert replay(path)["warnings"] == []
    path.write_text(VERSION_1.replace("8f14", "0000", 1))
    assert "hit prefixes that no recorded request had computed" in replay(path)["warnings"][0]


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ('recording":1', 'recording":3', [], "version 3, and this kvtide reads up to version 2"),
        ('"lookback":23', '"lookback":-1', [], "layout in this header is damaged"),
        ("sliding window", "sliding door", [], "layout in this header is damaged"),
        ('"end":90.1,', '"end":90.1', [], "line 2: this row is not valid JSON"),
        ('"end":90.1', '"end":1', [], "line 2: timestamp, start and end must be in that order"),
        ('"output_length":14', '"output_length":1', [], "line 2: 21 tokens have no 2 blocks"),
        (VERSION_1.partition("\n")[0], "", [], "its first line is missing"),
        ("", "", ["--block-size", "16"], "Drop --model and --block-size"),
        ("", "", ["--concurrency", "2"], "Drop --concurrency"),
    ],
    ids=range(9),
)
def test_what_does_not_fit_a_recording_is_refused(old, new, options, message, tmp_path, replay):
    (tmp_path / "trace").write_text(VERSION_1.replace(old, new))
    assert message in replay(tmp_path / "trace", *options, status=1)
