"""A replay of a node: what placement lost, and what another would gain."""

import json
import random

import pytest

from kvtide.cli import main
from kvtide.replay._geometry import Geometry
from kvtide.replay._recording import Origin, format_header, format_row
from kvtide.replay._requests import Span

NUM_CHATS, NUM_TURNS = 12, 6


def turns():
    """Chats that take turns in no fixed order. Each turn adds four ids to a shared first one."""
    order, ids = [*range(NUM_CHATS)] * NUM_TURNS, [["system"] for _ in range(NUM_CHATS)]
    random.Random(0).shuffle(order)
    for number, chat in enumerate(order):
        ids[chat] += [f"{number} {part}" for part in range(4)]
        yield number, chat, list(ids[chat])


@pytest.fixture
def replay(capsys):
    def run(*arguments):
        assert main(["replay", *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else " ".join(out.split())

    return run


@pytest.fixture
def trace(tmp_path):
    rows = [
        {"timestamp": 1000 * number, "input_length": 512 * len(ids), "hash_ids": ids}
        for number, _, ids in turns()
    ]
    (path := tmp_path / "trace").write_text(json.dumps(rows))
    return path


def recordings(folder, rank_of):
    """Two ranks' files, each with the hits of an engine that evicts nothing."""
    layout, computed = Geometry.dense(512).layout(1000, "adaptive"), [set(), set()]
    files = [[format_header(layout, 0, 8192, Origin(rank, 2, "key"))] for rank in range(2)]
    for number, chat, ids in turns():
        rank, span = rank_of(number, chat), Span(*(1000 * number + ms for ms in (0, 1, 900)))
        hit = 512 * len(computed[rank].intersection(ids))
        files[rank].append(format_row(span, 512 * len(ids), 1, hit, ids, None))
        computed[rank].update(ids)
    for rank, lines in enumerate(files):
        (folder / f"{rank}.jsonl").write_bytes(b"".join(lines))
    return sorted(folder.iterdir())


def test_stock_placement_loses_turns_to_other_ranks_and_adaptive_keeps_them(replay, trace):
    result = replay(trace, "--ranks", 4, "--sizes", "100k", "--concurrency", 8, "--json")
    (pool,), ceiling = result["pools"], result["max_hit_rate"]
    assert pool["placements"]["stock"] == pool["lru"]["hit_rate"] < ceiling - 0.2
    assert pool["placements"]["adaptive"] == pool["adaptive"]["hit_rate"] > ceiling - 0.05
    for run in (pool["lru"], pool["adaptive"]):
        missed = run["missed_tokens"]
        assert run["hit_tokens"] + sum(missed.values()) == result["prompt_tokens"]
        assert run["hit_tokens"] + missed["other_rank"] == round(ceiling * result["prompt_tokens"])


def test_ranks_add_their_memory(replay, trace):
    one, four = (
        replay(trace, "--ranks", n, "--sizes", "50k", "--json")["pools"][0] for n in (1, 4)
    )
    assert one["adaptive"]["hit_rate"] + 0.1 < four["adaptive"]["hit_rate"]
    assert four["adaptive"]["hit_rate"] <= four["optimum_hit_rate"]
    assert (one["placements"], "other_rank" in one["lru"]["missed_tokens"]) == ({}, False)


def test_recordings_show_what_their_placement_lost(replay, tmp_path):
    files = recordings(tmp_path, lambda number, chat: number % 2)
    result = replay(*files, "--sizes", "512k", "--json")
    recorded, placements = result["recorded"], result["pools"][0]["placements"]
    assert placements["recorded"] == recorded["hit_rate"] < placements["adaptive"] - 0.1
    assert recorded["other_rank_rate"] == pytest.approx(
        result["max_hit_rate"] - recorded["hit_rate"]
    )
    report = replay(tmp_path, "--sizes", "512k")
    assert f"Placement lost {recorded['other_rank_rate']:.1%}" in report
    assert "RECORDED STOCK ADAPTIVE GAIN" in report
    assert "RECORDED" not in replay(tmp_path, "--sizes", "512k", "--ranks", 3)


def test_chats_that_kept_their_ranks_lost_only_the_shared_prompt_once(replay, tmp_path):
    result = replay(*recordings(tmp_path, lambda number, chat: chat % 2), "--sizes", "1M", "--json")
    assert result["recorded"]["other_rank_rate"] == pytest.approx(512 / result["prompt_tokens"])


def test_a_disk_holds_what_memory_cannot_and_serves_every_rank(replay, trace, tmp_path):
    options = ("--ranks", 2, "--sizes", "16k", "--host", "0,16k", "--disk", "0,1M")
    result = replay(trace, *options, "--json")
    _, host, disk = result["pools"]
    assert (host["disk_blocks"], disk["disk_blocks"]) == (0, 1953)
    assert host["adaptive"]["hit_rate"] + 0.1 < result["max_hit_rate"] == disk["lru"]["hit_rate"]
    assert min(disk["placements"].values()) > result["max_hit_rate"] - 0.05
    assert min(disk["adaptive"]["missed_tokens"].values()) >= 0
    assert "POOL HOST DISK LRU" in replay(trace, *options, "--plot", tmp_path / "chart.svg")
    assert "host 16k, disk 1M" in (tmp_path / "chart.svg").read_text()
