"""The scheduler's side of the disk tier: the core's jobs, as lookups here and orders to workers.

The identity vouches only for what this engine's weights have computed. A connector can bring KV or
embeddings of other weights: from a stale store, or from a peer in the middle of an update. On disk
they would outlast every reset and restart, and reach other engines. Any later block can depend on
them, through a hit or dedup, so from the first such load an engine only reads the disk.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request

from kvtide._core.disk import Outcome
from kvtide._core.messages import DiskJob, Transfer
from kvtide._core.presence import Presence, presences
from kvtide._native import DiskStore, DiskTier
from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._cache.hints import hint_of
from kvtide.vllm._disk.folder import identity_of_part, log_faults
from kvtide.vllm._disk.worker import Answer, Order
from kvtide.vllm._learned import Learned

logger = init_logger("vllm.kvtide")

# A look reads the folder's figures and faults.
_SECONDS_BETWEEN_LOOKS = 0.25
# A short answer ends sooner than this, and its prompt is then offered only once.
_SECONDS_BETWEEN_OFFERS = 2.0
# After a write was refused for its rate, only what is likely to be read is written for this long.
_THROTTLED_SECONDS = 60.0
# A pause returns only once the engine has no work, so it waits for the disk no longer than this.
_PAUSED_SECONDS = 2.0


class _Sent(NamedTuple):
    job: DiskJob
    request: Request | None
    """A read's request, which has the tokens for its KV events even once it has been aborted."""
    answers: list[Answer]


class Disk:
    def __init__(
        self,
        scheduler: Any,
        store: DiskStore,
        identity_of: Callable[[int | None], bytes | None],
        learned: Learned | None = None,
    ) -> None:
        """`identity_of` names what an adapter or the model computes now, unless that is unknown."""
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._host, self.store, self.identity_of = self._manager.host, store, identity_of
        self.learned = learned
        capacity = self._manager.num_disk_blocks
        self.core = DiskTier(self._manager.core, capacity, self._host.block_bytes)
        self._num_workers = scheduler.vllm_config.parallel_config.world_size
        self.wall_clock: Callable[[], float] = lambda: time.time()
        """The time that all of the folder's engines share. Simulations replace it."""
        self.folder = store.stats()
        """The folder's figures at the latest look."""
        self.num_parts = Counter[str]()
        """The workers' parts of blocks that each operation has succeeded for."""
        self.num_failed_jobs = 0
        self.stops_at = self._paused_until = math.inf
        """The times after which a stopping and a paused engine no longer step for the disk."""
        self._finds: dict[int, DiskJob] = {}
        """The finds under way, by the store's numbers."""
        self._sent: dict[int, _Sent] = {}
        self._offered: set[Request] = set()
        """The running requests whose prompts have been offered."""
        self._next_look = self._next_offers = self._throttled_until = -math.inf
        self._num_recorded_tokens = 0
        self._was_stalled = False
        log_faults(store)

    @property
    def has_work(self) -> bool:
        if not self.core.has_work:
            return False
        now: float = self._host.clock()
        if self.stops_at < math.inf or self._scheduler.pause_state == PauseState.UNPAUSED:
            return now < self.stops_at
        self._paused_until = min(self._paused_until, now + _PAUSED_SECONDS)
        return now < self._paused_until

    @property
    def is_stalled(self) -> bool:
        """Whether a read is overdue. The core's flag is also set by a stall of the host tier."""
        return self.core.is_stalled and not self._host.is_stalled

    # A request

    def on_new_request(self, request: Request, max_tokens: int) -> None:
        # An encoder connector loads embeddings. A streamed session's later turns may have images.
        if self._scheduler.ec_connector is not None and (request.mm_features or request.resumable):
            self._manager.has_foreign_blocks = True
        # A streamed session's hashes can be out of date until its turn.
        if request.resumable or not self._manager.prefix_cache_lookup_enabled(request):
            return
        lora = request.lora_request
        adapter = None if lora is None else self._manager.adapters.number(Adapter.of(lora))
        hashes, length = request.block_hashes, request.num_tokens
        self.core.want(request.request_id, hashes, max_tokens, length, adapter)
        # After a change of weights, the identity is unknown until the next step.
        if self.identity_of(None) is not None:
            self._find()

    def must_wait(self, request: Request) -> bool:
        if not self.core.must_wait(request.request_id):
            return False
        self._find()
        return self.core.must_wait(request.request_id)

    def take_hit_tokens(self) -> int:
        """The tokens that were read for the requests which have started since the last call."""
        before = self._num_recorded_tokens
        self._num_recorded_tokens = self.core.stats.num_hit_tokens
        return self._num_recorded_tokens - before

    def _find(self) -> None:
        """Starts the finds that are due, and ends those that the store has answered.

        The first worker's part stands for a block. If another's is missing, the read fails.
        """
        for job in self.core.take_finds(self._host.clock()):
            if (identity := self._identity_for(job)) is not None:
                self._finds[self.store.lookup(identity_of_part(identity, 0), job.keys)] = job
        for ended in self.store.poll():
            # The store also reports the records that have been written.
            if (find := self._finds.pop(ended.job, None)) is not None:
                self._end(find, None, [Answer(find.number, ended.outcomes, 0.0)])

    # A step

    def take_transfers(self, now: float) -> tuple[list[Transfer], list[Order]]:
        """The host's transfers and the disk's jobs that start with this step."""
        is_look_due = now >= self._next_look
        if is_look_due or self._finds or self._scheduler.waiting:
            self._find()
        if is_look_due:
            self._look(now)
        lowest_value = self.folder.lowest_value if self.folder.is_full else None
        fill = self.wall_clock(), lowest_value, now < self._throttled_until
        transfers, jobs = self.core.take_transfers(now, *fill)
        # The core has just been told whether the disk has room.
        if now >= self._next_offers:
            self._next_offers = now + _SECONDS_BETWEEN_OFFERS
            self.offer_prompts()
        orders = []
        for job in jobs:
            if (identity := self._identity_for(job)) is not None:
                orders.append((identity, job))
                request = self._scheduler.requests.get(job.request_id)
                self._sent[job.number] = _Sent(job, request, [])
                self._manager.num_disk_reads += job.operation == "read"
        return transfers, orders

    def offer_prompts(self) -> None:
        """Offers each prompt whose answer has begun, so that it need not wait for the end."""
        answering = [request for request in self._scheduler.running if request.num_output_tokens]
        for request in answering:
            if request not in self._offered and self._wants_all(request):
                self.core.offer_prompt(request.request_id)
        self._offered = set(answering)

    def _wants_all(self, request: Request) -> bool:
        """What a client releases or withholds is known in full only at its request's end."""
        hint = hint_of(request)
        return not (hint and hint.releases) and request not in self._host.hints.limits

    def on_answers(self, answers: list[Answer]) -> None:
        for answer in answers:
            job, request, so_far = self._sent[answer.number]
            so_far.append(answer)
            if len(so_far) == self._num_workers:
                del self._sent[answer.number]
                self._end(job, request, so_far)

    def _identity_for(self, job: DiskJob) -> bytes | None:
        """A job that has no identity to go by fails here."""
        identity = self.identity_of(job.adapter)
        if job.operation in ("keep", "write") and self._manager.has_foreign_blocks:
            identity = None
            logger.warning_once(
                "kvtide only reads its disk tier from now on, since it cannot tell which weights "
                "computed what a connector loads"
            )
        if identity is None:
            self.core.end(job.number, bytes([Presence.FAILED]) * len(job.keys), 0.0)
        return identity

    def _end(self, job: DiskJob, request: Request | None, answers: list[Answer]) -> None:
        each = [presences(answer.outcomes) for answer in answers]
        agreed = each[0] if len(set(each)) == 1 else bytes(map(min, *each))
        self.core.end(job.number, agreed, max(answer.read_seconds for answer in answers))
        self._manager.on_disk_job(job, agreed, request)
        outcomes = b"".join(answer.outcomes for answer in answers)
        self.num_parts[job.operation] += outcomes.count(Outcome.DONE)
        self.num_failed_jobs += Outcome.FAILED in outcomes
        if Outcome.THROTTLED in outcomes:
            self._throttled_until = self._host.clock() + _THROTTLED_SECONDS

    def _look(self, now: float) -> None:
        self.folder, self._next_look = self.store.stats(), now + _SECONDS_BETWEEN_LOOKS
        if self._scheduler.pause_state == PauseState.UNPAUSED:
            self._paused_until = math.inf
        log_faults(self.store)
        if self.learned is not None:
            self.learned.save_if_due()
        if (is_stalled := self.is_stalled) and not self._was_stalled:
            logger.warning("kvtide serves without its disk tier, since a read is overdue")
        elif self._was_stalled and not self.core.is_stalled:
            logger.info("kvtide uses its disk tier again")
        self._was_stalled = is_stalled
