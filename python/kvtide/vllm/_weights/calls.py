"""The calls by which an engine's weights change. Every route of vLLM's front ends ends in one."""

from collections.abc import Callable
from typing import Any

from vllm.lora.request import LoRARequest

from kvtide.vllm._cache.adapters import Adapter
from kvtide.vllm._weights import loads
from kvtide.vllm._weights.changes import Changes

# The workers' methods that leave the model's weights alone. Any other call may change them:
# trainers bring methods and functions of their own, whose names say nothing.
_READ_ONLY_METHODS = frozenset(
    """
    check_health checkpoint_prepare checkpoint_restore compute_weight_checksums execute_dummy_batch
    flush_aux_output get_compilation_match_table get_encoder_timing_stats get_kv_cache_layer_configs
    get_kv_connector_handshake_metadata get_model_inspection get_supported_kv_cache_layouts
    get_supported_tasks has_incomplete_weight_update init_weight_transfer_engine list_loras pin_lora
    probe_forward profile release_late_interaction_query_cache reset_encoder_cache reset_mm_cache
    save_sharded_state save_tensorized_model set_kv_cache_reclaimable
    shutdown_weight_transfer_engine supports_draft_weight_updates synchronize_device wake_up
    """.split()  # noqa: SIM905
)
_ADAPTER_METHODS = ("add_lora", "remove_lora")
# These are vLLM's own, and change nothing but tensors.
_WEIGHT_METHODS = """
    finish_weight_update reload_weights reset_weights sleep start_draft_weight_update
    start_weight_update update_config update_weights
    """.split()  # noqa: SIM905


class EngineHooks:
    """Hooks on the engine. vLLM counts a method's parameters before a front end's call of it."""

    def __init__(self, changes: Changes, executor: "ExecutorHooks") -> None:
        self._changes, self._executor = changes, executor

    def collective_rpc(
        self,
        stock: Callable[..., object],
        method: str | Callable[..., object],
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if _is_read_only(method):
            return stock(method, timeout, args, kwargs)
        if method not in (*_ADAPTER_METHODS, *_WEIGHT_METHODS):
            self._changes.on_users_code()
        try:
            answers = stock(method, timeout, args, kwargs)
        finally:
            # A call that fails may have changed some of the weights.
            if method not in _ADAPTER_METHODS:
                self._changes.apply(f"the call {getattr(method, '__name__', method)!r:.80}")
        self._executor.ask_for_loads()
        return answers

    def pause_scheduler(
        self,
        stock: Callable[..., object],
        mode: str = "abort",
        clear_cache: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        pause = stock(mode, clear_cache, *args, **kwargs)
        self._changes.keeps_cache = not clear_cache
        return pause

    def sleep(
        self, stock: Callable[..., object], level: int = 1, *args: Any, **kwargs: Any
    ) -> object:
        """Level 0 pauses with the cache in place, but its caller has not asked to keep that."""
        was_asked = self._changes.keeps_cache
        try:
            return stock(level, *args, **kwargs)
        finally:
            self._changes.keeps_cache &= was_asked

    def resume_scheduler(self, stock: Callable[[], None]) -> None:
        stock()
        self._changes.keeps_cache = False


class ExecutorHooks:
    def __init__(self, changes: Changes, executor: Any, has_reports: bool) -> None:
        self._changes, self._executor, self._has_reports = changes, executor, has_reports

    def sleep(self, stock: Callable[[int], None], level: int = 1) -> None:
        try:
            stock(level)
        finally:
            if level >= 2:
                self._changes.keeps_cache = False
                self._changes.apply("a sleep that discards the weights")

    def add_lora(self, stock: Callable[[LoRARequest], bool], lora_request: LoRARequest) -> bool:
        try:
            is_added = stock(lora_request)
        finally:
            # The caller's word counts for more than the times of the files.
            if lora_request.load_inplace or not self._has_reports:
                self._changes.apply("a new load", Adapter.of(lora_request))
        self.ask_for_loads()
        return is_added

    def remove_lora(self, stock: Callable[[int], bool], lora_id: int) -> bool:
        is_removed = stock(lora_id)
        self.ask_for_loads()
        return is_removed

    def ask_for_loads(self) -> None:
        if self._has_reports:
            for report in self._executor.collective_rpc(loads.take_report):
                self._changes.apply_report(report)


def _is_read_only(method: str | Callable[..., object]) -> bool:
    if isinstance(method, str):
        return method in _READ_ONLY_METHODS
    # `kvtide verify` asks the workers questions of its own.
    return str(getattr(method, "__module__", "")).startswith("kvtide.")
