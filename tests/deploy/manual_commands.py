"""`make deploy-check`: every command in the `sh` blocks of the README and the operator's pages.

The walk-through runs in one shell, with its real server. Other `kvtide` commands run on small
generated files. A command that needs a GPU goes through the parsers that it would meet. Any other
must be in `NOT_RUN`.
"""

import json
import os
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvtide import __version__, cli
from kvtide.replay._geometry import Geometry
from kvtide.replay._recording import Origin, format_header, format_row, format_step
from kvtide.replay._requests import Span, Step
from kvtide.vllm._options import is_selected
from support.local_server import free_port, running
from support.manual import ROOT, operators_pages, shell_blocks

IMAGE = f"registry.example/kvtide:{__version__}"
NOT_RUN = {
    'pip install ".[vllm]"': "it downloads 9 GB, and `make install-check` installs as a user would",
    "make demo": "it is a target of its own",
    "make test": "it is a target of its own",
    "kvtide verify": "tests/verify/long_runs.py runs it",
    f"docker build --tag {IMAGE} .": "it needs Docker and a registry",
    f"docker push {IMAGE}": "it needs Docker and a registry",
    "kubectl apply --filename deploy/kubernetes.yaml": "it needs a cluster",
    "python -m dynamo.frontend --router-mode kv": "it needs Dynamo",
}
# These words start a command that needs a GPU, and vLLM's flags follow them.
SERVE, DYNAMO, VERIFY = "vllm serve ", "python -m dynamo.vllm ", "kvtide verify "
VARIABLES = {
    "PATH": f"{Path(sys.prefix, 'bin')}{os.pathsep}{os.environ['PATH']}",
    "no_proxy": "127.0.0.1",
}

# The walk-through is the blocks of its page, up to the one that empties the disk tier.
_TRY_IT = shell_blocks(ROOT / "docs" / "try-it.md")
(_LAST_STEP,) = (index for index, block in enumerate(_TRY_IT) if "kvtide disk clear" in block)
WALK_THROUGH = _TRY_IT[: _LAST_STEP + 1]
COMMANDS = sorted(
    {
        line.split(" # ")[0].strip()
        for page in operators_pages()
        for block in shell_blocks(page)
        if block not in WALK_THROUGH
        for line in re.sub(r"\\\n *", "", block).splitlines()
    }
)
PARSED = [command for command in COMMANDS if command.startswith((SERVE, DYNAMO, VERIFY))]
RUN = [
    command
    for command in COMMANDS
    if command.startswith("kvtide ") and command not in (*PARSED, *NOT_RUN)
]


def test_every_command_is_run_parsed_or_listed_with_a_reason():
    assert set(COMMANDS) - {*RUN, *PARSED} == set(NOT_RUN)


@pytest.mark.parametrize("command", PARSED, ids=lambda command: command[:40])
def test_a_command_for_a_gpu_passes_the_parsers(command):
    words = shlex.split(command)
    engine_parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    if command.startswith(VERIFY):
        engine_parser.parse_args(cli._parse(words[1:])["flags"])
        return
    if command.startswith(SERVE):
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(words[2:])
        validate_parsed_serve_args(args)
    else:
        args = engine_parser.parse_args(words[3:])
    assert is_selected(args.additional_config)


def save_recording(path):
    """One chat. Its long pauses keep a simulated hour short."""
    layout = replace(Geometry.dense(16).template, num_blocks=1000)
    lines = [format_header(layout, 4 << 20, 256, Origin(max_num_seqs=8))]
    for start in range(0, 20 * 300_000, 300_000):
        ids = list(map(str, range(20)))
        lines.append(format_row(Span(start, start, start + 1000), 321, 5, 0, ids, None))
    for size in [1, 100, 256] * 20:
        lines.append(format_step(Step(0.1 + size / 1000, 1, size, 0, 0)))
    path.write_bytes(b"".join(lines))


def save_requests(path):
    """Four chats of eight turns, as token ids."""
    rows = (
        {"prompt_token_ids": [chat, *range(100 * turn)], "output_length": 2}
        for turn in range(1, 9)
        for chat in range(4)
    )
    path.write_text("\n".join(map(json.dumps, rows)))


def save_config(folder):
    """A folder with a model's name is taken for that model, so nothing is downloaded."""
    config = {
        "model_type": "qwen3",
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "quantization_config": {"quant_method": "fp8"},
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))


def run(script, folder):
    """The output of a shell that stops at the first command that fails."""
    log = folder / "output"
    with running(["bash", "-e", "-o", "pipefail", "-c", script], log, VARIABLES) as shell:
        try:
            status = shell.wait(3600)
        finally:
            print(output := log.read_text())
    assert status == 0, f"The logs are in {folder}"
    return output


@pytest.mark.usefixtures("ledger")
@pytest.mark.parametrize("command", RUN, ids=lambda command: command[:40])
def test_a_kvtide_command_runs(command, tmp_path):
    save_recording(tmp_path / "recording.jsonl")
    save_requests(tmp_path / "requests.jsonl")
    save_config(tmp_path / "Qwen" / "Qwen3-32B-FP8")
    assert run(command, tmp_path)
    for chart in re.findall(r"--plot (\S+)", command):
        assert "<svg" in (tmp_path / chart).read_text()


def test_the_walk_through_restarts_warm_and_shows_the_gain(tmp_path, monkeypatch):
    # The page must set this itself.
    monkeypatch.delenv("KVTIDE_CPU")
    # Another program may have the page's port.
    output = run("".join(WALK_THROUGH).replace("8000", str(free_port())), tmp_path)

    in_force = re.findall(r"is the KV cache backend.*In force: (.*)", output)
    assert len(in_force) >= 2
    assert {"placement", "host_tier", "disk_tier"} <= set(in_force[0].split(", "))

    usages = [json.JSONDecoder().raw_decode(text)[0] for text in output.split('"usage":')[1:]]
    cold, warm, restarted = (
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for usage in usages
    )
    assert cold == 0
    assert restarted == warm > 0.95 * usages[0]["prompt_tokens"]

    hit = re.search(r"^Hit: (\S+) of", output, re.MULTILINE)[1]
    assert hit == f"{warm / usages[0]['prompt_tokens']:.1%}"
    assert re.search(rf"^disk .* {hit} *$", output, re.MULTILINE)
    assert "LRU would have hit: 0.0% with the device's pool" in output
