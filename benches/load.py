"""Simulated throughput, waits and failures, as more and more clients take turns on a node.

This is `kvtide simulate` on one fixed engine, with more setups, and with several classes of client.
"""

import os

os.environ["KVTIDE_CPU"] = "1"
if __name__ == "__main__":  # The tests import this file, and some of them read the log.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import argparse
import math
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvtide.cli._progress import progress
from kvtide.replay._chart import require_chart
from kvtide.replay._requests import TOKENS_PER_ID, Trace
from kvtide.replay._synthetic import synthetic_trace
from kvtide.replay._trace import load_trace
from kvtide.simulate._chart import save_chart
from kvtide.simulate._clients import ENDLESS_PATIENCE, Patience, Turn
from kvtide.simulate._compare import compare
from kvtide.simulate._conversations import Conversation, common_blocks, conversations_in, turns_of
from kvtide.simulate._engine import QWEN3_32B_ON_H100, Hardware
from kvtide.simulate._loads import Load, connect_arriving, connect_looping, conversing
from kvtide.simulate._node import Node
from kvtide.simulate._report import print_outcomes
from kvtide.simulate._setups import Setup, kvtide, tuned_stock, usual_setups
from support.clients import generated_agent, unrelated_prompts

_GEOMETRY = QWEN3_32B_ON_H100.geometry
_DOCUMENT_TOKENS, _BATCH_TOKENS = 80_000, 8000
_MAX_TRACE_ROWS = 100_000
# Four times a rank's pool.
_HOST_BYTES = 146 << 30
_AGENTS_FOR_EACH_RANK = (4, 8, 16)


class Mix(NamedTuple):
    seconds: float
    conversations: Sequence[Conversation]
    pause: float
    chat_rate: float
    chat_turns: Sequence[Turn]
    document_rate: float
    num_batch_connections: int
    patience: Patience
    seed: int

    def connect(self, num_agents: int, node: Node) -> None:
        if self.conversations:
            order = list(self.conversations)
            if self.seed:
                random.Random(self.seed).shuffle(order)
            agents = conversing(order, common_blocks(order), num_agents, self.pause)
        else:
            agents = [generated_agent(1000 * self.seed + n, self.pause) for n in range(num_agents)]
        connect_looping(node, agents, self.seconds, self.patience, "agent")
        arriving = (
            ("chat", self.chat_turns, self.chat_rate),
            ("document", unrelated_prompts("document", _DOCUMENT_TOKENS), self.document_rate),
        )
        for seed, (name, turns, rate) in enumerate(arriving, start=len(arriving) * self.seed):
            connect_arriving(node, turns, rate, self.seconds, self.patience, name, seed)
        for number in range(self.num_batch_connections):
            prompts = unrelated_prompts(f"batch {number}", _BATCH_TOKENS)
            node.connect(prompts, 0, "batch", ENDLESS_PATIENCE)


def setups_for(hardware: Hardware, has_host: bool) -> list[Setup]:
    patient = Setup("kvtide, max_wait_s 600", [kvtide(hardware, max_wait_s=600)])
    with_host = hardware._replace(host_bytes=_HOST_BYTES)
    of_host = [
        Setup("Stock, offloading, tuned", tuned_stock(with_host)),
        Setup("kvtide, host tier", [kvtide(with_host)]),
    ]
    return [*usual_setups(hardware), patient, *(of_host if has_host else ())]


def non_negative(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a finite number of at least 0")
    return number


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", nargs="?", type=Path, help="the agents' conversations; by default, generated")
    add("--ranks", type=int, default=1, help="the node's data-parallel ranks")
    add("--lockstep", action="store_true", help="they step together, as a mixture of experts does")
    add("--clients", type=int, nargs="+", help="numbers of agents; by default 4, 8 and 16 a rank")
    add("--seconds", type=non_negative, default=3600, help="the virtual length of each run")
    add("--pause", type=non_negative, default=8, help="an agent's median pause, in seconds")
    add("--timeout", type=float, default=math.inf, help="seconds to a first token, or a retry")
    add("--chat", type=non_negative, default=0, help="chat requests a second")
    add("--chat-trace", type=Path, help="the chat's requests; by default, synthetic")
    add("--documents", type=non_negative, default=0, help="long new prompts a second")
    add("--batch", type=int, default=0, help="the connections of a batch job with no time-out")
    add("--seed", type=int, default=0, help="other clients; 0 keeps a trace's own order")
    add("--no-host", action="store_true", help="leave out the setups that use host memory")
    add("--plot", type=Path, default=Path("target/load.svg"))
    options = parser.parse_args(arguments)
    counts = options.clients or [options.ranks * count for count in _AGENTS_FOR_EACH_RANK]
    try:
        require_chart(options.plot)
        if not (options.ranks > 0 and options.seconds > 0 and options.timeout > 0):
            raise ValueError("--ranks, --seconds and --timeout must be positive")
        if min(*counts, options.batch) < 0:
            raise ValueError("--clients and --batch must be at least 0")
        if not (min(counts) or options.chat or options.documents or options.batch):
            raise ValueError("--clients 0 needs --chat, --documents or --batch")
        mix = Mix(
            options.seconds,
            conversations_in(_read(options.trace), _GEOMETRY) if options.trace else (),
            options.pause,
            options.chat,
            _chat_turns(options.chat_trace, options.chat * options.seconds),
            options.documents,
            options.batch,
            Patience(options.timeout),
            options.seed,
        )
        hardware = Hardware(QWEN3_32B_ON_H100, options.ranks, options.lockstep)
        loads = [Load(count, mix.seconds, partial(mix.connect, count)) for count in counts]
        with progress("Simulating", total=1) as advance:
            outcomes = compare(setups_for(hardware, not options.no_host), loads, advance)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")

    gpus = "one H100, with" if options.ranks == 1 else f"{options.ranks} H100s, each with"
    print(title := f"Simulated: a 32B model on {gpus} 300,000 tokens of KV cache")
    print_outcomes(outcomes, "Agents")
    save_chart(outcomes, "Agents", title, options.plot)
    print(f"\nThe chart is {options.plot}")


def _read(path: Path) -> Trace:
    return load_trace(path, token_block_size=TOKENS_PER_ID, max_rows=_MAX_TRACE_ROWS)


def _chat_turns(path: Path | None, num_expected: float) -> Sequence[Turn]:
    """More than are expected, since the arrivals are random."""
    if not num_expected:
        return ()
    trace = _read(path) if path else synthetic_trace(round(2 * num_expected) + 20)
    return turns_of(trace, _GEOMETRY)


if __name__ == "__main__":
    main()
