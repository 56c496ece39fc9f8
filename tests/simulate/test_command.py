"""`kvtide simulate`, as its user sees it."""

import json
import os
from dataclasses import replace

import pytest

from kvtide.cli import main
from kvtide.replay._geometry import Geometry
from kvtide.replay._recording import Origin, format_header, format_row, format_step
from kvtide.replay._requests import Span, Step
from kvtide.simulate import _compare

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WINDOWED = LLAMA | {
    "model_type": "qwen3",
    "head_dim": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 16,
    "sliding_window": 1024,
}
HYBRID = LLAMA | {
    "model_type": "qwen3_next",
    "head_dim": 128,
    "num_hidden_layers": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in {"llama": LLAMA, "windowed": WINDOWED, "hybrid": HYBRID}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    (tmp_path / "novel.json").write_text(json.dumps(LLAMA | {"model_type": "novel"}))
    rows = (
        {"input_length": 512 * size + 1, "output_length": 20, "hash_ids": [chat, *range(size)]}
        for size in range(16, 24)
        for chat in range(100, 104)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "recording.jsonl").write_bytes(recording(num_steps=60))
    (tmp_path / "untimed.jsonl").write_bytes(recording(num_steps=0))


def recording(num_steps):
    """A step takes 0.1 s and 1 ms a token. A chat has 100 turns of 5 tokens, with pauses of 2 s."""
    layout = replace(Geometry.dense(16).template, num_blocks=100)
    lines = [format_header(layout, 4096, 256, Origin(max_num_seqs=8))]
    for start in range(0, 300_000, 3000):
        ids = list(map(str, range(20)))
        lines.append(format_row(Span(start, start, start + 1000), 321, 5, 0, ids, None))
    for size in ([1, 100, 256] * num_steps)[:num_steps]:
        lines.append(format_step(Step(0.1 + size / 1000, 1, size, 0, 0)))
    return b"".join(lines)


@pytest.fixture
def simulate(capsys):
    def simulate(arguments):
        assert main(["simulate", *arguments.split(), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        return report | {row["setup"]: row for row in report["results"]}

    return simulate


def test_a_recording_gives_the_step_costs_the_pool_and_the_pauses(simulate):
    report = simulate("recording.jsonl --clients 1 --duration 99")
    assert report["pool_tokens"] == 1600
    for setup in ("Stock", "Stock, tuned", "kvtide"):
        assert report[setup]["requests_per_minute"] == pytest.approx(60 / (2 + 5 * 0.101), rel=0.03)
        assert report[setup]["wait_seconds"]["max"] == pytest.approx(2 * 0.1 + 0.321)


def test_past_the_pool_clients_time_out_unless_there_is_a_host_tier(simulate):
    flags = "trace.jsonl --model llama.json --gpu l40s --pool 14k --clients 4 --duration 20"
    without, tiered = (simulate(f"{flags} --pause 0 --timeout 1.5 --host {n}") for n in (0, "200k"))
    for setup in ("Stock", "kvtide"):
        assert without[setup]["timeouts"] > tiered[setup]["timeouts"]
    assert tiered["Stock"]["hit_rate"] > without["Stock"]["hit_rate"] + 0.3


def test_a_disk_gives_back_what_a_small_host_tier_loses(simulate):
    flags = "trace.jsonl --model llama.json --gpu L40S --pool 14k --host 30k --clients 10"
    # A disk is read only where that is faster than the prefill.
    flags += " --duration 45 --pause 0 --max-wait 0 --disk-speed 30GB"
    without, with_disk = (simulate(f"{flags} --disk {size}") for size in (0, "1M"))
    for setup in ("Stock", "kvtide"):
        assert with_disk[setup]["hit_rate"] > without[setup]["hit_rate"] + 0.1


@pytest.mark.parametrize("model", ["windowed", "hybrid"])
def test_ranks_of_other_kinds_of_model(model, simulate):
    flags = "--ranks 2 --clients 2 --duration 10 --pause 0.5"
    report = simulate(f"trace.jsonl --model {model}.json {flags}")
    assert report["lockstep"] == (model == "hybrid")
    assert "router" in report["Stock, tuned"]["tuning"]
    for setup in ("Stock, tuned", "kvtide"):
        assert report[setup]["hit_rate"] > report["Stock"]["hit_rate"] > 0


def test_the_report_and_the_chart_of_arrivals(tmp_path, capsys):
    flags = (
        "--model llama.json --pool 12k --rate 0.5,20 --duration 10 --p90-wait 2 --plot chart.svg"
    )
    assert main(["simulate", "trace.jsonl", *flags.split()]) == 0
    out = capsys.readouterr().out
    assert "- kvtide: 0.5, but not 20" in out
    assert "8 requests exceed the pool, and are left out" in out
    assert "Requests a second" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trace.jsonl", "give --model"),
        ("untimed.jsonl", "has timed 0 steps"),
        ("recording.jsonl --gpu H200", "--gpu needs --model"),
        ("recording.jsonl --pool 200", "100 of the 100 requests do not fit"),
        ("recording.jsonl --pool 1M,2M", "--pool takes one size"),
        ("recording.jsonl --host much", "--host: 'much'"),
        ("recording.jsonl --disk 1GiB", "--disk needs --host"),
        ("recording.jsonl --rate 1 --pause 1", "drop --pause"),
        ("recording.jsonl --rate 1000", "Lower --rate or --duration"),
        ("recording.jsonl --plot chart.txt", "--plot takes"),
        ("trace.jsonl --model novel.json", "cannot count this model's parameters"),
    ],
)
def test_an_error_names_its_cause(arguments, cause, capsys):
    assert main(["simulate", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", ["--clients 0", "--clients ,", "--rate nan", "--timeout -1", "--duration soon"]
)
def test_a_bad_number_is_named(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["simulate", "recording.jsonl", *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_process_that_dies_ends_the_command(monkeypatch, capsys):
    monkeypatch.setattr(_compare.Server, "start", lambda _: os._exit(1))
    assert main(["simulate", "recording.jsonl", "--clients", "1"]) == 1
    assert "lack of memory" in capsys.readouterr().err
