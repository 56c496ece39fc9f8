"""What a disk tier gives a simulated node: to many agents, after a restart, and once it is full."""

import os

os.environ["KVTIDE_CPU"] = "1"
if __name__ == "__main__":
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import argparse
import math
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from kvtide._disk_model import ModelledDisk
from kvtide.replay._requests import TOKENS_PER_ID, Trace
from kvtide.replay._synthetic import synthetic_trace
from kvtide.replay._trace import load_trace
from kvtide.simulate._clients import ENDLESS_PATIENCE, Turn
from kvtide.simulate._conversations import (
    Conversation,
    common_blocks,
    conversations_in,
    in_laps,
    turns_of,
)
from kvtide.simulate._disk import SharedDisk
from kvtide.simulate._engine import QWEN3_32B_ON_H100, Hardware
from kvtide.simulate._loads import connect_arriving, connect_looping, conversing
from kvtide.simulate._node import Node
from kvtide.simulate._setups import kvtide
from support.clients import generated_agent

_ENGINE, _RANKS, _HOST_POOLS = QWEN3_32B_ON_H100, 4, 4
_POOL_BYTES = _ENGINE.num_blocks * _ENGINE.block_bytes
_MAX_ROWS = 100_000
_MEDIAN_PAUSE, _CHAT_RATE = 8, 1.4
_MANY_AGENTS, _NUM_ANSWERS = 96, 3000
_RESTARTED_AGENTS, _SECONDS_BEFORE, _SECONDS_AFTER = 48, 1800, 1200
# Chat is counted between the requests by which it has had this many disks of different blocks.
_FIRST_DISKS, _LAST_DISKS = 2, 4


class _SeemingRoom(ModelledDisk):
    """Never says that it is full, so its engines write everything, and it evicts as LRU does."""

    def write(self, keys: Sequence[bytes], values: Sequence[float]) -> bytes:
        outcomes = super().write(keys, values)
        self.lowest_value = None
        return outcomes


def node_of_agents(hardware: Hardware, conversations: Sequence[Conversation], count: int) -> Node:
    if conversations:
        agents = conversing(conversations, common_blocks(conversations), count, _MEDIAN_PAUSE)
    else:
        agents = [generated_agent(seed, _MEDIAN_PAUSE) for seed in range(count)]
    node = kvtide(hardware).start()
    connect_looping(node, agents, math.inf, ENDLESS_PATIENCE)
    return node


def many_agents(hardware: Hardware, conversations: Sequence[Conversation]) -> None:
    results = node_of_agents(hardware, conversations, _MANY_AGENTS).run(_NUM_ANSWERS)
    print(f"\n{_MANY_AGENTS} agents, {_NUM_ANSWERS:,} requests")
    print(f"  {results.per_minute:.1f} requests a minute, and {results.hit_rate:.1%} of tokens hit")


def restart(hardware: Hardware, conversations: Sequence[Conversation]) -> None:
    print(f"\n{_RESTARTED_AGENTS} agents, for {_SECONDS_AFTER // 60} minutes")
    for label, restarts in (("With no restart", False), ("After a kill and a restart", True)):
        node = node_of_agents(hardware, conversations, _RESTARTED_AGENTS)
        num_before = node.run(seconds=_SECONDS_BEFORE).num_answered
        if restarts:
            node.restart()
        prefilled_before = sum(rank.num_prefilled_tokens for rank in node.ranks)
        num_answered = node.run(seconds=_SECONDS_BEFORE + _SECONDS_AFTER).num_answered - num_before
        prefilled = sum(rank.num_prefilled_tokens for rank in node.ranks) - prefilled_before
        print(f"  {label:28}{prefilled / 1e6:.2f}M tokens prefilled for {num_answered:,} answers")


def turns_to_fill(trace: Trace, num_blocks: int) -> list[Turn]:
    """The trace's turns, again and again with new contents, until they have this many blocks."""
    common = common_blocks(conversations_in(trace, _ENGINE.geometry))
    endless = chain.from_iterable(in_laps([turns_of(trace, _ENGINE.geometry)], common))
    turns, blocks = [], set[bytes]()
    for turn in islice(endless, _MAX_ROWS):
        turns.append(turn)
        blocks.update(turn.hashes)
        if len(blocks) >= num_blocks:
            return turns
    raise ValueError(f"{_MAX_ROWS:,} chat requests are too few for this disk. Lower --disk")


def full_disk(hardware: Hardware, trace: Trace) -> None:
    num_blocks = hardware.disk_bytes // _ENGINE.block_bytes
    first = len(turns_to_fill(trace, _FIRST_DISKS * num_blocks))
    turns = turns_to_fill(trace, _LAST_DISKS * num_blocks)
    print(f"\nChat on a full disk, from request {first:,} to {len(turns):,}")
    print(f"  {'':20}Blocks written    Read  Tokens hit  TTFT p50     p90     p99")
    server, figures = kvtide(hardware), []
    for label, model in (("Writing everything", _SeemingRoom), ("kvtide", ModelledDisk)):
        shared = SharedDisk(_ENGINE, hardware.disk_bytes, hardware.disk_bandwidth)
        disk = shared.model = model(num_blocks, shared.model.seconds_per_block)
        node = Node(
            "kvtide", num_ranks=_RANKS, balancer=server.balancer, link=shared, **server.engine_args
        )
        connect_arriving(node, turns, _CHAT_RATE, math.inf, ENDLESS_PATIENCE)
        before = node.run(first)
        disk.num_written = disk.num_read = 0
        results = node.run()
        del results.first_token_seconds[:first]
        hits = results.hit_tokens - before.hit_tokens
        waits = f"{results.ttft(50):10.2f}{results.ttft(90):8.2f}{results.ttft(99):8.2f}"
        print(f"  {label:20}{disk.num_written:14,}{disk.num_read:8,}{hits / 1e6:11.2f}M{waits}")
        figures.append((disk.num_written, hits))
    writes, kept = (ours / max(whole, 1) for whole, ours in zip(*figures, strict=True))
    print(f"  kvtide makes {writes:.1%} of the writes, and has {kept:.1%} of the hits")


def _read(path: Path) -> Trace:
    return load_trace(path, token_block_size=TOKENS_PER_ID, max_rows=_MAX_ROWS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, ["agents", "restart", "chat"]
    add("trace", nargs="?", type=Path, help="the agents' conversations; by default, generated")
    add("--chat-trace", type=Path, help="the chat's requests; by default, synthetic")
    add("--traffic", nargs="+", choices=names, default=names)
    add("--disk", type=int, default=20, help="the disk's size, in pools for each rank")
    options = parser.parse_args()
    if options.disk < 1:
        parser.error("--disk must be at least 1")
    host_bytes, disk_bytes = _HOST_POOLS * _POOL_BYTES, _RANKS * options.disk * _POOL_BYTES
    hardware = Hardware(_ENGINE, _RANKS, host_bytes=host_bytes, disk_bytes=disk_bytes)
    try:
        agents = conversations_in(_read(options.trace), _ENGINE.geometry) if options.trace else []
        chat = _read(options.chat_trace) if options.chat_trace else synthetic_trace()
        print(f"Simulated: a 32B model on {_RANKS} H100s, each with 300,000 tokens of KV cache")
        print(f"A rank has a host of {_HOST_POOLS} such pools, and {options.disk} of a shared disk")
        if "agents" in options.traffic:
            many_agents(hardware, agents)
        if "restart" in options.traffic:
            restart(hardware, agents)
        if "chat" in options.traffic:
            full_disk(hardware, chat)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
