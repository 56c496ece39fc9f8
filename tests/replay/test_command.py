"""`kvtide replay`, as it is typed."""

import json
import os
import pty
import subprocess
import sys

import pytest

from kvtide._sizes import format_tokens, parse_tokens
from kvtide.cli import _progress, main

# 2 KiB for a token, and 3 groups of states that each fill a block of 576 tokens.
HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
DENSE = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 256}
RUN = "import sys; from kvtide.cli import main; status = main()"


@pytest.fixture
def replay(capsys):
    def run(*arguments, status=0):
        assert main(["replay", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def trace(tmp_path):
    def write(*prompts, tail=100, name="trace.jsonl"):
        """A letter stands for an id. Each prompt has a tail that no other shares."""
        rows = [
            {"input_length": 512 * len(ids) + tail, "hash_ids": [*ids, number]}
            for number, ids in enumerate(prompts)
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return write


@pytest.fixture
def model(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path / "config.json"

    return write


def test_every_token_is_a_hit_or_has_a_cause(replay, trace):
    # Three usable blocks: "cd" and its tail push "ab" out, and "efg" with its tail does not fit.
    result = replay(trace("ab", "cd", "efg", "ab", "ab"), "--sizes", "2048,1M", "--json")
    small, large = result["pools"]
    total = 11 * 512 + 500
    assert result["prompt_tokens"] == total
    assert small["lru"] == {
        "hit_rate": 1024 / total,
        "hit_tokens": 1024,
        "missed_tokens": {
            "never_seen": 2048,
            "evicted": 1024,
            "state_missing": 0,
            "unaligned_tail": 400,
            "too_long": 1636,
        },
    }
    assert (small["requests_too_long"], large["requests_too_long"]) == (1, 0)
    assert small["optimum_hit_rate"] == result["max_hit_rate"] == 2048 / total
    assert large["lru"] == large["adaptive"]
    assert large["lru"]["hit_tokens"] == 2048


def test_a_host_tier_adds_to_the_pool_and_vllms_offloading_does_not(replay, trace):
    """Twelve prompts of four blocks take turns, and each tier has 32 blocks."""
    prompts = [[f"{number}{it}" for it in "abcd"] for number in range(12)]
    options = ("--sizes", "16384", "--host", "0,16384,1M", "--json")
    result = replay(trace(*prompts * 3), *options)
    none, equal, large = result["pools"]
    assert [it["host_blocks"] for it in result["pools"]] == [0, 32, 1953]
    assert none["lru"]["hit_tokens"] == equal["lru"]["hit_tokens"] == 0
    assert none["adaptive"]["hit_rate"] < result["max_hit_rate"] == equal["adaptive"]["hit_rate"]
    assert equal["optimum_hit_rate"] == large["lru"]["hit_rate"] == result["max_hit_rate"]
    assert "LRU stands for vLLM's offloading" in result["assumptions"][-1]


def test_the_table_and_the_chart_name_each_host_tier(replay, trace, model, tmp_path):
    options = ("--model", model(DENSE), "--sizes", "1MiB,1GiB", "--host", "0", "--host", "2GiB")
    lines = replay(trace("ab", "ab"), *options, "--block-size", 16, "--plot", tmp_path / "c.svg")
    assert "POOL MEMORY HOST MEMORY LRU" in " ".join(lines.split())
    assert "524k 1 GiB 1.05M 2 GiB 45.6% 45.6%" in " ".join(lines.split())
    assert "Adaptive (kvtide), host 1.05M" in (tmp_path / "c.svg").read_text()


def test_the_table(replay, trace):
    lines = replay(trace("ab", "cd", "efg", "ab", "ab"), "--sizes", "1M", "--sizes=2048")
    rows = [line.split() for line in lines.splitlines()]
    assert ["POOL", "LRU", "ADAPTIVE", "OPTIMUM"] in rows
    assert ["1M", "33.4%", "33.4%", "33.4%"] in rows
    assert ["2.05k", "lru", "33.4%", "16.7%", "6.5%", "26.7%"] in rows
    assert "TOO LONG: requests that do not fit" in lines


@pytest.mark.parametrize("config", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_the_synthetic_workload_at_the_usual_sizes(replay, model, config):
    result = replay("--model", model(config), "--json")
    pools = result["pools"]
    tiers = ("--sizes", f"{pools[0]['bytes']}B", "--host", f"{3 * pools[0]['bytes']}B")
    (tiered,) = replay("--model", model(config), *tiers, "--concurrency", 4, "--json")["pools"]
    assert tiered["adaptive"]["hit_rate"] > pools[1]["adaptive"]["hit_rate"]
    assert [it["bytes"] for it in pools] == [pools[0]["bytes"] << n for n in range(len(pools))]
    for pool in pools:
        assert pool["requests_too_long"] == 0
        for run in (pool["lru"], pool["adaptive"]):
            assert 0 < run["hit_rate"] <= pool["optimum_hit_rate"] <= result["max_hit_rate"]
            assert min(run["missed_tokens"].values()) >= 0
            assert run["hit_tokens"] + sum(run["missed_tokens"].values()) == result["prompt_tokens"]
    assert pools[0]["lru"]["hit_rate"] < 0.5 * pools[-1]["lru"]["hit_rate"]


def test_of_three_siblings_the_second_finds_no_state_and_the_third_hits(replay, trace, model):
    result = replay(trace("abcXX", "abcYY", "abcZZ"), "--model", model(HYBRID), "--json")
    assert result["block_size"] == 576
    run = result["pools"][-1]["lru"]
    assert run["hit_tokens"] == run["missed_tokens"]["state_missing"] == 2 * 576


def test_a_next_turn_finds_its_state_though_a_block_ends_in_the_last_id(replay, trace, model):
    result = replay(trace("ab", "abcd", tail=400), "--model", model(HYBRID), "--json")
    run = result["pools"][-1]["lru"]
    assert (run["hit_tokens"], run["missed_tokens"]["state_missing"]) == (576, 0)


@pytest.mark.parametrize(("block_size", "hit"), [(16, 1536), (500, 1500), (1024, 1024)])
def test_blocks_need_not_be_as_long_as_ids(replay, trace, block_size, hit):
    result = replay(trace("abcX", "abcY"), "--block-size", block_size, "--sizes", "1M", "--json")
    assert result["pools"][0]["lru"]["hit_tokens"] == hit


def test_a_chunk_that_straddles_two_blocks_needs_room_for_both(replay, model, tmp_path):
    (path := tmp_path / "log").write_text('{"prompt": [1], "output_length": 20000}')
    config = model(DENSE | {"layer_types": ["chunked_attention"], "attention_chunk_size": 700})
    options = ("--model", config, "--block-size", 9000, "--sizes", "18k,27k", "--json")
    assert [it["requests_too_long"] for it in replay(path, *options)["pools"]] == [1, 0]


def test_a_log_of_token_ids(replay, tmp_path):
    prompts = [[*range(50)], [*range(40), 0, 0, 0]]
    (path := tmp_path / "log").write_text(json.dumps([{"prompt": it} for it in prompts]))
    for options, hit in [((), 32), (("--block-size", 5), 40)]:
        assert replay(path, *options, "--json")["pools"][-1]["lru"]["hit_tokens"] == hit


def test_a_model_turns_tokens_into_bytes_and_back(replay, trace, model):
    def sizes(*options):
        result = replay(trace("a"), "--model", model(DENSE), "--json", *options)
        return [(pool["tokens"], pool["bytes"]) for pool in result["pools"]]

    assert sizes("--sizes", "1 GiB, 512k") == [(512_000, 512_000 * 2048), (2**19, 2**30)]
    assert sizes("--sizes", "1g", "--kv-cache-dtype", "fp8") == [(2**20, 2**30)]


def test_a_size_with_a_bare_letter_is_printed_with_its_unit(replay, trace, model):
    report = replay(trace("a"), "--model", model(DENSE), "--sizes", "48M,48MiB,1G")
    assert "In --sizes, 48M is 48,000,000 tokens, 1G is 1,073,741,824 bytes." in report


def test_the_report_says_when_answers_are_missing(replay, trace):
    assert "2 of the answers are not in the trace" in replay(trace("ab", "ab"))


@pytest.mark.parametrize(
    ("text", "n"),
    [("500k", 500_000), ("0.5M", 500_000), ("1m", 10**6), ("1e6", 10**6), ("4_096 Tokens", 4096)],
)
def test_tokens_read_as_people_type_them(text, n):
    assert parse_tokens(text) == n


def test_a_long_run_of_spaces_is_not_searched_again_and_again():
    assert parse_tokens("5" + " " * 10**6 + "x") is None


@pytest.mark.parametrize(
    ("n", "text"), [(999, "999"), (1000, "1k"), (999_936, "1M"), (1_250_000, "1.25M")]
)
def test_tokens_are_printed_to_three_digits(n, text):
    assert format_tokens(n) == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes", "24GiB"], "needs --model"),
        (["--sizes", "lots"], "like 500k, 1M or 24GiB"),
        (["--sizes", "50%"], "not a pool size"),
        (["--sizes", "1,000,000"], "write 1M"),
        (["--sizes", "24"], "'24' is 0 blocks of 512 tokens"),
        (["--sizes", "99999999M"], "to 67,108,864"),
        (["--sizes", ","], "from 1 to 64 sizes"),
        (["--host", "150GiB"], "needs --model"),
        (["--disk", "10M"], "--disk needs a host tier"),
        (["--host", "24"], "'24' is 0 blocks of 512 tokens"),
        (["--sizes", "1M,2M", "--host", ",".join(f"{n}M" for n in range(1, 34))], "more than 64"),
        (["--tokens-per-id", "0"], "--tokens-per-id must be a whole number"),
        (["--tokens-per-id", "64"], "Every row fits --tokens-per-id 512"),
        (["--concurrency", "0"], "--concurrency must be a whole number"),
        (["--block-size", "x"], "--block-size must be a whole number"),
        (["--kv-cache-dtype", "fp8"], "needs --model"),
        (["--plot", "chart.gif"], "ends in .png, .svg, .pdf"),
        (["--plot", "nowhere/chart.png"], "there is no folder 'nowhere'"),
        (["--model", "./missing/config.json"], "No such file"),
    ],
)
def test_bad_options_are_refused(replay, trace, arguments, message):
    assert message in replay(trace("ab"), *arguments, status=1)


def test_too_many_blocks_are_refused_before_they_are_hashed(replay):
    assert "Choose a larger --block-size" in replay("--block-size", 1, status=1)


def test_a_files_name_stays_text_in_the_table_and_the_chart(replay, trace, tmp_path):
    path = trace("ab", "ab", name="$\\frac$ <b>\x1b[2J")
    assert "\x1b" not in replay(path, "--plot", tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    for text in ("LRU (stock vLLM)", "Adaptive", "Offline optimum", "frac$ &lt;b&gt;"):
        assert text in chart


def test_without_matplotlib_the_error_says_what_to_install(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in replay("--plot", "chart.png", status=1)


def test_a_log_gets_progress_as_lines(trace, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_LOGS", 0)
    assert main(["replay", str(trace("ab", "abcdefg")), "--sizes", "2k", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["requests"] == 2
    assert err.splitlines()[-1] == "Replaying: 100%"


def test_in_a_terminal_from_a_pipe_with_neither_torch_nor_vllm(trace):
    check = "; assert not {'torch', 'vllm', 'numpy'} & set(sys.modules); sys.exit(status)"
    screen, terminal = pty.openpty()
    result = subprocess.run(
        [sys.executable, "-c", RUN + check, "replay", "/dev/stdin", "--json"],
        input=trace("ab", "ab").read_bytes(),
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    assert result.returncode == 0, shown
    assert b"Reading" in shown
    assert json.loads(result.stdout)["requests"] == 2
