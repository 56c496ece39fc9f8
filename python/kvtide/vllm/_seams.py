"""What kvtide relies on in vLLM, checked before it serves and by `kvtide doctor`."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass

SUPPORTED_VLLM = "0.35.0"
INSTALL_VLLM = f"pip install 'vllm=={SUPPORTED_VLLM}'"


@dataclass(frozen=True)
class Seam:
    """A callable in vLLM, as `module:name`."""

    target: str
    parameters: str | None = None
    """All its parameters, in order, where we call or stand in for it."""
    uses: str = ""
    """Names that its body must use, where we count on that."""

    def fault(self) -> str | None:
        try:
            target = inspect.unwrap(pkgutil.resolve_name(self.target))
        except (ImportError, AttributeError) as error:
            return f"{self.target} is missing ({error})"
        if self.parameters is not None:
            found = " ".join(inspect.signature(target).parameters)
            if found != self.parameters:
                return f"{self.target} takes ({found}), not ({self.parameters})"
        used = target.__code__.co_names if inspect.isfunction(target) else ()
        if unused := [name for name in self.uses.split() if name not in used]:
            return f"{self.target} no longer uses {', '.join(unused)}"
        return None


_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_KINDS = "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager"
_HASHING = "vllm.v1.core.kv_cache_utils"
_LOGGERS = "vllm.v1.metrics.loggers"

SEAMS = (
    # The flag
    Seam("vllm.engine.arg_utils:EngineArgs.add_cli_args", "parser"),
    Seam("vllm.engine.arg_utils:EngineArgs.from_cli_args.__func__", "cls args"),
    Seam("vllm.engine.arg_utils:EngineArgs.__post_init__", uses="load_general_plugins"),
    Seam("vllm.config:VllmConfig.__post_init__", "self"),
    Seam("vllm.config:SchedulerConfig.get_scheduler_cls", "self"),
    # The engine
    Seam(
        "vllm.v1.engine.core:EngineCore.__init__",
        uses="load_general_plugins vllm_config get_scheduler_cls request_block_hasher "
        "model_executor scheduler",
    ),
    # The scheduler
    Seam(
        f"{_SCHEDULER}.__init__",
        "self vllm_config kv_cache_config structured_output_manager block_size hash_block_size "
        "mm_registry include_finished_set collect_stats",
        uses="KVCacheManager _spec_decode_step_blocks",
    ),
    Seam(
        f"{_SCHEDULER}.schedule",
        "self throttle_prefills",
        uses="_preempt_request _update_after_schedule new_step_starts "
        "need_mamba_block_aligned_split max_num_scheduled_tokens take_kv_cache_block_copies",
    ),
    Seam(
        f"{_SCHEDULER}._mamba_block_aligned_split",
        "self request num_new_tokens num_new_local_computed_tokens num_external_computed_tokens",
    ),
    Seam(f"{_SCHEDULER}.add_request", "self request", uses="requests"),
    Seam(f"{_SCHEDULER}._handle_stopped_request", "self request", uses="num_output_placeholders"),
    Seam(f"{_SCHEDULER}._handle_invalid_blocks", "self invalid_block_ids num_scheduled_tokens"),
    Seam(f"{_SCHEDULER}._request_remaining_blocks", uses="get_num_blocks_to_allocate"),
    Seam(f"{_SCHEDULER}._free_cow_retained_blocks", uses="free_blocks deferred_frees"),
    Seam(
        f"{_SCHEDULER}.update_from_output",
        "self scheduler_output model_runner_output",
        uses="take_events kv_event_publisher",
    ),
    Seam(f"{_SCHEDULER}.set_pause_state", "self pause_state"),
    Seam(f"{_SCHEDULER}._preempt_request", "self request timestamp drop_stale_output"),
    Seam(f"{_SCHEDULER}._free_request_blocks", uses="free pop_blocks_for_free"),
    Seam(f"{_SCHEDULER}._drain_deferred_frees", uses="block_pool free_blocks"),
    Seam("vllm.v1.core.sched.async_scheduler:AsyncScheduler"),
    Seam("vllm.v1.core.sched.prefix_lm_scheduler:PrefixLMAsyncScheduler"),
    # The manager that ours stands in for
    Seam(
        f"{_MANAGER}.__init__",
        "self kv_cache_config max_model_len scheduler_block_size hash_block_size "
        "max_in_flight_tokens enable_caching num_hash_lookahead_tokens collect_stats "
        "enable_kv_cache_events dcp_world_size metrics_collector watermark "
        "enable_mamba_shared_prefix_checkpoint",
    ),
    Seam(
        f"{_MANAGER}.allocate_slots",
        "self request num_new_tokens num_new_computed_tokens new_computed_blocks "
        "num_lookahead_tokens num_external_computed_tokens delay_cache_blocks num_encoder_tokens "
        "full_sequence_must_fit reserved_blocks has_scheduled_reqs skip_zeroing_group_ids",
    ),
    Seam(f"{_MANAGER}.get_computed_blocks", "self request max_cache_hit_length"),
    Seam(f"{_MANAGER}.cache_blocks", "self request num_computed_tokens"),
    # Events
    Seam(f"{_SCHEDULER}.reset_prefix_cache", "self reset_running_requests reset_connector"),
    Seam(
        f"{_HASHING}:generate_block_hash_extra_keys",
        "request start_token_idx end_token_idx start_mm_idx",
    ),
    Seam(
        f"{_HASHING}:generate_lookahead_block_hash_extra_keys",
        "request start_token_idx end_token_idx hash_end_token_idx start_mm_idx",
    ),
    Seam("vllm.v1.core.single_type_kv_cache_manager:get_kv_cache_kind"),
    Seam(f"{_HASHING}:to_event_extra_keys", "extra_keys"),
    # Connectors
    Seam(f"{_HASHING}:make_block_hash_with_group_id", "block_hash group_id"),
    Seam("vllm.v1.core.block_pool:BlockPool.touch", "self blocks"),
    Seam("vllm.v1.core.block_pool:BlockPool.free_blocks", "self ordered_blocks evict_first"),
    Seam(
        "vllm.v1.core.block_pool:BlockPool.get_cached_block", "self block_hash kv_cache_group_ids"
    ),
    Seam(f"{_MANAGER}.get_state_checkpoint_tokens", "self num_tokens"),
    Seam(f"{_MANAGER}.take_boundary_state_offloads", "self"),
    Seam(f"{_MANAGER}.finalize_partial_tail_offloads", "self request"),
    # Layer kinds
    Seam(
        f"{_KINDS}.max_admission_blocks",
        "config block_size max_in_flight_tokens max_model_len",
    ),
    Seam(f"{_KINDS}.max_allocated_blocks_per_request", "config block_size dcp_sharded vllm_config"),
    Seam(
        f"{_HASHING}:partial_hash_hits_enabled",
        "kv_cache_groups hash_block_size dcp_world_size manager_classes",
    ),
    # The worker's rule for checkpoints, which the core repeats
    Seam(
        "vllm.v1.kv_cache_interface:get_reusable_prefix_length",
        "num_tokens num_hash_lookahead_tokens alignment_tokens",
    ),
    Seam(
        "vllm.v1.kv_cache_interface:is_mamba_prefill_checkpoint_valid",
        "query_start query_end checkpoint_position hash_block_size mamba_block_size "
        "checkpoint_alignment",
    ),
    # Metrics
    Seam(f"{_SCHEDULER}.make_stats", uses="collect_stats _kv_fetch_counts copy"),
    Seam(f"{_LOGGERS}:StatLoggerManager.__init__", uses="stat_loggers PrometheusStatLogger"),
    Seam(
        f"{_LOGGERS}:StatLoggerManager.record",
        "self scheduler_stats iteration_stats mm_cache_stats engine_idx",
    ),
    Seam(f"{_LOGGERS}:PrometheusStatLogger.__init__", uses="per_engine_labelvalues _gauge_cls"),
    # Hashing
    Seam(
        f"{_HASHING}:get_request_block_hasher",
        "hash_block_size caching_hash_fn num_hash_lookahead_tokens",
    ),
    Seam(f"{_HASHING}:init_none_hash", uses="NONE_HASH"),
    Seam("vllm.v1.request:Request.update_block_hashes", uses="_block_hasher block_hashes"),
    Seam("vllm.v1.token_buffer:token_slice", "tokens start stop"),
)


_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"

# Checked in each worker, since only a worker may import its modules.
WORKER_SEAMS = (
    Seam(f"{_RUNNER}.execute_model", uses="update_requests block_tables apply_staged_writes"),
    Seam(f"{_RUNNER}.update_requests", "self scheduler_output", uses="req_id_to_index"),
    Seam(
        "vllm.v1.worker.gpu.block_table:BlockTables.append_block_ids",
        uses="block_tables num_blocks stage_write",
    ),
    Seam("vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor.stage_write", "self index start x"),
)

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_EXTENSIBLE = "vllm.v1.worker.extensible_kv_cache:ExtensibleKVCache"
_LOOP = "vllm.v1.engine.core:EngineCoreProc"
_QUEUES = "vllm.distributed.device_communicators.shm_broadcast"

# Checked in each worker of an elastic engine.
ELASTIC_SEAMS = (
    # A worker's start
    Seam("vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker", uses="vllm_config worker"),
    Seam("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", "self"),
    Seam(f"{_WORKER}.init_device", uses="get_local_gpu_index set_assigned_physical_gpu_ids"),
    Seam(
        "vllm.v1.worker.gpu_worker:init_worker_distributed_environment",
        uses="init_distributed_environment",
    ),
    # Idling
    Seam(f"{_LOOP}._process_input_queue", uses="input_queue get"),
    Seam(f"{_LOOP}.execute_dummy_batch", "self"),
    Seam(f"{_LOOP}.is_running", "self"),
    Seam(
        "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop", uses="rpc_broadcast_mq"
    ),
    Seam(f"{_QUEUES}:MessageQueue.__init__", uses="_spin_condition"),
    Seam(f"{_QUEUES}:SpinCondition.wait", uses="last_read"),
    # The extensible KV cache
    Seam(f"{_WORKER}.extend_kv_cache", "self num_blocks"),
    Seam(f"{_WORKER}.determine_available_memory", "self"),
    Seam(f"{_RUNNER}.initialize_kv_cache", uses="ExtensibleKVCache extensible_kv_cache"),
    Seam(f"{_EXTENSIBLE}.__init__", uses="ExtensibleTensor segment_offsets segment_strides buffer"),
    Seam("vllm.v1.worker.extensible_kv_cache:measure_kv_cache_bytes"),
    Seam("vllm.v1.worker.gpu.block_table:BlockTables.clear_input_block_tables", "self"),
    Seam(f"{_EXTENSIBLE}.commit", uses="resize_segments_ num_committed_blocks"),
    Seam(f"{_EXTENSIBLE}.release_physical", uses="release_physical"),
)

_MODEL_STATE = "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
_GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
_GDN_BUILDER = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder"

# Checked in each worker before it takes kvtide's Gated DeltaNet kernels.
GDN_SEAMS = (
    Seam(f"{_GDN}._forward_core", "self mixed_qkv b a core_attn_out", uses="attn_metadata prefix"),
    Seam(f"{_GDN}.forward_cuda", uses="enable_fused_gdn_spec_decode qwen_gdn_attention_core"),
    Seam(f"{_GDN}.get_kv_cache_config", "self vllm_config"),
    Seam(f"{_GDN_BUILDER}.build", uses="num_speculative_blocks num_accepted_tokens"),
    Seam(f"{_MODEL_STATE}.add_request", "self req_index new_req_data"),
    Seam(f"{_MODEL_STATE}.initialize_kv_cache", "self kv_cache_config block_tables"),
    Seam(f"{_MODEL_STATE}.preprocess_state", uses="_mamba_state_idx_gpu run_fused_precopy"),
    Seam(f"{_MODEL_STATE}.prepare_attn", uses="num_accepted_tokens_gpu idx_mapping"),
    Seam(f"{_MODEL_STATE}.postprocess_state", "self idx_mapping num_sampled num_computed_tokens"),
    Seam(f"{_RUNNER}.postprocess_sampled", uses="post_update postprocess_state"),
)


def first_fault(seams: Iterable[Seam]) -> str | None:
    return next(filter(None, (seam.fault() for seam in seams)), None)


def is_supported(version: str) -> bool:
    """Builds and repackagings of the supported release count. Other releases do not."""
    return re.fullmatch(rf"{re.escape(SUPPORTED_VLLM)}(\.post\d+)?(\+.+)?", version) is not None


def require_supported_version() -> None:
    # Raises an ImportError that names vLLM if there is none.
    version = importlib.import_module("vllm").__version__
    if not is_supported(version):
        raise ValueError(
            f"kvtide supports vLLM {SUPPORTED_VLLM}, but {version} is installed. "
            f"Run `{INSTALL_VLLM}`, or run without `--kv-cache-backend kvtide`."
        )


def seam_faults() -> list[str]:
    return [fault for seam in SEAMS if (fault := seam.fault())]


def require_seams() -> None:
    require_supported_version()
    if faults := seam_faults():
        raise ValueError(
            f"This vLLM differs from the {SUPPORTED_VLLM} release where kvtide relies on it: "
            f"{'; '.join(faults)}. Reinstall vLLM, or remove the plugin that changes it."
        )
