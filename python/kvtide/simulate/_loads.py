"""The clients that a trace is played by."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from kvtide.simulate._clients import Client, Patience, Turn, arrivals, with_random_pauses
from kvtide.simulate._conversations import Conversation, in_laps

if TYPE_CHECKING:
    from kvtide.simulate._node import Node

# Clients start this far apart, or closer if all must have started in this share of the run.
_SECONDS_BETWEEN_STARTS, _RAMP_SHARE = 5, 0.1


class Load(NamedTuple):
    level: float
    """The number of clients, or the requests that arrive in a second."""
    seconds: float
    connect: Callable[["Node"], None]


def conversing(
    conversations: Sequence[Conversation],
    common: set[bytes],
    num_clients: int,
    median_pause: float | None,
) -> list[Client]:
    """Clients that each take the next conversation. With no median, turns keep their own pauses."""
    shared = in_laps(conversations, common)
    clients = [chain.from_iterable(shared) for _ in range(num_clients)]
    if median_pause is None:
        return list(clients)
    return [with_random_pauses(turns, median_pause, seed) for seed, turns in enumerate(clients)]


def connect_looping(
    node: "Node", clients: Sequence[Client], seconds: float, patience: Patience, name: str = ""
) -> None:
    """Connects clients that wait for each answer, a few seconds apart."""
    for number, client in enumerate(clients):
        gap = min(_SECONDS_BETWEEN_STARTS, _RAMP_SHARE * seconds / len(clients))
        node.connect(client, number * gap, name, patience)


def connect_arriving(
    node: "Node",
    turns: Iterable[Turn],
    rate: float,
    seconds: float,
    patience: Patience,
    name: str = "",
    seed: int = 0,
) -> None:
    """Gives each turn a client of its own, which comes at a random time and waits for no other."""
    for time, turn in zip(arrivals(rate, seconds, seed), turns, strict=False):
        node.connect(iter([turn._replace(pause=0)]), time, name, patience)
