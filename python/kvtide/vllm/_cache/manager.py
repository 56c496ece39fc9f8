"""vLLM's `KVCacheManager` interface, answered by the Rust core. The cache's state is all there."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.logger import init_logger
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import Request, RequestStatus

from kvtide._core.layout import CrossAttention, Fixed, SlidingWindow, State
from kvtide._core.messages import BlockIds, DiskJob, Hint, Prompt, SavedState
from kvtide._elastic.controller import Controller
from kvtide._errors import BlocksInUseError
from kvtide._native import Admission, DeferredFree, LookupCursor, Manager
from kvtide.vllm._cache import remaps
from kvtide.vllm._cache.adapters import Adapter, Adapters
from kvtide.vllm._cache.fence import Fence
from kvtide.vllm._cache.hints import ClientHint, hint_of, priority_of, read_hint
from kvtide.vllm._cache.layout import describe, may_add_checkpoints
from kvtide.vllm._cache.pool import PoolView
from kvtide.vllm._cache.views import Blocks, CoordinatorView, NoBlocks
from kvtide.vllm._clock import wall_clock
from kvtide.vllm._connectors import describe_connectors
from kvtide.vllm._host.config import block_bytes, num_disk_blocks
from kvtide.vllm._options import Options

if TYPE_CHECKING:
    from kvtide.vllm._host.tier import Tier
    from kvtide.vllm._identity.computation import Identity

logger = init_logger("vllm.kvtide")

_RUNNING = RequestStatus.RUNNING
_AWAITING_ADMISSION = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
_COMPLETE = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)
# The kinds of layer whose rows do not follow the tokens.
_UNCLIPPED = (State, Fixed, CrossAttention)

# For each group and request, an offset into the request's chunk, and the block for the state there.
_Checkpoints = dict[int, dict[str, tuple[int, int]]]


class CacheManager:
    """Stands for `KVCacheManager`. A method with no docstring does what vLLM's does."""

    def __init__(
        self,
        config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        hash_block_size: int,
        collect_stats: bool = False,
        **_also_in_the_config: object,
    ) -> None:
        self.kv_cache_config = kv_cache_config
        self.layout = layout = describe(config, kv_cache_config, hash_block_size)
        self.max_model_len = config.model_config.max_model_len
        self.enable_caching = any(group.is_cached for group in layout.groups)
        self.mamba_shared_prefix_checkpoint = layout.shared_prefix_checkpoint
        self.core = Manager(layout)
        self.controller: Controller | None = None
        """The controller of an elastic pool."""
        self.admission: Admission | None = None
        self.clock: Callable[[], float] = wall_clock
        """The time for admission and TTL hints."""
        self.host: Tier | None = None
        if layout.num_host_blocks:
            from kvtide.vllm._host import tier

            self.host = tier.Tier(self.core, block_bytes(kv_cache_config))
        self.num_disk_blocks = num_disk_blocks(config, kv_cache_config)
        self._watermark_blocks = int(config.scheduler_config.watermark * layout.num_blocks)
        # A loaded state may need a copy and a column for drafts, which no reserve counts.
        num_states = sum(isinstance(group.kind, State) for group in layout.groups)
        has_drafts = config.speculative_config is not None
        self._blocks_after_a_load = num_states * (layout.partial_hash_hits + has_drafts)
        self.reserve_for_drafts = 0
        self.refused_request: Request | None = None
        """The waiting request that was refused blocks in the latest step, if any was."""
        self._max_chunk = config.scheduler_config.long_prefill_token_threshold or self.max_model_len
        self._cursors = WeakKeyDictionary[Request, LookupCursor]()
        self.prefix_cache_stats = PrefixCacheStats() if collect_stats else None
        if collect_stats:
            self.core.enable_lru_estimates()
        self.num_prompt_tokens = 0
        """The tokens that requests have looked up as they were first admitted."""
        self.num_hints = Counter(accepted=0, rejected=0, ignored=0)
        digest = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)(None)
        self.block_pool = PoolView(self.core, layout, hash_block_size, len(digest))
        self.empty_kv_cache_blocks = NoBlocks(self.block_pool, tuple([] for _ in layout.groups))
        self.coordinator = CoordinatorView(self.block_pool, kv_cache_config, layout)
        self.connectors = describe_connectors(config, kv_cache_config)
        self.has_users_connector = bool(self.connectors.names)
        self._has_connector = self.has_users_connector or config.aux_output_config.enabled
        if self._has_connector:
            self.core.enable_connector()
        if self.connectors.why_lru_order:
            self.core.keep_lru_order()
        self.uses_dedup = Options.of(config.additional_config).dedup and self.enable_caching
        self.why_no_dedup: str | None = None
        """The cause and the remedy, if dedup is wanted and cannot be on."""
        self.why_no_moves: str | None = None
        """The cause and the remedy, if an elastic pool cannot move some of its blocks, or any."""
        self._can_move = self._can_patch_rows = False
        self._fence: Fence | None = None
        # A pipeline stage updates a state some steps late, so it would miss a move.
        self._updates_states_late = num_states and config.parallel_config.pipeline_parallel_size > 1
        if not self.has_users_connector:
            self._enable_moves()
        self.adapters = Adapters()
        self.identity: Identity | None = None
        """Whose blocks on disk these are. Only an engine with a disk tier has one."""
        self.num_admitted = self.num_disk_reads = 0
        self.has_foreign_blocks = False
        """Whether any block has ever depended on what a user's connector brought."""
        self.has_stale_connector = False
        """Whether a user's connector may have blocks of old weights that no reset can remove."""
        self._heeds_requests = self.core.heeds_requests
        self._queues_by_priority = config.scheduler_config.policy == "priority"
        self._has_had_ttls = False
        self._needs_junctions = may_add_checkpoints(config, kv_cache_config) and any(
            isinstance(group.kind, State | SlidingWindow) for group in layout.groups
        )
        self._groups_that_defer_hits = [
            index for index, group in enumerate(layout.groups) if not group.same_step_hits
        ]

    # Lookups

    def prefix_cache_lookup_enabled(self, request: Request) -> bool:
        may_read = self.enable_caching and request.prefix_cache_hit_limit != 0
        return may_read and not (request.lora_request and self.adapters.is_outdated(request))

    def get_computed_blocks(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        """The hit's blocks, its length, and the end of a longer prefix that is worth keeping."""
        if not self.prefix_cache_lookup_enabled(request):
            return self.empty_kv_cache_blocks, 0, 0
        limit = request.get_max_cache_hit_length(max_cache_hit_length)
        hit = self.core.lookup(request.block_hashes, limit, request.num_tokens)
        junction = hit.junction
        if self._needs_junctions and self.admission is not None:
            junction = self.admission.junction(request.request_id, hit.num_tokens) or junction
        return Blocks(self.block_pool, hit.blocks), hit.num_tokens, junction

    def defers_hit(self, new_computed_blocks: Blocks) -> bool:
        """Whether a hit must wait, since its layers would read blocks as this step writes them.

        `allocate_slots` refuses such a hit too, but that stops the requests behind it.
        """
        if not self._groups_that_defer_hits:
            return False
        rows = new_computed_blocks.get_block_ids(group_ids=self._groups_that_defer_hits)
        return any(map(self.core.any_unwritten, rows or ()))

    def get_num_cached_tokens(self, request: Request) -> int:
        if not self.prefix_cache_lookup_enabled(request):
            return 0
        hit = self.core.lookup(request.block_hashes, request.num_tokens - 1, request.num_tokens)
        return hit.num_tokens

    def extend_cached_prefix(self, request: Request, num_tokens: int) -> int:
        """An estimated hit. Pipeline parallelism asks it of each waiting request, every step."""
        if not self.prefix_cache_lookup_enabled(request):
            return num_tokens
        if (cursor := self._cursors.get(request)) is None:
            cursor = self._cursors[request] = LookupCursor()
        hit = self.core.estimate_hit(request.block_hashes, request.num_tokens - 1, cursor)
        return max(num_tokens, hit)

    def estimate_cached_tokens(self, request: Request) -> int:
        known = request.request_id in self.core
        return self.core.num_published(request.request_id) if known else 0

    def get_blocks(self, request_id: str) -> Blocks:
        return Blocks(self.block_pool, self.get_block_ids(request_id))

    def get_block_ids(self, request_id: str) -> BlockIds:
        if request_id in self.core:
            return self.core.blocks(request_id)
        return tuple([] for _ in self.layout.groups)

    # A request's life

    def count_hint(self, request: Request) -> None:
        """Counts a new request's hint. LRU ignores one that is well formed."""
        if isinstance(hint := read_hint(request), ClientHint):
            self.num_hints["accepted" if self._heeds_requests else "ignored"] += 1
        elif hint is not None:
            self.num_hints["rejected"] += 1

    def enqueue(self, request: Request) -> None:
        """Protects the hit of a request that has joined the queue, or is about to be preempted."""
        if self._heeds_requests and self.prefix_cache_lookup_enabled(request):
            priority = priority_of(request) if self._queues_by_priority else 0
            hashes = request.block_hashes
            self.core.enqueue(request.request_id, hashes, request.num_tokens, priority)

    def allocate_slots(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Blocks | None = None,
        num_lookahead_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
        num_encoder_tokens: int = 0,
        full_sequence_must_fit: bool = False,
        reserved_blocks: int = 0,
        has_scheduled_reqs: bool = True,
        skip_zeroing_group_ids: tuple[int, ...] = (),
    ) -> Blocks | None:
        """Allocates the blocks for a request's step, and publishes them.

        This runs for every running request at every step, so it makes one call and few objects.
        The core finds the hit again from its length, so `new_computed_blocks` goes unread. Drafts
        may be rejected, but they have no hashes, so they are never published.
        """
        start = request.num_computed_tokens + num_new_computed_tokens + num_external_computed_tokens
        end, confirmed = start + num_new_tokens, start - request.num_in_flight_tokens
        num_slots, longest = end + num_lookahead_tokens, self.max_model_len
        step = (
            start,
            end,
            num_slots if num_slots < longest else longest,
            confirmed if confirmed > 0 else 0,
            request.num_tokens,
        )
        if request.status is _RUNNING:
            # This publishes too, which saves a second call.
            new_blocks = self.core.advance(request.request_id, request.block_hashes, step)
        elif self.host is not None and self.host.lacks_room(request):
            self.refused_request, new_blocks = request, None
        else:
            keeps_watermark = has_scheduled_reqs and request.status in _AWAITING_ADMISSION
            headroom = self._watermark_blocks if keeps_watermark else 0
            if not self.core.num_in_use:
                # With the pool to itself, a load would wait for ever for more room.
                reserved_blocks = max(reserved_blocks - self.reserve_for_drafts, 0)
            elif delay_cache_blocks:
                # Loaded requests cannot be preempted, so they would wait for each other.
                headroom += self._blocks_after_a_load
            lora = request.lora_request
            is_stale = lora is not None and self.adapters.is_outdated(request)
            is_uncounted = request.num_preemptions > 0 or request.prefix_cache_hit_limit == 0
            new_blocks = self.core.allocate(
                request.request_id,
                request.block_hashes,
                step,
                Prompt(
                    request.num_prompt_tokens, request.shared_prefix_boundary, num_encoder_tokens
                ),
                num_reused=num_new_computed_tokens,
                must_fit=full_sequence_must_fit,
                headroom=headroom,
                reserved=reserved_blocks,
                unzeroed_groups=skip_zeroing_group_ids,
                skips_dedup=not self.uses_dedup or _skips_reading_the_cache(request),
                is_uncounted=is_uncounted or is_stale,
                adapter=None if lora is None else self.adapters.number(Adapter.of(lora)),
                is_stale=is_stale,
            )
            if new_blocks is None:
                self.refused_request = request
            else:
                self.num_admitted += 1
                self.has_foreign_blocks |= num_external_computed_tokens > 0
                if not delay_cache_blocks:
                    self.cache_blocks(request, end)
        if not new_blocks:
            return None if new_blocks is None else self.empty_kv_cache_blocks
        return Blocks(self.block_pool, new_blocks)

    def split(self, request: Request, start: int, num_offered: int) -> int:
        """How many of the offered tokens to compute, so that states end where they can be kept."""
        end, confirmed = start + num_offered, max(start - request.num_in_flight_tokens, 0)
        prompt = Prompt(request.num_prompt_tokens, request.shared_prefix_boundary)
        return self.core.split(
            (start, end, end, confirmed, request.num_tokens), prompt, self._max_chunk
        )

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        if _never_commits_its_answer(request):
            num_computed_tokens = min(num_computed_tokens, request.num_prompt_tokens)
        if self.enable_caching:
            self.core.publish(request.request_id, request.block_hashes, num_computed_tokens)

    def withdraw_unwritten(self, request: Request) -> None:
        """Unpublishes what lies past the request's computed tokens.

        That is a failed load, or a chunk of the step being built: the scheduler counts a chunk as
        computed only once it has built the whole step.
        """
        if request.request_id in self.core:
            self.core.force_withdraw(request.request_id, request.num_computed_tokens)

    def withdraw_failed_load(self, request: Request) -> None:
        """Unpublishes what the request has computed from a load that failed.

        vLLM rewinds the request or evicts its table, and neither reaches a detached checkpoint.
        """
        if self.kv_cache_config.has_mamba_layers and request.request_id in self.core:
            self.core.force_withdraw(request.request_id, 0)
        else:
            self.withdraw_unwritten(request)

    def free(self, request: Request) -> None:
        for deferred in self.pop_blocks_for_free(request):
            self.core.finish_free(deferred)

    def pop_blocks_for_free(self, request: Request) -> list[DeferredFree]:
        """Begins a free, which `block_pool.free_blocks` finishes."""
        # vLLM also frees the requests that it aborts while they wait.
        if request.request_id not in self.core:
            self.core.dequeue(request.request_id)
            return []
        confirmed = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
        hint = self._hint_for(request) if self._heeds_requests else None
        is_complete = request.status in _COMPLETE
        return [self.core.defer_free(request.request_id, confirmed, is_complete, hint)]

    def _hint_for(self, request: Request) -> Hint | None:
        """A request's priority, and its client's hint if it has finished and is not preempted."""
        if not ((given := hint_of(request)) or request.priority):
            return None
        priority = priority_of(request)
        if not self._queues_by_priority:
            # Any client can send a priority, and this operator has not asked for them.
            priority = max(priority, -1)
        if not (given and request.is_finished()):
            return Hint(priority)
        hint = given.for_core(priority, self.clock())
        self._has_had_ttls |= hint.ttl_deadline is not None
        return hint

    # A step

    def new_step_starts(self) -> None:
        fence = self._fence if self.controller is not None else None
        if fence is not None and self.core.num_leaving_extents:
            fence.update()
            self.core.begin_step()
            # Blocks have moved, and outgrown ones that a connector still lists will be unmapped.
            fence.correct_rows()
        else:
            self.core.begin_step()
        if self._has_had_ttls:
            self.core.expire_ttl_pins(int(self.clock() * 1e9))

    def send_remaps_with(self, output: SchedulerOutput, step_id: int) -> None:
        """Attaches the remaps that are due, for the requests that the step continues.

        A request that the step adds brings a whole row, and any other may have no row. A step with
        no tokens continues none, which matters since it is answered before a GPU makes its writes.
        """
        continued = set(output.scheduled_cached_reqs.req_ids)
        if self._fence is not None:
            self._fence.update()
        patches = self.core.take_patches(continued)
        if self._fence is not None:
            self._fence.correct_rows({patch.request_id for patch in patches})
        # A connector's load can be ordered with no step, and so be overwritten by an earlier move.
        waits = self.has_users_connector and self.core.has_moves and output.kv_cache_block_copies
        remaps.attach(output, remaps.StepMetadata(step_id, patches, waits_for_copies=bool(waits)))

    def take_new_block_ids(self) -> list[int]:
        return self.core.take_blocks_to_zero()

    def take_kv_cache_block_copies(self) -> tuple[list[KVCacheBlockCopy], list[DeferredFree]]:
        if (copies := self.core.take_copies()) is None:
            return [], []
        pairs, deferred = copies
        return [KVCacheBlockCopy(*pair) for pair in pairs], [deferred]

    def take_mamba_prefill_checkpoints(self) -> tuple[_Checkpoints, list[DeferredFree]]:
        """The states that the worker must save from inside this step's chunks, and their blocks."""
        if (taken := self.core.take_checkpoints()) is None:
            return {}, []
        checkpoints, deferred = taken
        by_group: _Checkpoints = {}
        for it in checkpoints:
            by_group.setdefault(it.group, {})[it.request_id] = (it.offset, it.block)
        return by_group, [deferred]

    def disable_dedup(self, reason: str) -> None:
        if self.uses_dedup:
            self.uses_dedup, self.why_no_dedup = False, reason

    # Connectors

    def bind_connector(self, connector: object) -> Fence | None:
        """Turns on what is safe beside the scheduler's connector. It is for start-up.

        Returns the fence, if there is one, for an elastic engine to update as each step ends.
        """
        if self.connectors.why_no_dedup:
            self.disable_dedup(self.connectors.why_no_dedup)
        if self.connectors.why_no_moves:
            self.why_no_moves = self.connectors.why_no_moves
        else:
            self._enable_moves()
        self._fence = Fence.around(connector, self.core)
        return self._fence

    def get_computed_blocks_for_connector(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int, bool]:
        """The local hit. It never counts on the connector for a state, so it is always whole."""
        return *self.get_computed_blocks(request, max_cache_hit_length), False

    def truncate_computed_blocks(self, blocks: Blocks, num_computed_tokens: int) -> Blocks:
        """The same blocks, since they go only to `allocate_slots`, which does not read them."""
        return blocks

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        """Frees the outgrown blocks of a request that a connector is about to send elsewhere.

        An engine that loads a whole prompt computes its last token again, and needs that window.
        """
        is_whole = processed_computed_tokens == num_prompt_tokens
        goes_back = is_whole and not self.kv_cache_config.has_mamba_layers
        if request_id in self.core:
            self.core.trim(request_id, processed_computed_tokens - goes_back)

    def get_block_ids_for_computed_tokens(
        self, request_id: str, num_computed_tokens: int
    ) -> BlockIds:
        """A request's rows, without the blocks that only a drafter has written to."""
        rows = zip(self.get_block_ids(request_id), self.layout.groups, strict=True)
        return tuple(
            row
            if isinstance(group.kind, _UNCLIPPED)
            else row[: cdiv(num_computed_tokens, group.block_size)]
            for row, group in rows
        )

    def record_blocks_for_zeroing(self, request_id: str, start_token: int) -> None:
        self.core.zero_from(request_id, start_token)

    def get_state_checkpoint_tokens(self, num_tokens: int) -> int:
        return self.core.last_prefill_state(num_tokens)

    def take_boundary_state_offloads(self) -> dict[str, list[SavedState]]:
        by_request: dict[str, list[SavedState]] = {}
        if self._has_connector:
            for request_id, state in self.core.take_saved_states():
                by_request.setdefault(request_id, []).append(state)
        return by_request

    def finalize_partial_tail_offloads(self, request: Request) -> list[SavedState]:
        if request.num_in_flight_tokens or request.request_id not in self.core:
            return []
        return self.core.last_states(request.request_id, request.num_computed_tokens)

    # The whole cache

    @property
    def usage(self) -> float:
        """The part in use of what the engine can have now. Routers and vLLM's balancer go by it."""
        num_blocks = self.kv_cache_config.num_blocks
        if (controller := self.controller) is not None:
            if controller.awaits_turn:
                return 1.0
            num_blocks = min(num_blocks, controller.blocks_in_reach)
        return min(self.core.num_in_use / max(num_blocks - 1, 1), 1.0)

    @property
    def num_merged_blocks(self) -> int:
        return self.core.num_merged

    @property
    def num_evicted(self) -> int:
        """The number of cached blocks that have been evicted to make room."""
        return self.core.num_evicted

    @property
    def missed_tokens(self) -> dict[str, int]:
        """The prompt tokens not found so far, by cause. A resumed request does not count again."""
        return self.core.missed_tokens

    def blocks_to_serve(self, length: int) -> int:
        """The smallest pool in which a request this long runs as it would in the whole pool."""
        return min(self.core.blocks_to_serve(length), self.layout.num_blocks)

    def blocks_for(self, num_tokens: int) -> list[int]:
        """For each group, the number of blocks that this many tokens can fill."""
        return [cdiv(num_tokens, group.block_size) for group in self.layout.groups]

    @property
    def needs_remaps(self) -> bool:
        """Whether the workers must act on `StepMetadata`, for dedup or for blocks that move."""
        moves = self._can_move and self.controller is not None
        return self.uses_dedup or (moves and (self._can_patch_rows or self.has_users_connector))

    def disable_remaps(self, reason: str) -> None:
        """Does without all that needs the workers. It is for start-up, before any request."""
        self.disable_dedup(reason)
        if self._can_move and self.has_users_connector:
            self._can_move, self.why_no_moves = False, reason
            self.core.disable_moves()
        elif self._can_patch_rows:
            self.why_no_moves = f"blocks in use stay where they are, since {reason}"
            self.core.enable_moves(can_patch_rows=False)
        self._can_patch_rows = False

    def _enable_moves(self) -> None:
        self._can_move, self._can_patch_rows = True, not self._updates_states_late
        self.core.enable_moves(self._can_patch_rows)
        if self._updates_states_late:
            self.why_no_moves = (
                "blocks in use stay where they are, since a pipeline stage would miss the move of "
                "a recurrent state. Drop --pipeline-parallel-size to move them too"
            )

    def evict_blocks(self, block_ids: Iterable[int]) -> None:
        self.core.evict(block_ids)

    def reset_prefix_cache(self) -> bool:
        try:
            if self.host is not None and self.host.survives_resets:
                self.host.core.reset_device()
            else:
                self.core.reset()
        except BlocksInUseError as error:
            logger.warning("kvtide %s", error)
            return False
        if self.prefix_cache_stats is not None:
            self.prefix_cache_stats.reset = True
        logger.info("kvtide reset the prefix cache")
        return True

    def collect_events(self, request: Request | None = None) -> None:
        """Converts the core's new events, in an `EventManager`. `request` supplies their tokens."""

    def on_disk_job(self, job: DiskJob, presences: bytes, request: Request | None) -> None:
        """Reports what the disk has said of some blocks, in an `EventManager`."""

    def take_events(self) -> list[KVCacheEvent]:
        """No events. An engine that publishes them has an `EventManager`."""
        return []

    def check_integrity(self) -> None:
        self.core.check_integrity()

    def record_prefix_cache_stats(self, request: Request, num_hits: int) -> None:
        if self.host is not None:
            num_hits -= self.host.record_hit(request)
        if self.prefix_cache_stats is not None and self.prefix_cache_lookup_enabled(request):
            resumed = request.num_preemptions > 0
            self.num_prompt_tokens += 0 if resumed else request.num_tokens
            self.prefix_cache_stats.record(request.num_tokens, num_hits, preempted=resumed)

    def make_prefix_cache_stats(self) -> PrefixCacheStats | None:
        stats = self.prefix_cache_stats
        if stats is not None:
            self.prefix_cache_stats = PrefixCacheStats()
        return stats


def _skips_reading_the_cache(request: Request) -> bool:
    params = request.sampling_params or request.pooling_params
    return params is not None and bool(params.skip_reading_prefix_cache)


def _never_commits_its_answer(request: Request) -> bool:
    """A diffusion model's read leaves the KV of a noisy canvas where its answer's would be."""
    extra_args = request.sampling_params and request.sampling_params.extra_args
    return bool(extra_args and extra_args.get("diffusion_read_only"))
