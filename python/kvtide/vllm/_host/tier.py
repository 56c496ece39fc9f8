"""The scheduler's side of the host tier: the core's transfers as messages to vLLM's workers."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata

from kvtide._core.messages import Transfer
from kvtide._native import HostTier, Manager
from kvtide.vllm._compat import releases
from kvtide.vllm._host.connector import wait_for_copies
from kvtide.vllm._host.hints import OffloadHints
from kvtide.vllm._host.worker import MetadataWithDisk

if TYPE_CHECKING:
    from kvtide.vllm._disk.tier import Disk

logger = init_logger("vllm.kvtide")

# Workers report a load by its requests' ids. The tier gives them a name of its own instead, so that
# no other connector's load, and no later request with the same id, can be taken for it.
_LOAD_NAME = "kvtide-load-{}"
# A pause or a sleep waits for a copy until it is overdue, and this much longer.
_GRACE_SECONDS = 2.0

_Event = list[tuple[int, Request | None]]
"""The transfers that go to the workers together: each one's number, and a load's request."""


class Tier:
    def __init__(self, core: Manager, block_bytes: int) -> None:
        self.core, self.block_bytes = HostTier(core), block_bytes
        self.clock: Callable[[], float] = lambda: time.monotonic()
        """The time in seconds. It looks the function up anew, since simulations replace it."""
        self.hints = OffloadHints(self.core)
        self.disk: Disk | None = None
        self.num_hit_tokens = self.num_failed_copies = 0
        self._was_stalled = False
        self.is_poll_due = False
        """Whether to take one step, to ask the workers for a transfer that is overdue."""
        self.survives_resets = False
        """Whether a reset is only to empty the device, as for a sleep that keeps the weights."""
        self._request_without_room: Request | None = None
        self._stores: dict[int, _Event] = {}
        self._loads: dict[int, _Event] = {}
        self._num_workers_done = Counter[int]()
        self._failed: set[int] = set()
        """The events that some worker has failed, until all have ended them."""

    def bind(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        config = scheduler.vllm_config
        self._num_workers = config.parallel_config.world_size
        step_tokens = scheduler.max_num_scheduled_tokens
        self.core.configure(step_tokens, config.max_concurrent_batches, self.block_bytes)
        # No load may take a block that a step in flight uses. vLLM 0.35 goes by the role for this.
        scheduler.defer_block_free |= config.max_concurrent_batches > 1

    @property
    def has_work(self) -> bool:
        """Whether even an idle engine should step."""
        if self.is_poll_due and self._scheduler.pause_state == PauseState.UNPAUSED:
            return True
        return self.core.has_work or (self.disk is not None and self.disk.has_work)

    # A request's turn

    def on_new_request(self, request: Request) -> None:
        self.hints.on_new_request(request)
        if self.disk is not None:
            self.disk.on_new_request(request, self._longest_hit(request))

    def is_loading(self, request: Request, num_on_device: int) -> bool:
        """Starts the load of a request whose turn it is, and says whether it must wait for one."""
        if self.disk is not None and self.disk.must_wait(request):
            return True
        limit = self._longest_hit(request)
        status = self.core.load(request.request_id, request.block_hashes, limit, request.num_tokens)
        self._request_without_room = request if status == "no room" else None
        experts = self._scheduler.aux_output_connector
        if status == "loading" and experts is not None and limit > num_on_device:
            # vLLM takes a cached block to have its routed experts, unless it is told of the load.
            experts.cap_external_hit(request, num_on_device, limit - num_on_device)
            experts.request_loading(request, limit)
        return status == "loading"

    def lacks_room(self, request: Request) -> bool:
        """Whether a request was just found not to fit with its load, and so must not start."""
        return request is self._request_without_room

    def record_hit(self, request: Request) -> int:
        """Counts the loaded part of a starting request's hit as vLLM counts a connector's tokens.

        Returns the number of those tokens.
        """
        num_loaded = self.core.num_loaded(request.request_id)
        num_read = 0 if self.disk is None else min(self.disk.take_hit_tokens(), num_loaded)
        if not num_loaded or request.num_preemptions:
            return num_loaded
        self.num_hit_tokens += num_loaded
        if (stats := self._scheduler.connector_prefix_cache_stats) is not None:
            stats.queries += num_loaded
            stats.hits += num_loaded
            by_source = stats.hits_by_source
            counts = {CacheHitSource.HOST: num_loaded - num_read, CacheHitSource.DISK: num_read}
            for source in filter(counts.get, counts):
                by_source[source] = by_source.get(source, 0) + counts[source]
        if (prefill := request.prefill_stats) is not None:
            prefill.num_local_cached_tokens -= num_loaded
            prefill.num_external_cached_tokens += num_loaded
        return num_loaded

    def _longest_hit(self, request: Request) -> int:
        """How far to load. A longer hit would be cut short, and may lack the state for that."""
        # vLLM lets no connector delay a request that may read only a part of the cache.
        if request.skip_reading_external_kv:
            return 0
        scheduler, limit = self._scheduler, request.get_max_cache_hit_length()
        if (experts := scheduler.aux_output_connector) is not None:
            limit = min(limit, experts.max_cache_hit(request))
        if releases.prefill_chunk_alignment(scheduler) > 1:
            # The last chunk then has two tokens at least.
            limit = max(limit - 1, 0)
        return limit if experts is None else limit - limit % scheduler.block_size

    # A step

    def start_transfers(self, output: SchedulerOutput) -> SimpleCPUOffloadMetadata:
        now, self.is_poll_due = self.clock(), False
        if self._scheduler.waiting:
            self._prefetch(now)
        if self.hints.limits:
            self.hints.withhold(may_store=self.has_work)
        if self.disk is None:
            transfers, metadata = self.core.take_transfers(now), SimpleCPUOffloadMetadata()
        else:
            transfers, orders = self.disk.take_transfers(now)
            metadata = MetadataWithDisk(disk_orders=orders)
        if transfers:
            if stores := [store for store in transfers if store.request_id is None]:
                event = self._send(stores, self._stores)
                metadata.store_event, metadata.store_gpu_blocks, metadata.store_cpu_blocks = event
            if loads := [load for load in transfers if load.request_id is not None]:
                event = self._send(loads, self._loads)
                metadata.load_event, metadata.load_gpu_blocks, metadata.load_cpu_blocks = event
        elif self._stores or self._loads:
            self._log_stall()
        if self._loads:
            metadata.load_event_to_reqs = {load: [_LOAD_NAME.format(load)] for load in self._loads}
            # The workers then watch for a load's end while the step runs.
            output.has_pending_kv_transfers = True
        return metadata

    def finish_transfers(self, output: KVConnectorOutput) -> None:
        answers: Any = output.kv_connector_worker_meta
        self._failed.update(getattr(answers, "failed", ()))
        for number, count in answers.completed_store_events.items() if answers else ():
            self._num_workers_done[number] += count
            if self._num_workers_done[number] == self._num_workers:
                del self._num_workers_done[number]
                self._finish(number, self._stores.pop(number))
        if self.disk is not None and answers is not None:
            self.disk.on_answers(answers.disk_answers)
        # vLLM has counted the workers for these. It takes what is left for ids of requests.
        if arrived := output.finished_recving:
            names = {_LOAD_NAME.format(number): number for number in self._loads}
            output.finished_recving = arrived - names.keys()
            for number in sorted(names[name] for name in arrived & names.keys()):
                self._finish(number, self._loads.pop(number))

    @property
    def is_stalled(self) -> bool:
        return self.core.is_stalled

    @property
    def is_any_stalled(self) -> bool:
        return self.is_stalled or (self.disk is not None and self.disk.is_stalled)

    @property
    def is_copying(self) -> bool:
        return self.core.due_time is not None

    def end_copies(self, executor: Any) -> None:
        """Waits for the copies under way, for a bounded time. A later step still reports them."""
        if (due_time := self.core.due_time) is None:
            return
        timeout_s = max(due_time - self.clock(), 0) + _GRACE_SECONDS
        answers = executor.collective_rpc(wait_for_copies, args=(timeout_s,))
        for events in (self._stores, self._loads):
            for number, event in events.items():
                outcomes = [answer.get(number) for answer in answers]
                if None in outcomes:
                    continue
                if not all(outcomes):
                    self._failed.add(number)
                self._finish(number, event)
                events[number] = []

    def unless_copying(self, release: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Hooks a call that takes the device's memory away, after `end_copies` has been tried.

        The workers would wait for their device, and so for ever for a copy that is stuck on it.
        """
        if self.is_copying:
            raise RuntimeError(
                "kvtide cannot release the device's memory, since a copy to or from the host tier "
                "has not ended. The engine is paused and awake. Try again, or resume it."
            )
        return release(*args, **kwargs)

    def _send(
        self, transfers: list[Transfer], events: dict[int, _Event]
    ) -> tuple[int, list[int], list[int]]:
        """Makes one event of some transfers. Returns its number, and its device and host blocks."""
        on_device = [block for transfer in transfers for block in transfer.device_blocks]
        on_host = [block for transfer in transfers for block in transfer.host_blocks]
        requests = self._scheduler.requests
        events[transfers[0].number] = [(number, requests.get(id_)) for number, id_, *_ in transfers]
        return transfers[0].number, on_device, on_host

    def _finish(self, event_number: int, event: _Event) -> None:
        has_failed = event_number in self._failed
        self._failed.discard(event_number)
        self.num_failed_copies += has_failed and bool(event)
        for number, request in event:
            self.core.end(number, not has_failed)
            self._scheduler.kv_cache_manager.collect_events(request)
        self._log_stall()

    def _log_stall(self) -> None:
        was_stalled, self._was_stalled = self._was_stalled, self.is_stalled
        if self._was_stalled and not was_stalled:
            logger.warning("kvtide serves without its host tier, since a copy is overdue")
        elif was_stalled and not self._was_stalled:
            logger.info("kvtide uses its host tier again")

    def _prefetch(self, now: float) -> None:
        """Names the next request in line to the core, which may load it before its turn."""
        scheduler = self._scheduler
        # vLLM's store of routed experts must be told of a load, as `is_loading` does.
        may_load = scheduler.aux_output_connector is None
        may_load &= scheduler.pause_state == PauseState.UNPAUSED
        if not (may_load and self.core.take_prefetch_turn(now)):
            return
        admission = scheduler.admission
        request = admission.next_in_line() if admission else scheduler.waiting.peek_request()
        # A streamed session's hashes can be out of date until its turn.
        if request is not None and not request.resumable:
            reserved = scheduler._inflight_prefill_reserved_blocks()
            name, hashes, length = request.request_id, request.block_hashes, request.num_tokens
            self.core.load(name, hashes, self._longest_hit(request), length, reserved)
