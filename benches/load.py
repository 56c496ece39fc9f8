"""Simulated throughput, waits and failures, as more and more clients take turns on one GPU."""

import os

os.environ["KVTIDE_CPU"] = "1"
if __name__ == "__main__":  # The tests import this file, and some of them read the log.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvtide.replay._chart import STYLE, require_chart
from kvtide.replay._trace import Request
from support.clients import (
    arrivals,
    conversations_in,
    generated_agent,
    traced_client,
    turns_of,
    unrelated_prompts,
)
from support.virtual_server import Patience, Results, Roofline, VirtualServer
from support.workloads import first_requests

_SECONDS_BETWEEN_STARTS = 5
_DOCUMENT_TOKENS, _BATCH_TOKENS = 80_000, 8000
_MAX_TRACE_REQUESTS = 100_000
# Four times the device's pool.
_HOST_GIB = 146
# Flags whose throughput is within this share of the highest count as tied.
_TIE = 0.02


class Load(NamedTuple):
    seconds: float
    num_agents: int = 0
    agent_trace: Sequence[Request] | None = None
    pause: float = 8
    chat_rate: float = 0
    chat_trace: Sequence[Request] = ()
    document_rate: float = 0
    num_batch_connections: int = 0
    timeout: float = math.inf


class Setup(NamedTuple):
    label: str
    color: str
    backend: str
    choices: Sequence[dict[str, Any]]
    """Engine arguments. Each load is run with all of them, and the best is reported."""


class Outcome(NamedTuple):
    engine_args: dict[str, Any]
    total: Results
    by_class: dict[str, Results]


def _kvtide_with(**options: Any) -> list[dict[str, Any]]:
    config = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": options}
    return [{"additional_config": config}]


_BY_HITS = {"cache_aware_admission_window": 64, "cache_aware_admission_threshold": 0}
_WINDOWS: list[dict[str, int]] = [{}, _BY_HITS]
_CHUNKS: list[dict[str, int]] = [{}, {"long_prefill_token_threshold": 512}]
_STOCK_FLAGS = [window | chunk for window in _WINDOWS for chunk in _CHUNKS]
# vLLM's offloading takes several times as long to simulate, so it is tried with fewer flags.
_OFFLOADING_FLAGS = [{"kv_offloading_size": _HOST_GIB, **window} for window in _WINDOWS]
DEVICE_SETUPS = (
    Setup("Stock", "#d55e00", "default", [{}]),
    Setup("Stock, best flags", "#e69f00", "default", _STOCK_FLAGS),
    Setup("kvtide", "#0072b2", "kvtide", [{}]),
    Setup("kvtide, max_wait_s 600", "#56b4e9", "kvtide", _kvtide_with(max_wait_s=600)),
)
HOST_SETUPS = (
    Setup("Stock, offloading, best flags", "#cc79a7", "default", _OFFLOADING_FLAGS),
    Setup("kvtide, host tier", "#009e73", "kvtide", _kvtide_with(host=f"{_HOST_GIB}GiB")),
)
FIGURES: dict[str, Callable[[Results], float]] = {
    "Requests a minute": lambda results: results.per_minute,
    "Median wait, s": lambda results: results.ttft(50),
    "p90 wait, s": lambda results: results.ttft(90),
    "Worst wait, s": lambda results: results.ttft(100),
}


def connect_clients(server: VirtualServer, load: Load) -> None:
    patience = Patience(load.timeout)
    shared = conversations_in(load.agent_trace) if load.agent_trace else None
    for seed in range(load.num_agents):
        if shared:
            agent = traced_client(shared, seed, load.pause)
        else:
            agent = generated_agent(seed, load.pause)
        server.connect(agent, seed * _SECONDS_BETWEEN_STARTS, "agent", patience)
    independent = (
        ("chat", turns_of(load.chat_trace), load.chat_rate),
        ("document", unrelated_prompts("document", _DOCUMENT_TOKENS), load.document_rate),
    )
    for seed, (client_class, turns, rate) in enumerate(independent):
        for time, client in arrivals(turns, rate, load.seconds, seed):
            server.connect(client, time, client_class, patience)
    for number in range(load.num_batch_connections):
        server.connect(unrelated_prompts(f"batch {number}", _BATCH_TOKENS), client_class="batch")


def run(backend: str, engine_args: dict[str, Any], load: Load) -> Outcome:
    server = VirtualServer(backend, Roofline(), skips_decodes=True, **engine_args)
    connect_clients(server, load)
    return Outcome(engine_args, server.run(seconds=load.seconds), server.results_by_class)


def best_of(outcomes: Sequence[Outcome]) -> Outcome:
    """The highest throughput wins. The p90 wait breaks a tie, as when all arrivals are served."""
    highest = max(outcome.total.per_minute for outcome in outcomes)
    tied = (outcome for outcome in outcomes if outcome.total.per_minute >= (1 - _TIE) * highest)
    return min(tied, key=lambda outcome: outcome.total.ttft(90))


def print_row(label: str, client_class: str, cells: Iterable[object], flags: str = "") -> None:
    row = f"{label:<30}{client_class:<9}" + "".join(f"{cell:>18}" for cell in cells)
    print(f"{row}  {flags}".rstrip(), flush=True)


def compare(setups: Sequence[Setup], load: Load) -> dict[str, Results]:
    """Prints a row for each setup and class of client, and returns each setup's totals."""
    print_row(f"Simulated, {load.num_agents} agents", "Class", [*FIGURES, "Hit rate", "Failed"])
    totals = {}
    for label, _, backend, choices in setups:
        best = best_of([run(backend, engine_args, load) for engine_args in choices])
        totals[label] = best.total
        chosen = best.engine_args if len(choices) > 1 else {}
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in chosen.items())
        for client_class, results in best.by_class.items():
            cells = [f"{read(results):.1f}" for read in FIGURES.values()]
            cells += [f"{results.hit_rate:.0%}", str(results.num_failed)]
            print_row(label, client_class, cells, flags)
    return totals


def draw(setups: Sequence[Setup], totals: dict[int, dict[str, Results]], path: Path) -> None:
    """`totals` has each setup's results for each number of agents."""
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10.5, 3.5), layout="constrained")
        panels = figure.subplots(1, len(FIGURES))
        for axes, (title, read) in zip(panels, FIGURES.items(), strict=True):
            for label, color, *_ in setups:
                values = [read(by_setup[label]) for by_setup in totals.values()]
                axes.plot(list(totals), values, "o-", color=color, label=label)
            axes.set(xlabel="Agents", xticks=list(totals), ylim=(0, None))
            axes.set_title(title, loc="left")
            axes.grid(color="0.92")
        handles = figure.axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle("Simulated: a 32B model on one H100, with 300,000 tokens of KV cache")
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def non_negative(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a finite number of at least 0")
    return number


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", nargs="?", type=Path, help="the agents' conversations; by default, generated")
    add("--clients", type=int, nargs="+", default=[4, 8, 16], help="the numbers of agents")
    add("--seconds", type=non_negative, default=3600, help="the virtual length of each run")
    add("--pause", type=non_negative, default=8, help="an agent's median pause, in seconds")
    add("--timeout", type=float, default=math.inf, help="seconds to a first token, or a retry")
    add("--chat", type=non_negative, default=0, help="chat requests a second")
    add("--chat-trace", type=Path, help="the chat's requests; by default, synthetic")
    add("--documents", type=non_negative, default=0, help="long new prompts a second")
    add("--batch", type=int, default=0, help="the connections of a batch job with no time-out")
    add("--no-host", action="store_true", help="leave out the setups that use host memory")
    add("--plot", type=Path, default=Path("target/load.svg"))
    options = parser.parse_args(arguments)
    try:
        require_chart(options.plot)
        if min(*options.clients, options.batch) < 0:
            raise ValueError("--clients and --batch must be at least 0")
        if not (options.seconds > 0 and options.timeout > 0):
            raise ValueError("--seconds and --timeout must be positive")
        if not (min(options.clients) or options.chat or options.documents or options.batch):
            raise ValueError("--clients 0 needs --chat, --documents or --batch")
        load = Load(
            seconds=options.seconds,
            agent_trace=options.trace and first_requests(options.trace, _MAX_TRACE_REQUESTS),
            pause=options.pause,
            chat_rate=options.chat,
            chat_trace=_chat_requests(options.chat_trace, options.chat * options.seconds),
            document_rate=options.documents,
            num_batch_connections=options.batch,
            timeout=options.timeout,
        )
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")

    setups = DEVICE_SETUPS if options.no_host else DEVICE_SETUPS + HOST_SETUPS
    totals = {n: compare(setups, load._replace(num_agents=n)) for n in options.clients}
    draw(setups, totals, options.plot)
    print(f"The chart is {options.plot}")


def _chat_requests(trace: Path | None, num_expected: float) -> Sequence[Request]:
    """More than are expected, since the arrivals are random."""
    return first_requests(trace, round(2 * num_expected) + 20) if num_expected else ()


if __name__ == "__main__":
    main()
