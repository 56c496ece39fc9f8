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
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, NamedTuple

from kvtide._core.layout import Layout
from kvtide.replay._recording import format_header, format_row
from kvtide.replay._requests import MAX_BLOCKS, MAX_REQUESTS, Span

# vLLM shows only the loggers under its own name.
logger = logging.getLogger("vllm.kvtide")

# The requests and blocks that may wait for a slow disk. Past that, they would grow without bound.
_MAX_BACKLOG = 1 << 21
# The writer lets go of the GIL after this many ids, so the scheduler never waits long for it.
_IDS_AT_A_TIME = 128
_SECONDS_TO_CLOSE = 5
_STOPPED = "kvtide has stopped recording to %r: %s"


class _Ended(NamedTuple):
    span: Span
    length: int
    num_output: int
    hit: int
    hashes: Sequence[bytes]
    version: str


class _Reset:
    """The cache was emptied."""


class Recorder:
    """Notes each request's arrival and start, and writes a row for it at its end."""

    def __init__(self, path: str, layout: Layout, block_bytes: int, step_tokens: int) -> None:
        if not any(group.is_cached for group in layout.groups):
            raise ValueError('kvtide\'s "record" needs prefix caching, which is off. Drop it.')
        self._hash_size = layout.hash_block_size
        self._arrivals: dict[str, tuple[float, int]] = {}
        self._starts: dict[str, tuple[float, int]] = {}
        self._num_requests = self._num_blocks = 0
        # Each of these counts is changed by one thread only.
        self._num_queued = self._num_written = 0
        self._queue: SimpleQueue[_Ended | _Reset | None] = SimpleQueue()
        self._epoch = time.time() - time.monotonic()
        self._writer: Thread | None = None
        self._is_on = False
        if (created := _create(path)) is None:
            return
        self.path, file = created
        self._is_on = True
        header = format_header(layout, block_bytes, step_tokens)
        self._writer = Thread(target=self._write, args=(file, header), name="record", daemon=True)
        self._writer.start()
        logger.info("kvtide is recording to %r", str(self.path))

    def on_arrival(self, request_id: str, num_tokens: int) -> None:
        if self._is_on:
            self._arrivals[request_id] = self._now(), num_tokens

    def on_start(self, request_id: str, num_hit: int) -> None:
        """Notes when a request starts, and its hit. Only its first start counts."""
        if request_id in self._arrivals:
            self._starts.setdefault(request_id, (self._now(), num_hit))

    def on_end(
        self, request_id: str, num_tokens: int, hashes: Sequence[bytes], version: str = ""
    ) -> None:
        """Queues the row of a request that has ended, unless it never ran.

        Requests on different versions of the weights get no id in common.
        """
        arrived, started = self._arrivals.pop(request_id, None), self._starts.pop(request_id, None)
        if not (self._is_on and arrived and started):
            return
        (arrival, length), (start, hit) = arrived, started
        self._num_requests += 1
        self._num_blocks += num_tokens // self._hash_size
        if self._num_requests > MAX_REQUESTS or self._num_blocks > MAX_BLOCKS:
            self._stop(f"the limits are {MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} blocks")
        elif self._num_queued - self._num_written > _MAX_BACKLOG:
            self._stop("the disk does not keep up")
        else:
            span, hashes = (
                Span(arrival, start, self._now()),
                hashes[: num_tokens // self._hash_size],
            )
            self._num_queued += 1 + len(hashes)
            self._queue.put(
                _Ended(span, length, max(num_tokens - length, 0), min(hit, length), hashes, version)
            )

    def on_reset(self) -> None:
        """Gives later ids a new key, so that none matches an id from before the reset."""
        if self._is_on:
            self._queue.put(_Reset())

    def close(self) -> None:
        """Writes what is left. It gives up on a disk that hangs."""
        if self._writer is not None:
            self._is_on = False
            self._queue.put(None)
            self._writer.join(_SECONDS_TO_CLOSE)

    def _now(self) -> float:
        return 1000 * (self._epoch + time.monotonic())

    def _stop(self, reason: str) -> None:
        """The writer may hang, so this thread logs the reason."""
        self._is_on = False
        self._queue.put(None)
        logger.warning(_STOPPED, str(self.path), reason)

    def _write(self, file: IO[bytes], header: bytes) -> None:
        keyed = _with_new_key()
        try:
            with file:
                file.write(header)
                file.flush()
                while (item := self._queue.get()) is not None:
                    if isinstance(item, _Reset):
                        keyed = _with_new_key()
                        continue
                    file.write(format_row(*item[:-2], list(_ids(keyed, item))))
                    file.flush()
                    self._num_written += 1 + len(item.hashes)
        except OSError as error:
            logger.warning(_STOPPED, str(self.path), error.strerror)
        finally:
            self._is_on = False


def _with_new_key() -> blake2b:
    return blake2b(key=secrets.token_bytes(32), digest_size=8)


def _ids(keyed: blake2b, request: _Ended) -> Iterator[str]:
    keyed = keyed.copy()
    keyed.update(request.version.encode(errors="replace"))
    for number, block_hash in enumerate(request.hashes, 1):
        (digest := keyed.copy()).update(block_hash)
        yield digest.hexdigest()
        if number % _IDS_AT_A_TIME == 0:
            time.sleep(0)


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
