"""Serves a trace's requests on the Rust core, with the calls that the scheduler makes.

It is a discrete-event simulation. A request is prefilled at its start, and its answer's tokens are
spread evenly from then to its end. Only the decode steps on either side of a block's boundary are
run, since no other changes the cache.

As in vLLM, a request that does not fit waits in order, and one that cannot grow preempts the latest
to have started. One that is late catches up at once, so no turn overtakes the answer before it.
A copy to or from a tier takes no time.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from kvtide._core.messages import Prompt, Step
from kvtide._disk_model import DiskReplay, ModelledDisk
from kvtide._native import HostTier, Manager
from kvtide.replay._balancers import Balancer, OneRank
from kvtide.replay._geometry import Geometry
from kvtide.replay._prompts import TracePrompt


@dataclass(slots=True)
class _Request:
    name: str
    traced: TracePrompt
    length: int
    """Its prompt and its output so far."""
    num_computed: int = 0
    hit: int | None = None
    """The hit of its first start."""
    next_event: int = -1
    """The number of its event in the heap. A preemption leaves a stale one there."""
    is_enqueued: bool = False
    rank: int | None = None


class Served(NamedTuple):
    rank: int
    num_hit: int


def serve(
    engines: Sequence["Engine"],
    balancer: Balancer,
    prompts: Sequence[TracePrompt],
    advance: Callable[[int], None],
) -> list[Served]:
    """Serves requests on a node's ranks. They are in order of start, and each fits a pool."""
    requests = [
        _Request(str(number), traced, traced.length) for number, traced in enumerate(prompts)
    ]
    queued = (each for each in requests if each.traced.span.arrival < each.traced.span.start)
    arrivals = deque(sorted(queued, key=lambda request: request.traced.span.arrival))
    seconds = 0.0

    def run_until(time: float) -> None:
        for engine in engines:
            engine.seconds = seconds
            engine.run_until(time)
            for request in engine.started:
                balancer.on_first_token(request.name, request.hit or 0)
            for request in engine.ended:
                balancer.on_end(request.name, request.traced, seconds)
            engine.started.clear()
            engine.ended.clear()

    def engine_of(request: _Request) -> Engine:
        nonlocal seconds
        if request.rank is None:
            seconds = max(seconds, request.traced.arrival_seconds)
            request.rank = balancer.choose(request.name, request.traced, seconds)
        return engines[request.rank]

    for request in requests:
        start = request.traced.span.start
        while arrivals and (arrival := arrivals[0].traced.span.arrival) <= start:
            run_until(arrival)
            engine_of(arrivals[0]).enqueue(arrivals[0])
            arrivals.popleft()
        run_until(start)
        engine_of(request).submit(request)
        advance(1)
    run_until(math.inf)
    return [Served(request.rank or 0, request.hit or 0) for request in requests]


class Engine:
    def __init__(
        self,
        geometry: Geometry,
        num_blocks: int,
        policy: str,
        num_host_blocks: int = 0,
        disk: ModelledDisk | None = None,
    ) -> None:
        self._core = Manager(geometry.layout(num_blocks, policy, num_host_blocks))
        self._host = HostTier(self._core) if num_host_blocks else None
        if self._host is not None:
            self._host.configure(geometry.step_tokens)
        self._disk = None if disk is None else DiskReplay(self._core, disk)
        self.seconds = 0.0
        """The node's real clock, by which the disk values its blocks."""
        self._hash_size, self._step_tokens = geometry.hash_size, geometry.step_tokens
        # Stock vLLM keeps duplicate blocks.
        self._skips_dedup = policy == "lru"
        self._waiting: deque[_Request] = deque()
        self._running: dict[str, _Request] = {}
        self._events: list[tuple[float, int, _Request]] = []
        self._event_numbers = count()
        self._now = -math.inf
        self._is_full = False
        # The starts and ends that have yet to be reported to the balancer.
        self.started: list[_Request] = []
        self.ended: list[_Request] = []

    @property
    def missed_tokens(self) -> dict[str, int]:
        return self._core.missed_tokens

    def serve(self, prompts: Sequence[TracePrompt], advance: Callable[[int], None]) -> list[int]:
        """The tokens that each request hits, with this engine alone."""
        return [served.num_hit for served in serve([self], OneRank(), prompts, advance)]

    def submit(self, request: _Request) -> None:
        """Starts a request now, or as soon as there is room."""
        self._waiting.append(request)
        self.run_until(self._now)
        if self._waiting:
            self.enqueue(request)

    def run_until(self, end: float) -> None:
        events = self._events
        while True:
            if self._waiting and not self._is_full and not (events and events[0][0] <= self._now):
                self._start(self._waiting[0])
            elif events and events[0][0] <= end:
                time, number, request = heappop(events)
                self._now = max(self._now, time)
                if number == request.next_event:
                    self._decode(request)
            else:
                break
        self._now = end

    def enqueue(self, request: _Request) -> None:
        if request.hit is None and not request.is_enqueued:
            request.is_enqueued = True
            self._protect_hit(request)

    def _protect_hit(self, request: _Request) -> None:
        hashes = request.traced.hashes[: request.length // self._hash_size]
        self._core.enqueue(request.name, hashes, request.length, 0)

    def _start(self, request: _Request) -> None:
        """Starts and prefills the head of the queue, if it fits."""
        core, name, hashes, length = self._core, request.name, request.traced.hashes, request.length
        core.begin_step()
        if not self._load(request):
            self._wait_for_room()
            return
        hit = core.lookup(hashes, length - 1, length)
        prompt = Prompt(request.traced.length, hit.junction)

        def chunk_from(start: int) -> Step:
            end = min(start + self._step_tokens, length)
            end = start + core.split((start, end, end, start, length), prompt, length)
            if end == start:
                raise ValueError(
                    f"steps of {self._step_tokens} tokens are too short for this model"
                )
            return start, end, end, start, length

        step = chunk_from(hit.num_tokens)
        granted = core.allocate(
            name,
            hashes,
            step,
            prompt,
            num_reused=hit.num_tokens,
            must_fit=True,
            skips_dedup=self._skips_dedup,
            is_uncounted=request.hit is not None,
        )
        if granted is None:
            if not self._wait_for_stores():
                self._wait_for_room()
            return
        self._running[name] = self._waiting.popleft()
        if request.hit is None:
            request.hit = hit.num_tokens
            self.started.append(request)
        request.num_computed = step[1]
        core.publish(name, hashes, step[1])
        self._core.answer_at_once(request.name)
        while request.num_computed < length:
            core.begin_step()
            if not self._advance(request, chunk_from(request.num_computed)):
                return
        if request.traced.final_length > length:
            # Its first decode step frees the states and windows that its last chunk has outgrown.
            self._core.begin_step()
            request.length += 1
            if not self._advance(request, (length, length + 1, length + 1, length, length + 1)):
                return
        self._schedule(request)

    def _next_boundary(self, request: _Request) -> int:
        boundary = request.num_computed + -request.num_computed % self._hash_size
        return min(boundary, request.traced.final_length)

    def _schedule(self, request: _Request) -> None:
        """Queues the request's next event, for when its answer reaches a boundary or ends."""
        traced, (_, start, time) = request.traced, request.traced.span
        if (num_left := traced.final_length - self._next_boundary(request)) > 0:
            time -= (time - start) * num_left / traced.num_decoded
        request.length = min(request.num_computed + 1, traced.final_length)
        request.next_event = next(self._event_numbers)
        heappush(self._events, (time, request.next_event, request))

    def _decode(self, request: _Request) -> None:
        """Computes the last token before the request's next boundary, and the first after it."""
        boundary, final = self._next_boundary(request), request.traced.final_length
        for at in range(max(boundary - 1, request.num_computed), min(boundary + 1, final)):
            request.num_computed, request.length = at, at + 1
            self._core.begin_step()
            if not self._advance(request, (at, at + 1, at + 1, at, at + 1)):
                return
        if boundary < final:
            self._schedule(request)
        else:
            self._free(request, is_complete=True)
            self.ended.append(request)
            if self._disk is not None:
                self._disk.settle(self.seconds)
            self._is_full = False

    def _advance(self, request: _Request, step: Step) -> bool:
        """Runs a step of a running request, unless the request has to be preempted."""
        while self._core.advance(request.name, request.traced.hashes, step) is None:
            if self._wait_for_stores():
                continue
            victim = next(reversed(self._running.values()))
            self._protect_hit(victim)
            self._free(victim, is_complete=False)
            self._waiting.appendleft(victim)
            self._wait_for_room()
            if victim is request:
                return False
        request.num_computed = step[1]
        self._core.answer_at_once(request.name)
        return True

    def _load(self, request: _Request) -> bool:
        """Brings the request's hit back from the host tier. Returns False if it has no room yet."""
        if self._host is None:
            return True
        lookup = request.name, request.traced.hashes, request.length - 1, request.length
        if self._disk is not None:
            self._disk.fetch(*lookup, self.seconds)
        while (status := self._host.load(*lookup)) == "loading":
            self._copy(self._host)
        return status == "ready"

    def _wait_for_stores(self) -> bool:
        """Returns whether an allocation was refused only for want of stores, which are now done."""
        if self._host is None or not self._host.awaits_copies:
            return False
        self._copy(self._host)
        self._core.begin_step()
        return True

    def _copy(self, host: HostTier) -> None:
        if self._disk is None:
            host.copy_at_once()
        else:
            self._disk.settle(self.seconds)

    def _wait_for_room(self) -> None:
        if not self._running:
            raise ValueError("a request does not fit a pool that its layout says is large enough")
        self._is_full = True

    def _free(self, request: _Request, is_complete: bool) -> None:
        core = self._core
        core.finish_free(core.defer_free(request.name, request.num_computed, is_complete))
        del self._running[request.name]
        request.next_event = -1
