"""Simulated throughput and time to first token, as more and more clients take turns on one GPU."""

import os

os.environ["KVTIDE_CPU"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvtide.replay._chart import STYLE, require_chart
from kvtide.replay._trace import Request
from support.clients import conversations_in, generated_agent, traced_client
from support.virtual_server import Results, VirtualServer
from support.workloads import first_requests

_SECONDS_BETWEEN_STARTS = 5


class Setup(NamedTuple):
    label: str
    color: str
    backend: str
    engine_args: dict[str, Any]


_BY_HITS = {"cache_aware_admission_window": 64, "cache_aware_admission_threshold": 0}
# Four times the device's pool.
_HOST_GIB = 146
_WITH_HOST = {"kv_cache_backend": "kvtide", "kv_cache_backend_config": {"host": f"{_HOST_GIB}GiB"}}
SETUPS = (
    Setup("Stock", "#d55e00", "default", {}),
    Setup("Stock, cache-aware admission", "#e69f00", "default", _BY_HITS),
    Setup(
        f"The same, offloading {_HOST_GIB} GiB",
        "#cc79a7",
        "default",
        {"kv_offloading_size": _HOST_GIB, **_BY_HITS},
    ),
    Setup("kvtide", "#0072b2", "kvtide", {}),
    Setup(f"kvtide, host {_HOST_GIB} GiB", "#009e73", "kvtide", {"additional_config": _WITH_HOST}),
)
FIGURES: dict[str, Callable[[Results], float]] = {
    "Requests a minute": lambda it: it.per_minute,
    "Median TTFT, s": lambda it: it.ttft(50),
    "Worst TTFT, s": lambda it: it.ttft(100),
}


def run(
    setup: Setup, trace: Sequence[Request] | None, num_clients: int, pause: float, count: int
) -> Results:
    server = VirtualServer(setup.backend, **setup.engine_args)
    shared = conversations_in(trace) if trace else None
    for seed in range(num_clients):
        client = traced_client(shared, seed, pause) if shared else generated_agent(seed, pause)
        server.connect(client, after=seed * _SECONDS_BETWEEN_STARTS)
    return server.run(count)


def draw(loads: Sequence[int], results: dict[str, list[Results]], path: Path) -> None:
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9.5, 3.5), layout="constrained")
        for axes, (title, read) in zip(figure.subplots(1, 3), FIGURES.items(), strict=True):
            for label, color, *_ in SETUPS:
                axes.plot(loads, list(map(read, results[label])), "o-", color=color, label=label)
            axes.set(xlabel="Clients", xticks=loads, ylim=(0, None))
            axes.set_title(title, loc="left")
            axes.grid(color="0.92")
        handles = figure.axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle("Simulated: a 32B model on one H100, with 300,000 tokens of KV cache")
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="by default, generated coding agents")
    parser.add_argument("--clients", type=int, nargs="+", default=[2, 4, 8, 12, 16, 24, 32])
    parser.add_argument("--requests", type=int, default=600, help="the answers in each run")
    parser.add_argument(
        "--pause", type=float, default=8, help="a client's median pause, in seconds"
    )
    parser.add_argument("--plot", type=Path, default=Path("target/load.svg"))
    options = parser.parse_args()
    try:
        require_chart(options.plot)
        if min(*options.clients, options.requests) < 1 or not options.pause >= 0:
            raise ValueError("--clients and --requests must be positive, and --pause at least 0")
        trace = options.trace and first_requests(options.trace, 100_000)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")

    print(f"{'Simulated':<30}{'Clients':>8}{'Hit rate':>10}", *(f"{it:>18}" for it in FIGURES))
    results: dict[str, list[Results]] = {setup.label: [] for setup in SETUPS}
    for num_clients in options.clients:
        for setup in SETUPS:
            result = run(setup, trace, num_clients, options.pause, options.requests)
            results[setup.label].append(result)
            figures = (f"{read(result):>18.1f}" for read in FIGURES.values())
            print(
                f"{setup.label:<30}{num_clients:>8}{result.hit_rate:>10.0%}", *figures, flush=True
            )
    draw(options.clients, results, options.plot)
    print(f"The chart is {options.plot}")


if __name__ == "__main__":
    main()
