"""`kvtide simulate`, from its options to its report. vLLM is imported only once they all hold."""

import json
import textwrap
from argparse import Namespace
from dataclasses import replace
from typing import NamedTuple

from kvtide._sizes import format_size, format_tokens
from kvtide._tables import printable
from kvtide.cli._progress import progress
from kvtide.cli._traces import read_trace, reading_settings, title_of
from kvtide.replay._config import Config
from kvtide.replay._geometry import Geometry
from kvtide.replay._hub import load_config
from kvtide.replay._model import Model
from kvtide.replay._pools import PoolSize, parse_hosts, parse_pools, units_understood
from kvtide.replay._requests import TOKEN_BLOCK_SIZE, Trace
from kvtide.replay._sizing import Sizing
from kvtide.simulate._clients import Patience
from kvtide.simulate._engine import NVME_BANDWIDTH, Engine, Hardware
from kvtide.simulate._loads import Load
from kvtide.simulate._plan import Plan, modelled_plan, recorded_plan, with_longer_blocks
from kvtide.simulate._report import as_json, carried, print_carried, print_outcomes
from kvtide.simulate._results import Outcome
from kvtide.simulate._shape import declared_weight_bits, shape_of
from kvtide.simulate._traffic import Traffic

_WIDTH = 100
_MAX_REQUESTS_IN_A_RUN = 1_000_000
_NEEDS_A_MODEL = (
    "only a recording says what a step costs. For this trace give --model, and --gpu if it is "
    "no H100"
)


class _Level(NamedTuple):
    """What tells the loads apart."""

    name: str
    json_key: str


def run(options: Namespace) -> None:
    trace, plan = _read_and_plan(options)
    assumptions = list(plan.assumptions)
    hardware = _hardware(options, trace, plan, assumptions)
    traffic = Traffic(trace, hardware.engine, options.pause)
    level, loads = _loads(options, traffic, hardware, assumptions)
    outcomes = _compare(options, hardware, loads)

    title = f"{title_of(options.trace)}, simulated for {options.duration:g} s on {plan.summary}"
    if options.as_json:
        report = {
            "ranks": hardware.num_ranks,
            "lockstep": hardware.lockstep,
            "pool_tokens": hardware.engine.pool_tokens,
            "host_bytes": hardware.host_bytes,
            "disk_bytes": hardware.disk_bytes,
            "seconds": options.duration,
            "results": [as_json(outcome, level.json_key) for outcome in outcomes],
            "carried": carried(outcomes, options.p90_wait),
            "warnings": trace.warnings,
            "assumptions": assumptions,
        }
        print(json.dumps(report))
    else:
        for line in [*trace.warnings, title, _describe(hardware)]:
            print(textwrap.fill(line, _WIDTH))
        print()
        print_outcomes(outcomes, level.name)
        print_carried(outcomes, level.name, options.p90_wait)
        print("\nAssumed")
        for sentence in assumptions:
            print(textwrap.fill(sentence, _WIDTH, initial_indent="- ", subsequent_indent="  "))
    if options.plot is not None:
        from kvtide.simulate._chart import save_chart

        save_chart(outcomes, level.name, title, options.plot)


def _read_and_plan(options: Namespace) -> tuple[Trace, Plan]:
    settings = reading_settings(options.max_rows, options.tokens_per_id)
    settings |= {"tokenizer": options.tokenizer or options.model, "sessions": options.sessions}
    if options.model is None:
        if (trace := read_trace(options.trace, **settings)).recorded is None:
            raise ValueError(_NEEDS_A_MODEL)
        return trace, recorded_plan(trace.recorded)

    given, quantization = load_config(options.model)
    try:
        config, model = Config(given), Model.from_config(given, quantization)
        sizing = Sizing(model, options.kv_cache_dtype or "auto", options.block_size)
        bits = options.weight_bits or declared_weight_bits(config.quantization or quantization)
        shape = shape_of(config, model, bits, sizing.bits)
    except ValueError as error:
        raise ValueError(f"{options.model!r}: {error}") from None
    hash_size = sizing.geometry(TOKEN_BLOCK_SIZE).hash_size
    trace = read_trace(options.trace, token_block_size=hash_size, **settings)
    plan = modelled_plan(
        shape,
        sizing.geometry(trace.tokens_per_id),
        options.gpu or "H100",
        options.tensor_parallel_size or 1,
        _num_ranks(options, trace),
    )
    bits_assumed = f"A weight has {bits} bits (--weight-bits), and a cached value {sizing.bits}."
    summary = f"{plan.summary} with {printable(options.model)}"
    return trace, plan._replace(summary=summary, assumptions=[*plan.assumptions, bits_assumed])


def _num_ranks(options: Namespace, trace: Trace) -> int:
    return options.ranks or (trace.recorded.num_ranks if trace.recorded else 1)


def _hardware(options: Namespace, trace: Trace, plan: Plan, assumptions: list[str]) -> Hardware:
    engine, geometry = plan.engine, plan.engine.geometry
    if options.pool is not None:
        pool = _one_size("--pool", options.pool, geometry, assumptions)
        engine = replace(engine, num_blocks=pool.blocks)
    host_blocks = geometry.template.num_host_blocks
    if options.host is not None:
        host_blocks = _one_size("--host", options.host, geometry, assumptions).blocks
    if host_bytes := host_blocks * engine.block_bytes:
        assumptions.append(
            f"Stock has the host's memory as --kv-offloading-size. Copies run at "
            f"{engine.link_bandwidth / 1e9:g} GB/s."
        )
    disk_bytes, disk_speed = 0, options.disk_speed or NVME_BANDWIDTH
    if options.disk is not None:
        disk = _one_size("--disk", options.disk, geometry, assumptions)
        disk_bytes = disk.blocks * engine.block_bytes
    if disk_bytes:
        if not host_bytes:
            raise ValueError("a disk tier lies behind a host tier, so --disk needs --host")
        assumptions.append(
            f"The disk reads and writes {disk_speed / 1e9:g} GB/s. Stock's disk tier is not "
            "simulated: it gets the disk's size as more host memory, which is faster."
        )
    longest = max(request.num_tokens + request.num_output_tokens for request in trace.requests)
    engine = replace(engine, max_model_len=max(engine.max_model_len, longest + 2))
    if options.block_size is None:
        engine = with_longer_blocks(engine, trace.num_tokens / len(trace.rows))
    if engine.geometry is not geometry:
        assumptions.append(
            f"For speed, blocks have {engine.geometry.block_size} tokens in place of "
            f"{geometry.block_size}. That lowers hit rates by about a point at most."
        )
    num_ranks = _num_ranks(options, trace)
    lockstep = bool(engine.costs.experts) if options.lockstep is None else options.lockstep
    lockstep &= num_ranks > 1
    return Hardware(engine, num_ranks, lockstep, host_bytes, disk_bytes, disk_speed)


def _one_size(flag: str, text: str, geometry: Geometry, assumptions: list[str]) -> PoolSize:
    try:
        size, *others = (parse_pools if flag == "--pool" else parse_hosts)(text, geometry)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
    if others:
        raise ValueError(f"{flag} takes one size here, got {text!r}")
    assumptions += units_understood(flag, text)
    return size


def _loads(
    options: Namespace, traffic: Traffic, hardware: Hardware, assumptions: list[str]
) -> tuple[_Level, list[Load]]:
    patience, seconds = Patience(options.timeout), options.duration
    assumptions += traffic.assumptions
    if options.rate:
        if max(options.rate) * seconds > _MAX_REQUESTS_IN_A_RUN:
            raise ValueError(
                f"a run may have {_MAX_REQUESTS_IN_A_RUN:,} requests. Lower --rate or --duration"
            )
        assumptions.append(traffic.describe_arriving())
        loads = [traffic.arriving(rate, seconds, patience) for rate in options.rate]
        return _Level("Requests a second", "rate"), loads
    assumptions.append(traffic.describe_looping())
    counts = options.clients or _usual_counts(hardware.engine, hardware.num_ranks, traffic)
    return _Level("Clients", "clients"), [traffic.looping(n, seconds, patience) for n in counts]


def _usual_counts(engine: Engine, num_ranks: int, traffic: Traffic) -> list[int]:
    held = engine.geometry.blocks_held(round(traffic.mean_context_tokens))
    num_fitting = max(min(engine.num_blocks // held, engine.max_num_seqs), 1) * num_ranks
    return [num_fitting, 2 * num_fitting, 4 * num_fitting]


def _compare(options: Namespace, hardware: Hardware, loads: list[Load]) -> list[Outcome]:
    with progress("Simulating", total=1) as advance:
        from kvtide.simulate._compare import compare
        from kvtide.simulate._setups import usual_setups

        bound = {} if options.max_wait is None else {"max_wait_s": options.max_wait}
        return compare(usual_setups(hardware, **bound), loads, advance)


def _describe(hardware: Hardware) -> str:
    engine, num_ranks = hardware.engine, hardware.num_ranks
    ranks = "One rank, with" if num_ranks == 1 else f"{num_ranks} ranks, each with"
    pool = f"{format_tokens(engine.pool_tokens)} tokens"
    memory = format_size(engine.num_blocks * engine.block_bytes)
    host = f" and {format_size(hardware.host_bytes)} on the host" if hardware.host_bytes else ""
    disk = f" The disk has {format_size(hardware.disk_bytes)}." if hardware.disk_bytes else ""
    steps = " They step together." if hardware.lockstep else ""
    return f"{ranks} a pool of {pool} ({memory}){host}.{steps}{disk}"
