"""Simulated throughput and waits of a node under kvtide's placement, and under vLLM's balancer.

Both sides run kvtide's scheduler, so that the balancer is the only difference.
"""

import os

os.environ["KVTIDE_CPU"] = "1"
if __name__ == "__main__":  # The tests import this file, and some of them read the log.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from kvtide.replay._requests import TOKENS_PER_ID, digest
from kvtide.replay._synthetic import synthetic_trace
from kvtide.replay._trace import load_trace
from kvtide.simulate._balancers import VllmBalancer
from kvtide.simulate._clients import ENDLESS_PATIENCE, Turn, arrivals
from kvtide.simulate._compare import compare
from kvtide.simulate._conversations import common_blocks, conversations_in, turns_of
from kvtide.simulate._engine import QWEN3_32B_ON_H100, Hardware
from kvtide.simulate._loads import Load, connect_arriving, connect_looping, conversing
from kvtide.simulate._node import Node
from kvtide.simulate._placed import KvtidePlacement
from kvtide.simulate._setups import Setup, kvtide, stock, tuned_stock
from support.clients import generated_agent

_ENGINE, _RANKS = QWEN3_32B_ON_H100, 4
_MEDIAN_PAUSE = 8


class Traffic(NamedTuple):
    seconds: float
    connect: Callable[[Node, float, int], None]
    """Takes the seconds and a seed."""
    host_pools: int = 0


def agents(trace: Path | None, num_agents: int, node: Node, seconds: float, seed: int) -> None:
    if trace is None:
        clients = [generated_agent(1000 * seed + n, _MEDIAN_PAUSE) for n in range(num_agents)]
    else:
        rows = load_trace(trace, token_block_size=TOKENS_PER_ID)
        conversations = conversations_in(rows, _ENGINE.geometry)
        random.Random(seed).shuffle(conversations)
        clients = conversing(conversations, common_blocks(conversations), num_agents, _MEDIAN_PAUSE)
    connect_looping(node, clients, seconds, ENDLESS_PATIENCE)


def chat(trace: Path | None, rate: float, node: Node, seconds: float, seed: int) -> None:
    if trace is None:
        rows = synthetic_trace(round(2 * rate * seconds) + 20)
    else:
        rows = load_trace(trace, token_block_size=TOKENS_PER_ID)
    turns = turns_of(rows, _ENGINE.geometry)
    connect_arriving(node, turns, rate, seconds, ENDLESS_PATIENCE, seed=seed)


def prompts(name: str, median_tokens: int, num_prefixes: int, prefix_tokens: int) -> Iterator[Turn]:
    """Prompts and answers of varied lengths. Each prompt follows one of some shared prefixes."""
    rng = random.Random(name)
    for number in count():
        own_tokens = 1 + min(round(median_tokens * rng.lognormvariate(0, 0.8)), 100_000)
        prefix, num_shared = rng.randrange(num_prefixes), prefix_tokens // TOKENS_PER_ID
        hashes = [digest(b"%d %d" % (prefix, block)) for block in range(num_shared)]
        own_blocks = range(own_tokens // TOKENS_PER_ID)
        hashes += [digest(f"{name} {number} {block}".encode()) for block in own_blocks]
        num_output = 1 + round(rng.expovariate(1 / 300))
        yield Turn(num_shared * TOKENS_PER_ID + own_tokens, hashes, num_output)


def batch(
    sizes: tuple[int, int, int], num_clients: int, node: Node, seconds: float, seed: int
) -> None:
    """Clients that send their next prompt as soon as they have an answer."""
    clients = [prompts(f"{seed} {number}", *sizes) for number in range(num_clients)]
    connect_looping(node, clients, seconds, ENDLESS_PATIENCE)


def samples(num_samples: int, rate: float, node: Node, seconds: float, seed: int) -> None:
    rng, turns = random.Random(seed), prompts(str(seed), 4000, 1, 0)
    for time, turn in zip(arrivals(rate, seconds, seed), turns, strict=False):
        for _ in range(num_samples):
            num_output = 1 + round(rng.expovariate(1 / 300))
            node.connect(iter([turn._replace(num_output_tokens=num_output)]), time)


def all_traffic(
    agent_trace: Path | None, chat_trace: Path | None, lockstep: bool
) -> dict[str, Traffic]:
    # In lockstep a node serves less, and arrivals that it cannot serve would only pile up.
    scale = 0.5 if lockstep else 1
    return {
        "agents": Traffic(3600, partial(agents, agent_trace, 16)),
        "agents-host": Traffic(1800, partial(agents, agent_trace, 64), host_pools=4),
        "chat": Traffic(900 / scale, partial(chat, chat_trace, 1.4 * scale)),
        "no-reuse": Traffic(300, partial(batch, (4000, 1, 0), 64)),
        "one-system-prompt": Traffic(150, partial(batch, (500, 1, 8192), 64)),
        "100-system-prompts": Traffic(150, partial(batch, (500, 100, 8192), 64)),
        "64-samples": Traffic(150, partial(samples, 64, 0.15 * scale)),
    }


def setups_for(hardware: Hardware, has_stock: bool) -> list[Setup]:
    stocks = [Setup("Stock", [stock(hardware)]), Setup("Stock, tuned", tuned_stock(hardware))]
    return [
        *(stocks if has_stock else []),
        Setup("kvtide, vLLM's balancer", [kvtide(hardware)._replace(balancer=VllmBalancer)]),
        Setup("kvtide, placement", [kvtide(hardware)._replace(balancer=KvtidePlacement)]),
    ]


def load_of(traffic: Traffic, seconds: float, seed: int) -> Load:
    return Load(seed, seconds, lambda node: traffic.connect(node, seconds, seed))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, list(all_traffic(None, None, lockstep=False))
    add("--traffic", nargs="+", choices=names, default=names)
    add("--agent-trace", type=Path, help="the agents' conversations; by default, generated")
    add("--chat-trace", type=Path, help="the chat's requests; by default, synthetic")
    add("--lockstep", action="store_true", help="ranks step together, as a mixture of experts does")
    add("--stock", action="store_true", help="also run stock vLLM, as it comes and at its best")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--length", type=float, default=1, help="a factor on the virtual length of each run")
    options = parser.parse_args(arguments)
    if not 0 < options.length <= 100:
        parser.error("--length must be above 0, and at most 100")

    print(f"Simulated: a 32B model on {_RANKS} H100s, each with 300,000 tokens of KV cache")
    print(f"{'Traffic':20}{'Seed':6}{'Setup':27}A minute    Hits  TTFT p50     p99")
    known = all_traffic(options.agent_trace, options.chat_trace, options.lockstep)
    for name in options.traffic:
        traffic = known[name]
        host_bytes = traffic.host_pools * _ENGINE.num_blocks * _ENGINE.block_bytes
        setups = setups_for(Hardware(_ENGINE, _RANKS, options.lockstep, host_bytes), options.stock)
        loads = [load_of(traffic, options.length * traffic.seconds, seed) for seed in options.seeds]
        try:
            outcomes = compare(setups, loads, advance=lambda share: None)
        except (ValueError, OSError) as error:
            parser.exit(2, f"{error}\n")
        for seed, label, tuning, total, _ in outcomes:
            figures = f"{total.per_minute:8.1f}{total.hit_rate:8.1%}"
            waits = f"{total.ttft(50):10.2f}{total.ttft(99):8.2f}"
            print(f"{name:20}{seed:<6}{label:27}{figures}{waits}  {tuning}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
