"""What each of kvtide's features relies on in vLLM.

The lists cover all the supported releases, and a snapshot records which names its release lacks.
After a change here, record the snapshots again, as `__main__` describes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_ADAPTER = Path(__file__).parent.parent


@dataclass(frozen=True, eq=False)
class Feature:
    title: str
    modules: str = ""
    """kvtide's files for it, as patterns. All that they import from vLLM must exist."""
    names: tuple[str, ...] = ()
    """The attributes that it uses and the functions that it calls."""
    replaces: tuple[str, ...] = ()
    """The functions that it overrides, wraps or stands in for. No parameter may change."""
    uses: Mapping[str, str] = field(default_factory=dict)
    """The functions that it hooks into, each with the names that its body must go on using."""
    repeats: tuple[str, ...] = ()
    """The functions and classes whose logic it repeats or builds on. They have fingerprints."""
    manager_callers: tuple[str, ...] = ()
    """The modules that call the cache manager. They may use no member that ours lacks."""

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.names, *self.replaces, *self.uses, *self.repeats]))

    def files(self) -> list[Path]:
        return [file for pattern in self.modules.split() for file in _ADAPTER.glob(pattern)]


def _of(owner: str, members: str) -> tuple[str, ...]:
    """The full names of some members of a class or a module."""
    return tuple(f"{owner}{'.' if ':' in owner else ':'}{member}" for member in members.split())


_CONFIG = "vllm.config:VllmConfig"
_PARALLEL = "vllm.config:ParallelConfig"
_ENGINE = "vllm.v1.engine.core:EngineCore"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_OUTPUT = "vllm.v1.core.sched.output:SchedulerOutput"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_BLOCKS = "vllm.v1.core.kv_cache_manager:KVCacheBlocks"
_COORDINATORS = "vllm.v1.core.kv_cache_coordinator"
_KINDS = "vllm.v1.core.single_type_kv_cache_manager"
_UTILS = "vllm.v1.core.kv_cache_utils"
_INTERFACE = "vllm.v1.kv_cache_interface"
_REQUEST = "vllm.v1.request:Request"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1"
_LORAS = "vllm.lora.worker_manager:WorkerLoRAManager"
_TABLES = "vllm.v1.worker.gpu.block_table:BlockTables"

BACKEND = Feature(
    "its cache manager",
    modules="_cache/adapters.py _cache/hints.py _cache/layout.py _cache/manager.py _cache/pool.py "
    "_cache/views.py _cache/remaps.py _compat/releases.py _connectors.py _gdn/choice.py "
    "_host/config.py _config_checks.py _in_force.py _plugin.py _scheduler.py _selection.py "
    "_record.py _sessions.py _step_checks.py _weights/*.py",
    names=(
        *_of(
            _CONFIG,
            "additional_config aux_output_config cache_config kv_events_config kv_transfer_config "
            "max_concurrent_batches max_in_flight_tokens model_config num_hash_lookahead_tokens "
            "num_lookahead_tokens num_prefill_lookahead_tokens num_scheduled_spec_tokens "
            "num_spec_tokens_for_verification num_speculative_tokens observability_config "
            "parallel_config scheduler_config speculative_config",
        ),
        *_of(
            "vllm.config:CacheConfig",
            "enable_mamba_shared_prefix_checkpoint enable_prefix_caching prefix_caching_hash_algo "
            "kv_offloading_size use_replayssm",
        ),
        *_of(
            "vllm.config:SchedulerConfig",
            "async_scheduling enable_chunked_prefill long_prefill_token_threshold "
            "max_num_batched_tokens policy watermark",
        ),
        *_of("vllm.config:ModelConfig", "is_hybrid max_model_len multimodal_config"),
        "vllm.config:MultiModalConfig.is_multimodal_pruning_enabled",
        "vllm.config:ObservabilityConfig.kv_cache_metrics",
        *_of(_PARALLEL, "data_parallel_index data_parallel_size decode_context_parallel_size"),
        *_of(
            _SCHEDULER,
            "_free_request_blocks _spec_decode_step_blocks block_size cache_config connector "
            "enable_kv_cache_events has_mamba_layers kv_cache_config kv_cache_manager "
            "max_num_scheduled_tokens need_mamba_block_aligned_split num_spec_tokens "
            "prefill_chunk_alignment requests running _idle_step aux_output_connector "
            "kv_holding_waiting num_hash_lookahead_tokens reset_preempted_req_ids",
        ),
        *_of(_OUTPUT, "mamba_prefill_checkpoints scheduled_new_reqs"),
        *_of(_OUTPUT, "num_scheduled_tokens total_num_scheduled_tokens"),
        *_of(_SCHEDULER, "_get_local_prefix_cache_hit _pause_state"),
        *_of(_SCHEDULER, "max_num_running_reqs parallel_config"),
        "vllm.v1.core.sched.async_scheduler:AsyncScheduler",
        *_of("vllm.v1.core.sched.prefix_lm_scheduler", "PrefixLMAsyncScheduler PrefixLMScheduler"),
        *_of(
            _REQUEST,
            "block_hashes get_max_cache_hit_length is_finished kv_hints num_computed_tokens "
            "num_in_flight_tokens num_output_placeholders num_preemptions num_prompt_tokens "
            "num_tokens pooling_params prefix_cache_hit_limit priority request_id resumable "
            "sampling_params shared_prefix_boundary status streaming_queue",
        ),
        *_of(
            "vllm.v1.request:RequestStatus",
            "FINISHED_LENGTH_CAPPED FINISHED_REPETITION FINISHED_STOPPED PREEMPTED RUNNING WAITING "
            "WAITING_FOR_STREAMING_REQ",
        ),
        *_of("vllm.sampling_params:SamplingParams", "extra_args skip_reading_prefix_cache"),
        *_of("vllm.v1.kv_hints:KvHintsEnvelope", "actions protocol_version"),
        *_of("vllm.v1.metrics.stats:PrefixCacheStats", "record reset"),
        *_of(
            f"{_INTERFACE}:KVCacheConfig",
            "has_mamba_layers kv_cache_groups needs_kv_cache_zeroing num_blocks "
            "prefix_cache_retention_interval",
        ),
        *_of(
            f"{_INTERFACE}:KVCacheGroup",
            "block_size dcp_sharded layer_names manager_cls manager_config prefix_cacheable",
        ),
        *_of(
            f"{_KINDS}:SingleTypeKVCacheManager",
            "max_admission_blocks max_allocated_blocks_per_request zeroes_new_blocks",
        ),
        *_of(
            _KINDS,
            "ChunkedLocalAttentionManager CircularBufferManager CrossAttentionManager "
            "DFlashSlidingWindowManager MambaManager RSWAManager SinkFullAttentionManager "
            "SlidingWindowManager",
        ),
        f"{_UTILS}:partial_hash_hits_enabled",
        # Changes of weights
        *_of(_SCHEDULER, "encoder_cache_manager is_encoder_decoder lora_config waiting"),
        *_of(_REQUEST, "drop_stale_output lora_request mm_features prefill_stats session_id"),
        *_of("vllm.lora.request:LoRARequest", "load_inplace lora_int_id lora_name lora_path"),
        *_of(
            "vllm.v1.core.encoder_cache_manager:EncoderCacheManager",
            "cached free get_cached_input_ids",
        ),
        f"{_CONNECTOR}.base:KVConnectorBase_V1.reset_cache",
        "vllm.distributed.aux_output_connector.connector:AuxOutputSchedulerConnector.reset",
        f"{_ENGINE}.reset_encoder_cache",
        f"{_LORAS}.list_adapters",
        *_of(_RUNNER, "pool sample_tokens"),
        "vllm.config:LoRAConfig.enable_tower_connector_lora",
        "vllm.v1.metrics.stats:PrefillStats.set",
    ),
    replaces=(
        *_of("vllm.engine.arg_utils:EngineArgs", "add_cli_args from_cli_args"),
        f"{_CONFIG}.__post_init__",
        "vllm.config:SchedulerConfig.get_scheduler_cls",
        *_of(
            _SCHEDULER,
            "__init__ _connector_finished _enqueue_waiting_request _free_request "
            "_handle_invalid_blocks _handle_stopped_request _mamba_block_aligned_split "
            "_next_waiting_queue _preempt_request add_request get_num_unfinished_requests "
            "has_requests reset_prefix_cache schedule set_pause_state shutdown update_from_output",
        ),
        *_of(
            _MANAGER,
            "__init__ allocate_slots cache_blocks defers_hit estimate_cached_tokens evict_blocks "
            "extend_cached_prefix finalize_partial_tail_offloads free get_block_ids "
            "get_block_ids_for_computed_tokens get_blocks get_computed_blocks "
            "get_computed_blocks_for_connector get_num_cached_tokens get_state_checkpoint_tokens "
            "make_prefix_cache_stats new_step_starts pop_blocks_for_free "
            "prefix_cache_lookup_enabled record_blocks_for_zeroing record_prefix_cache_stats "
            "remove_skipped_blocks reset_prefix_cache take_boundary_state_offloads take_events "
            "take_kv_cache_block_copies take_mamba_prefill_checkpoints take_new_block_ids "
            "truncate_computed_blocks usage",
        ),
        f"{_BLOCKS}.get_block_ids",
        f"{_COORDINATORS}:KVCacheCoordinator.get_num_blocks_to_allocate",
        *_of("vllm.v1.core.block_pool:BlockPool", "free_blocks get_num_free_blocks"),
        *_of(_ENGINE, "collective_rpc pause_scheduler resume_scheduler sleep"),
        *_of(_EXECUTOR, "add_lora remove_lora sleep"),
        f"{_CONNECTOR}.base:KVConnectorBase_V1.get_num_new_matched_tokens",
        f"{_LORAS}._load_adapter",
        f"{_SCHEDULER}._try_schedule_encoder_inputs",
        "vllm.v1.fault_tolerance.engine_core_sentinel:EngineCoreSentinel.on_fault",
    ),
    uses={
        "vllm.engine.arg_utils:EngineArgs.__post_init__": "load_general_plugins",
        f"{_ENGINE}.__init__": "get_scheduler_cls load_general_plugins model_executor scheduler "
        "vllm_config",
        "vllm.v1.engine.core:EngineCoreProc.__init__": "ft_sentinel",
        f"{_SCHEDULER}.__init__": "KVCacheManager",
        f"{_SCHEDULER}.schedule": "_preempt_request _update_after_schedule "
        "max_num_scheduled_tokens need_mamba_block_aligned_split new_step_starts "
        "take_kv_cache_block_copies",
        f"{_SCHEDULER}.add_request": "requests",
        f"{_SCHEDULER}._handle_stopped_request": "num_output_placeholders",
        f"{_SCHEDULER}._free_request_blocks": "free pop_blocks_for_free",
        f"{_SCHEDULER}._free_cow_retained_blocks": "deferred_frees free_blocks",
        f"{_SCHEDULER}._drain_deferred_frees": "block_pool free_blocks",
        f"{_ENGINE}.add_lora": "add_lora model_executor",
        f"{_LORAS}._load_adapter": "get_adapter_absolute_path",
        f"{_REQUEST}.skip_reading_external_kv": "prefix_cache_hit_limit",
    },
    repeats=(
        *_of(
            _MANAGER,
            "allocate_slots cache_blocks free get_computed_blocks get_num_cached_tokens "
            "pop_blocks_for_free prefix_cache_lookup_enabled",
        ),
        *_of(
            _COORDINATORS, "HybridKVCacheCoordinator KVCacheCoordinator UnitaryKVCacheCoordinator"
        ),
        *_of(_KINDS, "FullAttentionManager SingleTypeKVCacheManager"),
        f"{_UTILS}:_gen_lora_extra_hash_keys",
    ),
    manager_callers=(
        "vllm.v1.core.sched.async_scheduler",
        "vllm.v1.core.sched.dp_prefill_hold",
        "vllm.v1.core.sched.pp_utils",
        "vllm.v1.core.sched.prefill_utils",
        "vllm.v1.core.sched.prefix_lm_scheduler",
        "vllm.v1.core.sched.scheduler",
        "vllm.v1.engine.core",
    ),
)


def _layers(title: str, managers: str, params: str = "", repeats: tuple[str, ...] = ()) -> Feature:
    """A kind of layer. `managers` has its manager's class, then those that the class extends."""
    names = _of(f"{_KINDS}:{managers.split()[0]}.Params", params)
    return Feature(f"{title} layers", names=names, repeats=(*_of(_KINDS, managers), *repeats))


# By the name of vLLM's manager class. Full attention is a part of `BACKEND`.
LAYER_KINDS = {
    "SlidingWindowManager": _layers(
        "sliding-window",
        "SlidingWindowManager",
        "extra_retained_tokens same_step_hits sliding_window",
    ),
    "DFlashSlidingWindowManager": _layers(
        "DFlash window", "DFlashSlidingWindowManager SlidingWindowManager", "tail_tokens"
    ),
    "RSWAManager": _layers("R-SWA", "RSWAManager", "rswa_window"),
    "ChunkedLocalAttentionManager": _layers(
        "chunked local attention", "ChunkedLocalAttentionManager", "attention_chunk_size"
    ),
    "SinkFullAttentionManager": _layers("attention sink", "SinkFullAttentionManager"),
    "CrossAttentionManager": _layers("cross-attention", "CrossAttentionManager"),
    "CircularBufferManager": _layers("circular buffer", "CircularBufferManager"),
    "MambaManager": _layers(
        "Mamba and other recurrent",
        "MambaManager",
        "enable_prefix_caching num_prefill_checkpoint_blocks num_speculative_blocks "
        "prefill_checkpoint_alignment prefill_chunk_alignment",
        repeats=(
            *_of(_SCHEDULER, "_clip_prefill_chunk_end _mamba_block_aligned_split"),
            f"{_MANAGER}.take_mamba_prefill_checkpoints",
            *_of(_INTERFACE, "get_reusable_prefix_length is_mamba_prefill_checkpoint_valid"),
            *_of(
                "vllm.model_executor.layers.mamba.checkpoint",
                "MambaPrefillCheckpointBuilder align_mamba_prefill_checkpoints "
                "compute_mamba_prefill_checkpoints",
            ),
        ),
    ),
}

CONNECTORS = Feature(
    "KV connectors",
    names=(
        f"{_UTILS}:make_block_hash_with_group_id",
        "vllm.v1.kv_offload.cpu.spec:CPUOffloadingSpec.num_chunks",
        f"{_CONNECTOR}.multi_connector:MultiConnector.sub_connectors",
        f"{_CONNECTOR}.offloading_connector:OffloadingConnector.connector_scheduler",
        *_of(
            f"{_CONNECTOR}.offloading.scheduler:OffloadingConnectorScheduler",
            "_job_statuses _req_status config",
        ),
        *_of(
            f"{_CONNECTOR}.offloading.common:TransferJobStatus",
            "deferred_fence_block_ids fenced_block_ids is_store req_id",
        ),
        *_of(
            f"{_CONNECTOR}.offloading.state:RequestOffloadState",
            "finished_signaled group_states req",
        ),
        "vllm.v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler._reqs_to_store",
        "vllm.v1.simple_kv_offload.manager:StoreRequestState.block_ids",
        *_of(
            "vllm.config:KVTransferConfig",
            "kv_connector kv_connector_extra_config kv_load_failure_policy",
        ),
        "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.get_connector_class",
        *_of(
            f"{_CONNECTOR}.base:KVConnectorBase_V1",
            "bind_gpu_block_pool bind_kv_cache_manager kv_cache_access register_kv_caches",
        ),
    ),
    replaces=(
        *_of("vllm.v1.core.block_pool:BlockPool", "get_cached_block touch"),
        *_of(_BLOCKS, "get_unhashed_block_ids get_unhashed_block_ids_all_groups"),
    ),
    uses={f"{_SCHEDULER}._request_remaining_blocks": "get_num_blocks_to_allocate"},
    repeats=(
        *_of(
            _MANAGER,
            "finalize_partial_tail_offloads get_block_ids_for_computed_tokens "
            "get_computed_blocks_for_connector get_state_checkpoint_tokens "
            "record_blocks_for_zeroing take_boundary_state_offloads",
        ),
        *_of(_BLOCKS, "get_unhashed_block_ids get_unhashed_block_ids_all_groups"),
        f"{_SCHEDULER}._handle_invalid_blocks",
        # What `_connectors` has concluded about the blocks that each connector can be using.
        f"{_CONNECTOR}.offloading.scheduler:OffloadingConnectorScheduler._update_req_states",
        f"{_CONNECTOR}.nixl.base_scheduler:NixlBaseConnectorScheduler.build_connector_meta",
        f"{_CONNECTOR}.mooncake.mooncake_connector:MooncakeConnectorScheduler.build_connector_meta",
        f"{_CONNECTOR}.mooncake_store.scheduler:MooncakeStoreScheduler._apply_current_save_block_ids",
    ),
)

EVENTS = Feature(
    "KV events",
    modules="_cache/announcer.py _cache/events.py",
    names=(
        *_of(
            _UTILS,
            "generate_block_hash_extra_keys generate_lookahead_block_hash_extra_keys "
            "maybe_convert_block_hash to_event_extra_keys",
        ),
        f"{_KINDS}:get_kv_cache_kind",
        *_of(f"{_INTERFACE}:KVCacheGroup", "distinct_specs kv_cache_specs"),
        f"{_SCHEDULER}.kv_event_publisher",
        *_of(_REQUEST, "all_token_ids lora_request session_id"),
        *_of(
            "vllm.distributed.kv_events:BlockStored",
            "block_hashes block_size extra_keys group_idx kv_cache_spec_kind "
            "kv_cache_spec_sliding_window lookahead_token_ids lora_id lora_name medium "
            "parent_block_hash session_id token_ids",
        ),
        *_of("vllm.distributed.kv_events:BlockRemoved", "block_hashes group_idx medium"),
    ),
    uses={f"{_SCHEDULER}.update_from_output": "kv_event_publisher take_events"},
    repeats=(f"{_MANAGER}.take_events", "vllm.v1.core.block_pool:BlockPool.cache_full_blocks"),
)

HASHING = Feature(
    "block hashing in Rust",
    modules="_hashing.py",
    names=(
        f"{_UTILS}:NONE_HASH",
        "vllm.v1.token_buffer:token_slice",
        *_of(_SCHEDULER, "hash_block_size num_hash_lookahead_tokens"),
        *_of(_REQUEST, "_all_token_ids cache_salt lora_request mm_features prompt_embeds"),
        "vllm.multimodal.inputs:MultiModalFeatureSpec.mm_position",
        *_of("vllm.multimodal.inputs:PlaceholderRange", "length offset"),
    ),
    uses={
        f"{_ENGINE}.__init__": "request_block_hasher",
        f"{_UTILS}:init_none_hash": "NONE_HASH",
        f"{_REQUEST}.update_block_hashes": "_block_hasher block_hashes",
    },
    repeats=(
        *_of(
            _UTILS,
            "generate_block_hash_extra_keys generate_lookahead_block_hash_extra_keys "
            "get_request_block_hasher hash_block_tokens",
        ),
        *_of("vllm.utils.hashing", "sha256 sha256_cbor"),
    ),
)

_LOGGERS = "vllm.v1.metrics.loggers"

METRICS = Feature(
    "its metrics",
    modules="_metrics.py",
    names=(
        "vllm.envs:VLLM_USE_RUST_FRONTEND",
        f"{_SCHEDULER}.collect_stats",
        *_of(f"{_INTERFACE}:KVCacheConfig", "kv_cache_tensors pipeline_stages"),
        f"{_INTERFACE}:KVCacheStage.bytes_per_block",
        *_of(
            "vllm.v1.metrics.stats:SchedulerStats",
            "num_kv_fetch_reqs_by_stage num_running_reqs num_skipped_waiting_reqs num_waiting_reqs",
        ),
        *_of(
            f"{_LOGGERS}:PrometheusStatLogger",
            "_counter_cls _gauge_cls _histogram_cls per_engine_labelvalues",
        ),
    ),
    replaces=_of(f"{_LOGGERS}:StatLoggerManager", "log record"),
    uses={
        f"{_SCHEDULER}.make_stats": "_kv_fetch_counts collect_stats copy",
        f"{_LOGGERS}:StatLoggerManager.__init__": "PrometheusStatLogger stat_loggers",
    },
)

_CLIENTS = "vllm.v1.engine.core_client"
_BALANCER = f"{_CLIENTS}:DPLBAsyncMPClient"

PLACEMENT = Feature(
    '"placement"',
    modules="_placement/*.py",
    names=(
        "vllm.v1.utils:run_api_server_worker_proc",
        "vllm.config:ModelConfig.is_moe",
        *_of(_PARALLEL, "data_parallel_external_lb elastic_ep_max_dp_size enable_elastic_ep"),
        *_of(_BALANCER, "_call_utility_async client_count client_index core_engines"),
        *_of(_BALANCER, "lb_engines reqs_in_flight streaming_reqs"),
        *_of(_SCHEDULER, "finished_req_ids_dict max_num_running_reqs"),
        f"{_REQUEST}.trace_headers",
        *_of("vllm.v1.engine:EngineCoreRequest", "data_parallel_rank resumable trace_headers"),
        "vllm.v1.engine:EngineCoreOutput.prefill_stats",
        "vllm.v1.metrics.stats:PrefillStats.num_cached_tokens",
    ),
    replaces=_of(
        _BALANCER,
        "_ensure_stats_update_task abort_requests_async add_request_async commit_elastic_ep "
        "get_core_engine_for_request process_engine_outputs shutdown",
    ),
    uses={
        "vllm.v1.utils:APIServerProcessManager.__init__": "target_server_fn",
        f"{_CLIENTS}:MPClient.__init__": "vllm_config",
        f"{_CLIENTS}:AsyncMPClient._ensure_output_queue_task": "__class__",
        f"{_CLIENTS}:DPAsyncMPClient.add_request_async": (
            "_ensure_stats_update_task _with_packed_prompt get_core_engine_for_request"
        ),
        f"{_ENGINE}Proc._invoke_utility_method": "Future add_done_callback",
    },
    repeats=(f"{_BALANCER}.get_core_engine_for_request",),
)

_STAGED = "vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor"

DEDUP = Feature(
    '"dedup"',
    names=(
        f"{_EXECUTOR}.collective_rpc",
        f"{_OUTPUT}.scheduled_cached_reqs",
        *_of(_RUNNER, "block_tables req_states"),
        *_of(_TABLES, "block_tables num_blocks"),
        f"{_STAGED}.stage_write",
        "vllm.v1.worker.gpu.states:RequestState.req_id_to_index",
    ),
    replaces=(f"{_RUNNER}.update_requests",),
    uses={
        f"{_RUNNER}.execute_model": "apply_staged_writes block_tables update_requests",
        f"{_RUNNER}.update_requests": "req_id_to_index",
    },
    repeats=(f"{_TABLES}.append_block_ids", f"{_STAGED}.stage_write"),
)

ADMISSION = Feature(
    '"admission"',
    modules="_admission/*.py",
    names=(
        *_of(
            _SCHEDULER,
            "_handle_blocked_waiting_request _holds_kv_blocks _inflight_prefills _pause_state "
            "async_kv_waiting deferred_frees ec_connector finished_recving_kv_req_ids lora_config "
            "max_num_active_reqs num_waiting_for_streaming_input pause_state waiting",
        ),
        *_of(
            "vllm.config:SchedulerConfig",
            "cache_aware_admission_window max_num_queued_reqs max_num_queued_tokens",
        ),
        "vllm.config:SpeculativeConfig.max_num_new_slots_for_drafting",
        *_of(_REQUEST, "arrival_time has_encoder_inputs kv_transfer_params num_tokens_with_spec"),
    ),
    replaces=(f"{_ENGINE}.post_step",),
    uses={
        f"{_SCHEDULER}.schedule": "_next_waiting_queue long_prefill_token_threshold "
        "peek_request pop_request"
    },
    repeats=(
        *_of(_SCHEDULER, "_enqueue_waiting_request _next_waiting_queue"),
        *_of("vllm.v1.core.sched.request_queue", "FCFSRequestQueue PriorityRequestQueue"),
    ),
)

_OFFLOAD = "vllm.v1.simple_kv_offload"

HOST = Feature(
    "a host tier",
    modules="_host/connector.py _host/copier.py _host/cuda.py _host/hints.py _host/loop.py "
    "_host/memory.py _host/sleep.py _host/tier.py _host/worker.py",
    names=(
        *_of(_PARALLEL, "enable_fault_tolerance world_size"),
        *_of(
            _SCHEDULER,
            "_inflight_prefill_reserved_blocks aux_output_connector connector_prefix_cache_stats "
            "defer_block_free pause_state waiting",
        ),
        f"{_OUTPUT}.has_pending_kv_transfers",
        "vllm.v1.engine:EngineCoreRequestType.WAKEUP",
        *_of(_REQUEST, "prefill_stats skip_reading_external_kv"),
        *_of("vllm.v1.metrics.stats:PrefixCacheStats", "hits hits_by_source queries"),
        *_of(
            "vllm.v1.metrics.stats:PrefillStats",
            "num_external_cached_tokens num_local_cached_tokens",
        ),
        *_of("vllm.v1.outputs:KVConnectorOutput", "finished_recving kv_connector_worker_meta"),
        *_of(
            f"{_OFFLOAD}.worker:SimpleCPUOffloadWorker",
            "__init__ _alloc_cpu_caches _connector_metadata load_stream shutdown store_stream",
        ),
        *_of(
            f"{_OFFLOAD}.cuda_mem_ops",
            "CU_MEMCPY_SRC_ACCESS_ORDER_ANY CU_MEMCPY_SRC_ACCESS_ORDER_STREAM build_params "
            "copy_blocks",
        ),
        *_of(
            "vllm.distributed.aux_output_connector.connector:AuxOutputSchedulerConnector",
            "cap_external_hit max_cache_hit request_loading",
        ),
    ),
    replaces=(
        "vllm.config:KVTransferConfig._connector_roles",
        *_of(_ENGINE, "_reset_caches pause_scheduler post_step"),
        *_of(
            f"{_CONNECTOR}.base:KVConnectorBase_V1",
            "bind_connector_metadata bind_kv_cache_manager build_connector_meta "
            "get_num_new_matched_tokens has_pending_block_frees has_pending_push_work "
            "may_load_async on_new_request only_restores_canonical_kv reset_cache "
            "update_connector_output",
        ),
        *_of(
            f"{_OFFLOAD}.worker:SimpleCPUOffloadWorker",
            "_init_cpu_mode bind_connector_metadata build_connector_worker_meta get_finished "
            "start_load_kv wait_for_save",
        ),
    ),
    uses={
        f"{_SCHEDULER}.schedule": "get_num_new_matched_tokens has_pending_block_frees",
        "vllm.v1.worker.gpu.kv_connector:ActiveKVConnector.pre_forward": "bind_connector_metadata",
        "vllm.config:KVTransferConfig.is_kv_consumer": "_connector_roles",
    },
    repeats=(
        f"{_SCHEDULER}._update_from_kv_xfer_finished",
        *_of(f"{_OFFLOAD}.metadata", "SimpleCPUOffloadMetadata SimpleCPUOffloadWorkerMetadata"),
        f"{_OFFLOAD}.worker:SimpleCPUOffloadWorker.register_kv_caches",
    ),
)

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_EXTENSIBLE = "vllm.v1.worker.extensible_kv_cache:ExtensibleKVCache"
_LOOP = "vllm.v1.engine.core:EngineCoreProc"
_QUEUES = "vllm.distributed.device_communicators.shm_broadcast"

DISK = Feature(
    "a disk tier",
    modules="_disk/events.py _disk/folder.py _disk/stop.py _disk/tier.py _disk/worker.py "
    "_identity/checksum.py _identity/computation.py _identity/settings.py _identity/weights.py "
    "_identity/worker.py _learned.py",
    names=(
        f"{_PARALLEL}.rank",
        "vllm.config:VllmConfig.shutdown_timeout",
        "vllm.v1.engine.core:EngineCoreProc.is_running",
        "vllm.v1.metrics.cache_hit_source:CacheHitSource.DISK",
        f"{_REQUEST}.mm_features",
        f"{_SCHEDULER}.ec_connector",
        # The identity
        *_of(_CONFIG, "compilation_config offload_config"),
        *_of(_PARALLEL, "data_parallel_index data_parallel_size enable_elastic_ep"),
        *_of(
            "vllm.config:ModelConfig",
            "code_revision is_multimodal_model original_max_model_len served_model_name "
            "trust_remote_code",
        ),
        "vllm.config.offload:PrefetchOffloadConfig.offload_group_size",
        *_of("vllm.distributed.parallel_state:GroupCoordinator", "cpu_group rank_in_group"),
        "vllm.envs:compile_factors",
        "vllm.lora.request:LoRARequest.is_3d_lora_weight",
        f"{_EXECUTOR}.is_sleeping",
        f"{_INTERFACE}:KVCacheConfig.kv_cache_tensors",
        f"{_RUNNER}.kv_cache_config",
        *_of(
            "vllm.v1.worker.gpu_worker:Worker",
            "get_draft_model get_model has_incomplete_weight_update",
        ),
    ),
    replaces=("vllm.v1.engine.core:EngineCoreProc._handle_shutdown",),
    uses={"vllm.v1.engine.core:EngineCoreProc.run_busy_loop": "_handle_shutdown"},
)

ELASTIC = Feature(
    "elastic memory",
    modules="_elastic/*.py",
    names=(
        "vllm.envs:VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
        *_of(
            _PARALLEL,
            "assigned_physical_gpu_ids data_parallel_size distributed_executor_backend "
            "enable_elastic_ep enable_fault_tolerance get_local_gpu_index world_size_across_dp "
            "_api_process_count",
        ),
        *_of(
            "vllm.config:CacheConfig",
            "enable_extensible_kv_cache kv_cache_memory_bytes num_gpu_blocks_override",
        ),
        *_of(
            "vllm.platforms.interface:Platform",
            "free_device_memory logical_device_id_to_visible_device_id",
        ),
        f"{_CONFIG}.is_mm_encoder_only",
        "vllm.envs:VLLM_DISTRIBUTED_USE_SPLIT_GROUP",
        "vllm.multimodal.gpu_ipc_memory:reserve_mm_ipc_gpu_memory",
        *_of(
            "vllm.config:ModelConfig",
            "enable_nccl_comm_suspend enable_sleep_mode get_sliding_window is_moe "
            "multimodal_config rswa_window served_model_name sleep_mode_backend",
        ),
        *_of(_LOOP, "_send_finish_outputs_to_client pause_scheduler resume_scheduler"),
        f"{_ENGINE}.wake_up",
        f"{_CONFIG}.shutdown_timeout",
        *_of(
            _SCHEDULER,
            "_holds_kv_blocks _inflight_prefill_reserved_blocks _unreserve_parked finish_requests "
            "kv_holding_waiting num_lookahead_tokens num_waiting_for_streaming_input pause_state",
        ),
        "vllm.device_allocator.cumem:CuMemAllocator.get_current_usage",
        *_of(_LOOP, "batch_queue input_queue is_running output_queue"),
        *_of(_EXECUTOR, "collective_rpc discard shutdown sleep sleeping_tags wake_up"),
        *_of(
            _WORKER,
            "compile_or_warm_up_model init_free_memory init_snapshot load_model reload_weights "
            "shutdown start_draft_weight_update start_weight_update",
        ),
        *_of(_RUNNER, "block_tables device extensible_kv_cache model_memory_usage"),
        f"{_TABLES}.input_block_tables",
        *_of(
            _EXTENSIBLE,
            "buffer commit min_committed_blocks num_committed_blocks physical_bytes "
            "reserved_headroom_bytes segment_offsets segment_strides set_torch_memory_limit "
            "bytes_per_block capacity_blocks torch_reserve_growth_bytes warmup_committable_blocks",
        ),
        "vllm.v1.worker.extensible_kv_cache:measure_kv_cache_bytes",
    ),
    replaces=(
        f"{_WRAPPER}.init_device",
        f"{_LOOP}.execute_dummy_batch",
        f"{_SCHEDULER}._handle_blocked_waiting_request",
        *_of(_LOOP, "_handle_shutdown _invoke_utility_method check_health_generate"),
        *_of(_ENGINE, "is_inference_ready is_scheduler_paused is_sleeping post_step sleep"),
        *_of(_WORKER, "determine_available_memory discard extend_kv_cache sleep wake_up"),
        *_of(
            "vllm.utils.extensible_tensor:ExtensibleTensor",
            "__init__ free full_view granularity physical_bytes release_physical resize_segments_ "
            "segment_view",
        ),
    ),
    uses={
        f"{_WRAPPER}.init_worker": "vllm_config worker",
        f"{_WORKER}.init_device": "get_local_gpu_index set_assigned_physical_gpu_ids",
        "vllm.v1.worker.gpu_worker:init_worker_distributed_environment": (
            "init_distributed_environment"
        ),
        f"{_WORKER}._compile_or_warm_up_model": "measure_kv_cache_blocks",
        f"{_WORKER}._start_weight_update": "kv_cache_lent_for_weight_update",
        f"{_WORKER}.reload_weights": "kv_cache_lent_for_weight_update",
        f"{_LOOP}._process_input_queue": "get input_queue",
        f"{_LOOP}._handle_client_request": "WAKEUP _invoke_utility_method",
        "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop": "rpc_broadcast_mq",
        f"{_QUEUES}:MessageQueue.__init__": "_spin_condition",
        f"{_QUEUES}:SpinCondition.wait": "last_read",
        f"{_RUNNER}.initialize_kv_cache": "ExtensibleKVCache extensible_kv_cache",
        f"{_EXTENSIBLE}.__init__": "ExtensibleTensor",
    },
    repeats=(
        *_of(_EXTENSIBLE, "commit release_physical"),
        "vllm.device_allocator.cumem:CuMemAllocator.sleep",
        f"{_WORKER}.extend_kv_cache",
        "vllm.v1.worker.extensible_kv_cache:measure_kv_cache_blocks",
        *_of(
            "vllm.utils.extensible_tensor",
            "ExtensibleTensor.resize_segments_ _VirtualBuffer._map_chunk_at",
        ),
    ),
)

_MODEL_STATE = "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
_GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
_GATED_NORM = "vllm.model_executor.layers.layernorm:RMSNormGated"
_GDN_BACKEND = "vllm.v1.attention.backends.gdn_attn"

GDN = Feature(
    "its Gated DeltaNet kernels",
    modules="_gdn/*.py",
    names=(
        *_of(_PARALLEL, "pipeline_parallel_size prefill_context_parallel_size use_ubatching"),
        *_of(_RUNNER, "attn_groups max_num_reqs model_state"),
        *_of(
            _GDN,
            "A_log activation beta_scale conv1d conv_kernel_size dt_bias "
            "get_state_dtype head_k_dim head_v_dim is_draft_layer kv_cache norm num_k_heads "
            "num_spec num_v_heads prefix tp_size",
        ),
        *_of(
            f"{_GDN_BACKEND}:GDNAttentionMetadata",
            "non_spec_token_indx num_accepted_tokens num_actual_tokens num_prefill_tokens "
            "num_prefills num_spec_decode_tokens num_spec_decodes spec_query_start_loc "
            "spec_sequence_masks spec_state_indices_tensor spec_token_indx",
        ),
        *_of(_GATED_NORM, "activation eps weight"),
        *_of(_MODEL_STATE, "_mamba_state_idx_gpu num_accepted_tokens_gpu prefix_caching"),
    ),
    replaces=(
        *_of(_GDN, "_forward_core _forward_core_decode_spec_fused_norm get_kv_cache_config"),
        *_of(_MODEL_STATE, "add_request initialize_kv_cache postprocess_state"),
    ),
    uses={
        f"{_GDN}.forward_cuda": "enable_fused_gdn_spec_decode qwen_gdn_attention_core "
        "qwen_gdn_attention_core_fused_norm_packed",
        f"{_GDN}._forward_core_fused_norm_packed": "_forward_core_fused_norm",
        f"{_GDN_BACKEND}:GDNAttentionMetadataBuilder.build": (
            "num_accepted_tokens num_speculative_blocks"
        ),
        f"{_MODEL_STATE}.prepare_attn": "idx_mapping num_accepted_tokens_gpu",
        f"{_RUNNER}.postprocess_sampled": "post_update postprocess_state",
    },
    repeats=(
        *_of(_GDN, "_forward_core _forward_core_decode_spec_fused_norm _forward_core_fused_norm"),
        *_of(_MODEL_STATE, "postprocess_state preprocess_state"),
        f"{_GATED_NORM}.forward_static",
    ),
)

FEATURES = (
    BACKEND,
    *LAYER_KINDS.values(),
    CONNECTORS,
    EVENTS,
    HASHING,
    METRICS,
    DEDUP,
    ADMISSION,
    PLACEMENT,
    HOST,
    DISK,
    ELASTIC,
    GDN,
)
