"""A server of one or more ranks, its clients' connections, and the virtual time of both."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from kvtide.simulate._balancers import Balancer, VllmBalancer
from kvtide.simulate._clients import ENDLESS_PATIENCE, Client, Patience, Turn
from kvtide.simulate._engine import QWEN3_32B_ON_H100, Engine
from kvtide.simulate._link import Link, host_link
from kvtide.simulate._lockstep import Lockstep
from kvtide.simulate._rank import Output, Rank
from kvtide.simulate._results import Results
from kvtide.simulate._scheduler import scheduler_for

# How often vLLM's coordinator sends the ranks' counts to the API servers.
_COUNTS_SECONDS = 0.1


@dataclass(eq=False)
class _Connection:
    client: Client
    client_class: str
    patience: Patience
    num_retries: int = 0
    waiting_since: float | None = None
    """The time of the turn's first attempt, until it has a first token or has failed."""


class _Attempt(NamedTuple):
    connection: _Connection
    turn: Turn
    rank: int


class Node:
    """Every rank has `engine`'s sizes, and a scheduler with this backend and these arguments.

    `link` makes the workers' side of a rank's tiers, each time that the rank starts.
    """

    def __init__(
        self,
        backend: str,
        engine: Engine = QWEN3_32B_ON_H100,
        *,
        num_ranks: int = 1,
        lockstep: bool = False,
        balancer: Callable[["Node"], Balancer] = VllmBalancer,
        link: Callable[[Any, Engine], Link] = host_link,
        skips_repeats: bool = True,
        **engine_args: Any,
    ) -> None:
        self.engine, self.now = engine, 0.0
        self._new_scheduler = partial(scheduler_for, engine, backend, **engine_args)
        self._new_balancer, self._new_link = balancer, link
        self.in_lockstep, self._skips_repeats = lockstep, skips_repeats
        self._numbers = count()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._connections: dict[_Connection, None] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._total, self._by_class = Results(), defaultdict[str, Results](Results)
        self._start(num_ranks)

    def _start(self, num_ranks: int) -> None:
        self.ranks = [
            Rank(scheduler, self.engine, self._new_link(scheduler, self.engine), lambda: self.now)
            for scheduler in (self._new_scheduler() for _ in range(num_ranks))
        ]
        groups = [self.ranks] if self.in_lockstep else [[rank] for rank in self.ranks]
        self._locksteps = [Lockstep(ranks, self._skips_repeats) for ranks in groups]
        self.published_counts = [rank.counts for rank in self.ranks]
        """The counts as the API servers last got them. A new list comes only with a change."""
        self.balancer = self._new_balancer(self)

    def restart(self) -> None:
        """Replaces the ranks and the front end at once. Clients send again what was in flight."""
        attempts, self._attempts = self._attempts, {}
        self._start(len(self.ranks))
        for connection, turn, _ in attempts.values():
            self._send(connection, turn)

    def connect(
        self,
        client: Client,
        after: float = 0.0,
        client_class: str = "",
        patience: Patience = ENDLESS_PATIENCE,
    ) -> None:
        """Has a client send its first turn after some seconds."""
        self._connections[connection := _Connection(client, client_class, patience)] = None
        self._by_class.setdefault(client_class, Results())
        self._later(after, self._begin_turn, connection)

    # Time

    def run(self, num_answers: float = math.inf, seconds: float = math.inf) -> Results:
        """Runs until there have been this many answers or seconds in all, or no client is left."""
        while self._connections and self._total.num_answered < num_answers and self.now < seconds:
            self.step(until=seconds)
        return self.results

    def step(self, until: float = math.inf) -> None:
        """Runs until some rank's step has ended. At any one time, requests come before a step."""
        while True:
            while self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()
            for lockstep in self._locksteps:
                if lockstep.end_time is None:
                    lockstep.begin(self.now)
            end_time, index = min(
                (lockstep.end_time or 0, index) for index, lockstep in enumerate(self._locksteps)
            )
            time = min(end_time, self._timers[0][0] if self._timers else math.inf, until)
            if time == math.inf or not self._connections:
                return
            self._advance_to(time)
            if time == end_time:
                for output in self._locksteps[index].end():
                    self._deliver(output)
            if time in (end_time, until):
                return

    def _advance_to(self, time: float) -> None:
        if time // _COUNTS_SECONDS > self.now // _COUNTS_SECONDS:
            counts = [rank.counts for rank in self.ranks]
            if counts != self.published_counts:
                self.published_counts = counts
        self.now = time

    def _later(self, seconds: float, action: Callable[..., None], *args: object) -> None:
        call: Callable[[], None] = partial(action, *args)
        heapq.heappush(self._timers, (self.now + seconds, next(self._numbers), call))

    # A turn

    def _begin_turn(self, connection: _Connection) -> None:
        if (turn := next(connection.client, None)) is None:
            del self._connections[connection]
            return
        if not self.engine.can_serve(turn.final_length):
            raise ValueError(f"a request of {turn.final_length:,} tokens exceeds the engine")
        connection.num_retries, connection.waiting_since = 0, self.now
        self._send(connection, turn)

    def _send(self, connection: _Connection, turn: Turn) -> None:
        name = str(next(self._numbers))
        of_prompt = turn.hashes[: turn.num_tokens // self.engine.geometry.hash_size]
        rank = self.balancer.choose(name, turn._replace(hashes=of_prompt))
        self._attempts[name] = _Attempt(connection, turn, rank)
        self.ranks[rank].submit(name, turn)
        self._wake(rank)
        if connection.patience.timeout < math.inf:
            self._later(connection.patience.timeout, self._time_out, name)

    def _wake(self, rank: int) -> None:
        self._locksteps[0 if self.in_lockstep else rank].wake(self.now)

    def _time_out(self, name: str) -> None:
        if name not in self._attempts or self._attempts[name].connection.waiting_since is None:
            return
        connection, turn, rank = self._attempts.pop(name)
        self.ranks[rank].abort(name)
        self._wake(rank)
        self.balancer.on_end(name, rank, turn, is_answered=False)
        has_failed = connection.num_retries == connection.patience.retries
        for results in self._tallies(connection):
            results.num_timeouts += 1
            results.num_failed += has_failed
        if has_failed:
            self._end_wait(connection)
            self._later(turn.pause, self._begin_turn, connection)
        else:
            connection.num_retries += 1
            self._later(connection.patience.backoff, self._send, connection, turn)

    def _deliver(self, output: Output) -> None:
        # Its client may have given up while the step ran.
        if output.name not in self._attempts:
            return
        connection, turn, rank = self._attempts[output.name]
        if output.num_hit_tokens is not None:
            self.balancer.on_first_token(output.name, rank, output.num_hit_tokens)
            self._end_wait(connection)
            for results in self._tallies(connection):
                results.prompt_tokens += turn.num_tokens
                results.hit_tokens += output.num_hit_tokens
        if output.is_finished:
            del self._attempts[output.name]
            self.balancer.on_end(output.name, rank, turn, is_answered=True)
            for results in self._tallies(connection):
                results.num_answered += 1
            self._later(turn.pause, self._begin_turn, connection)

    def _end_wait(self, connection: _Connection) -> None:
        # After a restart, a turn can get a first token for the second time.
        if connection.waiting_since is not None:
            for results in self._tallies(connection):
                results.first_token_seconds.append(self.now - connection.waiting_since)
            connection.waiting_since = None

    # Results

    def _tallies(self, connection: _Connection) -> tuple[Results, Results]:
        return self._total, self._by_class[connection.client_class]

    @property
    def results(self) -> Results:
        """A copy of all clients' results so far."""
        return self._so_far(self._total)

    @property
    def results_by_class(self) -> dict[str, Results]:
        return {name: self._so_far(results, name) for name, results in self._by_class.items()}

    def _so_far(self, results: Results, client_class: str | None = None) -> Results:
        unfinished = [
            self.now - connection.waiting_since
            for connection in self._connections
            if connection.waiting_since is not None
            and client_class in (None, connection.client_class)
        ]
        waits = results.first_token_seconds + unfinished
        return replace(results, seconds=self.now, first_token_seconds=waits)
