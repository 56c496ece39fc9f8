"""The option `record`: a trace of the engine's requests, which `kvtide replay` reads.

The scheduler's thread only notes times and lengths. A thread of the recorder's own turns block
hashes into ids and writes them. The ids are keyed digests and the key is never saved, so nobody can
test a guessed prompt against the file. Nothing that goes wrong in writing reaches the engine.
"""

import errno
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, TYPE_CHECKING, NamedTuple

from kvtide._core.layout import Layout
from kvtide.replay._recording import Origin, format_header, format_reset, format_row, format_step
from kvtide.replay._requests import MAX_BLOCKS, MAX_REQUESTS, Span, Step

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

    from kvtide.vllm._cache.adapters import Adapter

# vLLM shows only the loggers under its own name.
logger = logging.getLogger("vllm.kvtide")

# The rows and blocks that may wait for a slow disk. Past that, they would grow without bound.
_MAX_BACKLOG = 1 << 21
# The writer lets go of the GIL after this many ids, so the scheduler never waits long for it.
_IDS_AT_A_TIME = 128
_SECONDS_TO_CLOSE = 5
# Steps are sampled. The pause doubles after each so many, which bounds their share of the file.
_SECONDS_BETWEEN_STEPS, _STEPS_PER_DOUBLING = 0.1, 5000
_STOPPED = "kvtide has stopped recording to %r: %s"


@dataclass(frozen=True)
class Server:
    """What the recorders of one server's ranks have in common. It travels with the config."""

    num_ranks: int = 1
    key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def key_id(self) -> str:
        return blake2b(key=self.key, digest_size=8, person=b"key").hexdigest()


class _Ended(NamedTuple):
    span: Span
    length: int
    num_output: int
    hit: int
    hashes: Sequence[bytes]
    adapter: "Adapter | None"


class Recorder:
    """Notes each request's arrival and start, and writes a row for it at its end."""

    def __init__(
        self,
        path: str,
        layout: Layout,
        block_bytes: int,
        step_tokens: int,
        origin: Origin,
        key: bytes,
        computes_inline: bool = False,
    ) -> None:
        if not any(group.is_cached for group in layout.groups):
            raise ValueError('kvtide\'s "record" needs prefix caching, which is off. Drop it.')
        self._hash_size = layout.hash_block_size
        self._keyed = blake2b(key=key, digest_size=8)
        self._arrivals: dict[str, tuple[float, int]] = {}
        self._starts: dict[str, tuple[float, int]] = {}
        self._steps = _StepTimer(computes_inline)
        self._num_requests = self._num_blocks = 0
        # Each of these counts is changed by one thread only.
        self._num_queued = self._num_written = 0
        self._queue: SimpleQueue[_Ended | bytes | None] = SimpleQueue()
        self._epoch = time.time() - time.monotonic()
        self._writer: Thread | None = None
        self.is_on = False
        if (created := _create(path)) is None:
            return
        self.path, file = created
        self.is_on = True
        header = format_header(layout, block_bytes, step_tokens, origin)
        self._writer = Thread(target=self._write, args=(file, header), name="record", daemon=True)
        self._writer.start()
        logger.info("kvtide is recording to %r", str(self.path))

    def on_arrival(self, request_id: str, num_tokens: int) -> None:
        if self.is_on:
            self._arrivals[request_id] = self._now(), num_tokens

    def before_step(self) -> None:
        self._steps.begin()

    def on_step(self, output: "SchedulerOutput", requests: Mapping[str, "Request"]) -> None:
        for new in output.scheduled_new_reqs:
            self.on_start(new.req_id, new.num_computed_tokens)
        self._steps.on_scheduled(output, requests)

    def on_answer(self, output: "SchedulerOutput") -> None:
        if (step := self._steps.on_answer(output)) is not None:
            self._put(format_step(step))

    def on_start(self, request_id: str, num_hit: int) -> None:
        """Notes when a request starts, and its hit. Only its first start counts."""
        if request_id in self._arrivals:
            self._starts.setdefault(request_id, (self._now(), num_hit))

    def on_end(
        self,
        request_id: str,
        num_tokens: int,
        hashes: Sequence[bytes],
        adapter: "Adapter | None" = None,
    ) -> None:
        """Queues the row of a request that has ended, unless it never ran."""
        arrived, started = self._arrivals.pop(request_id, None), self._starts.pop(request_id, None)
        if not (self.is_on and arrived and started):
            return
        (arrival, length), (start, hit) = arrived, started
        self._num_requests += 1
        self._num_blocks += num_tokens // self._hash_size
        if self._num_requests > MAX_REQUESTS or self._num_blocks > MAX_BLOCKS:
            self._stop(f"the limits are {MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} blocks")
            return
        span, num_output = Span(arrival, start, self._now()), max(num_tokens - length, 0)
        hashes = hashes[: num_tokens // self._hash_size]
        self._put(_Ended(span, length, num_output, min(hit, length), hashes, adapter))

    def on_reset(self, adapter: "Adapter | None" = None) -> None:
        """Notes that an adapter's blocks have gone, or all blocks."""
        self._put(format_reset(self._now(), self._id_of(adapter)))

    def close(self) -> None:
        """Writes what is left. It gives up on a disk that hangs."""
        if self._writer is not None:
            self.is_on = False
            self._queue.put(None)
            self._writer.join(_SECONDS_TO_CLOSE)

    def _now(self) -> float:
        return 1000 * (self._epoch + time.monotonic())

    def _put(self, row: _Ended | bytes) -> None:
        if not self.is_on:
            return
        if self._num_queued - self._num_written > _MAX_BACKLOG:
            self._stop("the disk does not keep up")
        else:
            self._num_queued += _weight(row)
            self._queue.put(row)

    def _stop(self, reason: str) -> None:
        """The writer may hang, so this thread logs the reason."""
        self.is_on = False
        self._queue.put(None)
        logger.warning(_STOPPED, str(self.path), reason)

    def _write(self, file: IO[bytes], header: bytes) -> None:
        try:
            with file:
                file.write(header)
                file.flush()
                while (row := self._queue.get()) is not None:
                    file.write(row if isinstance(row, bytes) else self._format(row))
                    file.flush()
                    self._num_written += _weight(row)
        except OSError as error:
            logger.warning(_STOPPED, str(self.path), error.strerror)
        finally:
            self.is_on = False

    def _format(self, request: _Ended) -> bytes:
        span, length, num_output, hit, hashes, adapter = request
        ids = list(self._ids(hashes))
        return format_row(span, length, num_output, hit, ids, self._id_of(adapter))

    def _ids(self, hashes: Sequence[bytes]) -> Iterator[str]:
        for number, block_hash in enumerate(hashes, 1):
            yield self._digest(block_hash)
            if number % _IDS_AT_A_TIME == 0:
                time.sleep(0)

    def _id_of(self, adapter: "Adapter | None") -> str | None:
        return None if adapter is None else self._digest(ascii(adapter).encode())

    def _digest(self, data: bytes) -> str:
        (digest := self._keyed.copy()).update(data)
        return digest.hexdigest()


class _StepTimer:
    """Times a step now and then.

    Steps can overlap. So one lasts from its scheduling or from the answer before, whichever is
    later, to its own answer. But where the scheduler's own thread computes, the next step is done
    before that answer is read. There a step lasts until the scheduler is next called.
    """

    def __init__(self, computes_inline: bool) -> None:
        self._computes_inline = computes_inline
        self._began = self._answered = self._due = 0.0
        self._num_timed = 0
        self._sample: tuple[SchedulerOutput, float, Step] | None = None

    def begin(self) -> None:
        self._began = time.monotonic()
        self._end_inline_step(self._began)

    def _end_inline_step(self, now: float) -> None:
        if self._computes_inline and self._sample and not self._sample[2].seconds:
            output, began, step = self._sample
            self._sample = output, began, step._replace(seconds=now - began)

    def on_scheduled(self, output: "SchedulerOutput", requests: Mapping[str, "Request"]) -> None:
        if self._began < self._due or self._sample or not output.total_num_scheduled_tokens:
            return
        chunks = [
            (length, requests[name].num_computed_tokens)
            for name, length in output.num_scheduled_tokens.items()
        ]
        num_pairs = sum(length * (2 * end - length) for length, end in chunks) // 2
        num_context = sum(end for _, end in chunks)
        step = Step(0, len(chunks), output.total_num_scheduled_tokens, num_pairs, num_context)
        self._sample = output, self._began, step
        self._num_timed += 1
        pause = _SECONDS_BETWEEN_STEPS * 2 ** (self._num_timed // _STEPS_PER_DOUBLING)
        self._due = self._began + pause

    def on_answer(self, output: "SchedulerOutput") -> Step | None:
        before, self._answered = self._answered, time.monotonic()
        self._end_inline_step(self._answered)
        if self._sample is None or self._sample[0] is not output:
            return None
        (_, began, step), self._sample = self._sample, None
        return step._replace(seconds=step.seconds or self._answered - max(began, before))


def _weight(row: _Ended | bytes) -> int:
    return 1 if isinstance(row, bytes) else 1 + len(row.hashes)


def _create(name: str) -> tuple[Path, IO[bytes]] | None:
    """A new file that only its owner can read. If the name is taken, it gets a number.

    So neither a restart nor another data-parallel rank overwrites a recording.
    """
    try:
        path = Path(name).expanduser()
        is_something_else = path.exists() and not path.is_file()
    except (OSError, RuntimeError) as error:
        raise ValueError(f"kvtide cannot record to {name!r}: {error}") from None
    if is_something_else or name.endswith("/"):
        raise ValueError(f'kvtide\'s "record" must name a file, and {name!r} is not one.')
    if path.suffix == ".gz":
        raise ValueError(f'kvtide\'s "record" writes plain text. Drop the ".gz" of {name!r}.')
    for number in count():
        named = path.with_stem(f"{path.stem}.{number}") if number else path
        try:
            return named, open(named, "xb", opener=lambda it, flags: os.open(it, flags, 0o600))
        except FileExistsError:
            continue
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise ValueError(
                    f"kvtide cannot record to {str(named)!r}: {error.strerror}."
                ) from None
            logger.warning("kvtide cannot record to %r: %s", str(named), error.strerror)
            break
    return None
