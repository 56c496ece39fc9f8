"""`make gpu-check`: everything that only a GPU can show, within ten minutes.

It installs nothing and uses no network. Each part has a process of its own, so that one's failure
does not hide the next.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]

# `kvtide verify` needs a moment to stop its engine, which has a process group of its own.
STOP_SECONDS = 3


class Part(NamedTuple):
    name: str
    seconds: float
    """Its share of the time. It also gets what the earlier parts left of theirs."""
    arguments: Sequence[str]
    """Python's."""


def all_parts(flags: Sequence[str]) -> list[Part]:
    # These settings keep vLLM from FlashInfer, which compiles or downloads kernels on first use.
    offline = ["--gdn-prefill-backend=triton"]
    # torch.compile would take most of the time. Decoding still runs in CUDA graphs.
    uncompiled = ['--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
    verify = ["-m", "kvtide.verify", "--", "--dtype=bfloat16", *offline, *(flags or uncompiled)]
    return [
        Part("map", 20, ["benches/map_step.py"]),
        Part("tests", 80, ["-m", "pytest", "tests/gpu"]),
        Part("verify", 400, verify),
        Part("kernels", 65, ["benches/gdn_kernels.py", "--seconds", "55"]),
    ]


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """The checkout goes in front of the caller's PYTHONPATH, which may be where vLLM is."""
    path = filter(None, [str(ROOT / "python"), inherited.get("PYTHONPATH")])
    # With either of these, a part could pass without touching the GPU.
    kept = {k: it for k, it in inherited.items() if k not in ("KVTIDE_CPU", "TRITON_INTERPRET")}
    return kept | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }


def run(part: Part, seconds: float | None) -> str:
    command = [sys.executable, *part.arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=environment(os.environ), process_group=0)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(STOP_SECONDS)
    return f"FAILED: exit status {status}" if status else "passed"


def run_all(parts: Sequence[Part], is_timed: bool = True) -> bool:
    deadline, outcomes = time.monotonic(), []
    for part in parts:
        print(f"\n== {part.name}", flush=True)
        started = time.monotonic()
        deadline = max(deadline, started - STOP_SECONDS) + part.seconds
        outcome = run(part, deadline - started if is_timed else None)
        outcomes.append((part.name, time.monotonic() - started, outcome))
    print()
    for name, seconds, outcome in outcomes:
        print(f"{name:<8}{seconds:4.0f} s  {outcome}")
    return all(outcome == "passed" for *_, outcome in outcomes)


def main() -> int:
    names = [part.name for part in all_parts([])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=names, help="run one part, with no time limit")
    parser.add_argument("flags", nargs="*", help="after `--`: vLLM's flags for `kvtide verify`")
    options = parser.parse_args()
    if not (ROOT / "python/kvtide/_native.abi3.so").exists():
        parser.exit(1, "Copy python/kvtide/_native.abi3.so from a host that ran `make install`.\n")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parts = [it for it in all_parts(options.flags) if options.only in (None, it.name)]
    return 0 if run_all(parts, is_timed=options.only is None) else 1


if __name__ == "__main__":
    sys.exit(main())
