"""Every hook that kvtide puts into vLLM, in the order in which a starting engine meets them.

| When | Hook | For |
|---|---|---|
| The plugin loads | `EngineArgs.add_cli_args`, `.from_cli_args` | The flags |
| A config is complete | `VllmConfig.__post_init__`, `EngineCore.vllm_config` | The choice, `host` |
| A worker is created | `WorkerWrapperBase.worker`, then the worker's methods | Elastic memory |
| The model is loaded | `EngineCore.model_executor` | The Gated DeltaNet kernels |
| The scheduler is built | Its module's name `KVCacheManager` | The cache manager |
| The same | Its queue `async_kv_waiting` | Admission |
| The scheduler exists | `EngineCore.scheduler` | Metrics, admission, elastic memory, sleep, dedup |
| The same | The engine's calls, each worker's LoRA manager | Changes of weights |
| The same | The engine's and the scheduler's shutdown | The disk tier |
| The hasher is made | `EngineCore.request_block_hasher` | Hashing in Rust |
| Fault tolerance is set up | `EngineCoreProc.ft_sentinel` | The blocks of a failed step |
| API servers are spawned | `APIServerProcessManager.__init__` | Placement's shared table |
| A balancing client is made | `DPLBAsyncMPClient.vllm_config` | Placement |
| The loggers are made | `StatLoggerManager.stat_loggers` | Metrics, in the front end |

vLLM has no extension point for any of these. An engine without kvtide is left as it was.
`_compat.features` lists what each hook relies on. Imports are late, because the first hooks go into
any vLLM, and a feature's modules may be imported only once its checks have passed.
"""

import functools
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvtide.vllm._options import Options, has_host_tier, is_selected
from kvtide.vllm._patches import on_assignment, patched, wrap, wrap_all

_manager_lock = threading.RLock()


@functools.cache
def hook_config(
    add_flags: Callable[[ArgumentParser], None],
    on_flags: Callable[[Namespace], None],
    before_config: Callable[[Any], None],
    on_config: Callable[[Any], None],
) -> None:
    """Calls back when a parser is built, when its result is read, and around a config's checks."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    # `AsyncEngineArgs.add_cli_args` would be too late: it is already running when plugins load.
    stock_add_cli_args = EngineArgs.add_cli_args
    stock_from_cli_args = vars(EngineArgs)["from_cli_args"].__func__
    stock_post_init: Callable[..., None] = VllmConfig.__post_init__

    @functools.wraps(stock_add_cli_args)
    def add_cli_args(*args: Any, **kwargs: Any) -> ArgumentParser:
        parser = stock_add_cli_args(*args, **kwargs)
        add_flags(parser)
        return parser

    @functools.wraps(stock_from_cli_args)
    def from_cli_args(cls: type, args: Namespace, *more: Any, **kwargs: Any) -> Any:
        on_flags(args)
        return stock_from_cli_args(cls, args, *more, **kwargs)

    @functools.wraps(stock_post_init)
    def post_init(config: Any, *args: Any, **kwargs: Any) -> None:
        before_config(config)
        stock_post_init(config, *args, **kwargs)
        on_config(config)

    def on_engine_config(engine: object, config: Any) -> Any:
        before_config(config)
        on_config(config)
        return config

    for owner, name, hook in (
        (EngineArgs, "add_cli_args", staticmethod(add_cli_args)),
        (EngineArgs, "from_cli_args", classmethod(from_cli_args)),
        (VllmConfig, "__post_init__", post_init),
    ):
        setattr(owner, name, hook)
    # A config that was built by hand can be older than the plugin, which its engine then loads.
    if engine := getattr(sys.modules.get("vllm.v1.engine.core"), "EngineCore", None):
        on_assignment(engine, "vllm_config", on_engine_config)


def has_hooked_config() -> bool:
    return hook_config.cache_info().currsize > 0


@functools.cache
def hook_engine_and_workers() -> None:
    """Hooks the constructors of engines and workers. Each hook checks whether it applies."""
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    on_assignment(WorkerWrapperBase, "worker", _on_worker)
    on_assignment(EngineCore, "model_executor", _on_executor)
    on_assignment(EngineCore, "scheduler", _on_scheduler)
    on_assignment(EngineCore, "request_block_hasher", _on_hasher)
    on_assignment(EngineCoreProc, "ft_sentinel", _on_sentinel)


def _on_worker(wrapper: Any, worker: object) -> object:
    from kvtide.vllm._compat import features, require

    if _is_elastic(chosen := wrapper.vllm_config.additional_config):
        # A worker on another host may have another vLLM.
        require(features.ELASTIC, chosen)
        _hook_elastic_worker(wrapper)
    if has_host_tier(chosen):
        require(features.HOST, chosen)
        from kvtide.vllm._host.memory import require_memory

        require_memory(wrapper.vllm_config)
        if Options.of(chosen).disk is not None:
            require(features.DISK, chosen)
            from kvtide.vllm._disk.folder import require_folder

            require_folder(wrapper.vllm_config)
    return worker


def _hook_elastic_worker(worker: Any) -> None:
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    from kvtide.vllm._elastic.buffer import Buffer
    from kvtide.vllm._elastic.worker import WorkerHooks

    hooks = worker.kvtide_elastic = WorkerHooks(worker)

    def init_device(stock: Callable[[], None]) -> None:
        hooking("init_distributed_environment")(hooks.init_device, stock)
        wrap_all(worker, hooks, "load_model", "determine_available_memory")
        wrap(worker.model_runner, "initialize_kv_cache", initialize_kv_cache)
        wrap_all(worker, hooks, "extend_kv_cache", "sleep", "wake_up", "discard", "shutdown")
        wrap(worker, "compile_or_warm_up_model", hooking("measure_kv_cache_blocks"))
        for update in ("reload_weights", "start_weight_update", "start_draft_weight_update"):
            wrap(worker, update, hooking("kv_cache_lent_for_weight_update"))

    def hooking(name: str) -> Callable[..., object]:
        """A hook on a method, during which a function of the worker's module is hooked too."""

        def call(stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
            hook = functools.partial(getattr(hooks, name), getattr(gpu_worker, name))
            with patched(gpu_worker, name, hook):
                return stock(*args, **kwargs)

        return call

    def initialize_kv_cache(stock: Callable[..., None], config: object, **options: Any) -> None:
        if options.get("is_profiling"):
            stock(config, **options)
            return
        with patched(extensible_kv_cache, "ExtensibleTensor", Buffer):
            hooks.initialize_kv_cache(stock, config, **options)

    wrap(worker, "init_device", init_device)
    _hook_worker_processes()


@functools.cache
def _hook_worker_processes() -> None:
    from vllm.v1.executor.multiproc_executor import WorkerProc

    def on_queue(process: Any, queue: object) -> object:
        if hooks := vars(process.worker).get("kvtide_elastic"):
            hooks.rpc_queue = queue
        return queue

    on_assignment(WorkerProc, "rpc_broadcast_mq", on_queue)


def _on_executor(engine: Any, executor: Any) -> object:
    from kvtide.vllm._gdn import choice

    # vLLM's own tests put engines together by hand, with no config.
    if hasattr(engine, "vllm_config") and is_selected(engine.vllm_config.additional_config):
        # This changes the classes of the workers' Gated DeltaNet layers and model state.
        choice.choose_kernels(engine.vllm_config, executor)
    return executor


@contextmanager
def building_manager_with(factory: Callable[..., object]) -> Iterator[None]:
    """Makes vLLM's scheduler build its manager with `factory`, on this thread only."""
    from vllm.v1.core.sched import scheduler

    with _manager_lock:
        stock, thread = vars(scheduler)["KVCacheManager"], threading.get_ident()

        def build(**arguments: Any) -> object:
            return (factory if threading.get_ident() == thread else stock)(**arguments)

        with patched(scheduler, "KVCacheManager", build):
            yield


def hook_load_queue(queue: object, admission: Any) -> None:
    """Puts admission's choice at the head of vLLM's queue of the requests that may load KV."""
    wrap(queue, "peek_request", admission.peek_load)
    wrap(queue, "pop_request", admission.pop_load)


def _on_scheduler(engine: Any, scheduler: Any) -> object:
    if not _has_kvtide(scheduler):
        return scheduler
    from kvtide.vllm._in_force import log_features

    chosen = scheduler.vllm_config.additional_config
    scheduler.has_loop = hasattr(engine, "input_queue")
    if scheduler.admission is not None:
        wrap_all(engine, scheduler.admission.holding, "post_step")
    if (tier := scheduler.kv_cache_manager.host) is not None:
        _hook_host_tier(engine, tier, scheduler.has_loop)
    changes = _hook_weights(engine, scheduler)
    if _is_elastic(chosen):
        _hook_elastic_engine(engine, scheduler)
    if scheduler.options.disk is not None:
        _hook_disk(engine, scheduler)
    if tier is not None:
        # These come last, so that they refuse before any other hook has acted.
        for method in ("sleep", "discard"):
            wrap(engine.model_executor, method, tier.unless_copying)
    if scheduler.kv_cache_manager.needs_remaps:
        # A worker that ignored a remap would read freed blocks, so every one of them must agree.
        reasons = engine.model_executor.collective_rpc(hook_remaps, args=(chosen,))
        for reason in filter(None, reasons):
            scheduler.kv_cache_manager.disable_remaps(reason)
    features = log_features(scheduler, already_logged=scheduler.features)
    is_placed = any(feature.name == "placement" and feature.is_on for feature in features)
    notes = _hook_placed_rank(engine, scheduler, changes) if is_placed else None
    if scheduler.collect_stats and _exports_metrics(chosen):
        from kvtide.vllm._metrics import Reporter

        wrap_all(scheduler, Reporter(scheduler, notes), "make_stats")
        # Alerts and `kvtide status` must see what is on before any request has come.
        if hasattr(engine, "output_queue"):
            scheduler.send_stats(engine.output_queue)
    return scheduler


def _hook_host_tier(engine: Any, tier: Any, has_loop: bool) -> None:
    from kvtide.vllm._host.loop import Napping, StallPolls
    from kvtide.vllm._host.sleep import SleepHooks

    wrap_all(engine, SleepHooks(tier, engine.model_executor), "pause_scheduler", "_reset_caches")
    between_steps = StallPolls(tier, engine.input_queue) if has_loop else Napping(tier)
    wrap_all(engine, between_steps, "post_step")


def _hook_disk(engine: Any, scheduler: Any) -> None:
    from kvtide.vllm._disk.folder import WAIT_SECONDS, open_store
    from kvtide.vllm._disk.stop import StopHooks
    from kvtide.vllm._disk.tier import Disk
    from kvtide.vllm._learned import Learned

    manager, store = scheduler.kv_cache_manager, open_store(scheduler.vllm_config)
    read = functools.partial(store.read_record, timeout_s=WAIT_SECONDS)
    learned = Learned(scheduler, scheduler.options.disk_bytes, read, store.write_record)
    disk = manager.host.disk = Disk(scheduler, store, manager.identity.of, learned)
    stopping = StopHooks(engine, disk)
    wrap_all(scheduler, stopping, "shutdown")
    if scheduler.has_loop:
        wrap_all(engine, stopping, "_handle_shutdown")


def _hook_placed_rank(engine: Any, scheduler: Any, changes: Any) -> Any:
    from kvtide.vllm._placement.notes import Notes
    from kvtide.vllm._placement.reports import CALL, Reports

    manager = scheduler.kv_cache_manager
    reports, notes = Reports(scheduler, changes), Notes(manager)
    setattr(engine, CALL, reports.next_report)
    wrap_all(manager, reports, "reset_prefix_cache")
    wrap_all(changes, reports, "apply")
    wrap_all(scheduler, notes, "add_request")
    wrap_all(manager, notes, "record_prefix_cache_stats")
    return notes


def _hook_weights(engine: Any, scheduler: Any) -> Any:
    from kvtide.vllm._weights.calls import EngineHooks, ExecutorHooks

    executor, changes = engine.model_executor, hook_changes(scheduler, engine.reset_encoder_cache)
    has_reports = scheduler.lora_config is not None and all(executor.collective_rpc(hook_loads))
    on_executor = ExecutorHooks(changes, executor, has_reports)
    wrap_all(executor, on_executor, "add_lora", "remove_lora", "sleep")
    on_engine = EngineHooks(changes, on_executor)
    wrap_all(engine, on_engine, "collective_rpc", "pause_scheduler", "resume_scheduler", "sleep")
    if scheduler.options.disk is not None:
        _hook_identity(executor, scheduler, changes)
    return changes


def _hook_identity(executor: Any, scheduler: Any, changes: Any) -> None:
    from kvtide.vllm._identity.computation import Identity
    from kvtide.vllm._weights import loads

    executor.collective_rpc(loads.read_contents)
    identity = scheduler.kv_cache_manager.identity = Identity(scheduler, executor, changes)
    wrap_all(scheduler, identity, "schedule", "reset_prefix_cache", "set_pause_state")


def hook_changes(scheduler: Any, reset_encoder_cache: Callable[[], None]) -> Any:
    """The hooks for changes of weights that go into a scheduler and its connectors."""
    from kvtide.vllm._weights.changes import Changes

    changes = Changes(scheduler, reset_encoder_cache)
    if scheduler.lora_config is not None:
        wrap_all(scheduler, changes, "update_from_output", "_try_schedule_encoder_inputs")
    for reset in changes.resets:
        wrap_all(scheduler, reset, "schedule")
        wrap_all(reset.connector, reset, "get_num_new_matched_tokens")
    for hook in changes.without_reset:
        wrap_all(hook.connector, hook, "get_num_new_matched_tokens")
    return changes


def hook_loads(worker: Any) -> bool:
    """Makes a worker report the adapters that it loads, if it can. It runs in the worker."""
    from kvtide.vllm._weights import loads

    runner = getattr(worker, "model_runner", None)
    if runner is None or not loads.can_follow(runner):
        return False
    hooks = runner.kvtide_loads = loads.Loads(runner.lora_manager)
    wrap_all(runner.lora_manager, hooks, "_load_adapter")
    wrap_all(runner, hooks, "sample_tokens", "pool")
    return True


def _hook_elastic_engine(engine: Any, scheduler: Any) -> None:
    try:
        _start_elastic_engine(engine, scheduler)
    except BaseException:
        # The workers have their devices locked, and an engine's caller may live on.
        engine.model_executor.shutdown()
        raise


def _start_elastic_engine(engine: Any, scheduler: Any) -> None:
    from kvtide.vllm._elastic.auto_sleep import AutoSleep
    from kvtide.vllm._elastic.engine import start
    from kvtide.vllm._elastic.idle import IdleHooks
    from kvtide.vllm._elastic.sleep import SleepHooks

    executor, options = engine.model_executor, Options.of(scheduler.vllm_config.additional_config)
    sleeps_by_itself = options.sleep_after_s is not None
    workers, controller, member_ids = start(executor, scheduler, lends=sleeps_by_itself)
    sleeping = SleepHooks(executor, workers, controller, options)
    wrap_all(executor, sleeping, "sleep", "discard", "wake_up")
    wrap_all(scheduler, sleeping, "set_pause_state")
    wrap_all(engine, scheduler.turns, "post_step")
    auto_sleep = engine.kvtide_auto_sleep = None
    if sleeps_by_itself:
        auto_sleep = AutoSleep(engine, workers, controller, options, scheduler.has_loop)
        engine.kvtide_auto_sleep = auto_sleep
        wrap_all(engine, auto_sleep, "post_step", "is_sleeping", "is_scheduler_paused")
        wrap_all(engine, auto_sleep, "is_inference_ready")
        if controller.activity.is_asleep:
            auto_sleep.start_asleep(scheduler)
    if scheduler.has_loop:
        idling = IdleHooks(engine, controller, auto_sleep)
        idling.listen_for_nudges(member_ids)
        wrap_all(engine.input_queue, idling, "get")
        wrap_all(engine, idling, "execute_dummy_batch")
        if options.disk is not None:
            wrap_all(engine, idling, "post_step")
        if auto_sleep is not None:
            wrap_all(engine, auto_sleep, "check_health_generate", "_invoke_utility_method")
            wrap_all(engine, auto_sleep, "sleep", "_handle_shutdown")


def hook_remaps(worker: Any, additional_config: object) -> str | None:
    """Makes a worker apply remaps, or returns the reason why it cannot. It runs in the worker."""
    from kvtide.vllm._cache import remaps

    if (reason := remaps.why_not(worker, additional_config)) is None:
        runner = worker.model_runner
        wrap(runner, "update_requests", functools.partial(remaps.update_requests, runner))
    return reason


def _on_hasher(engine: Any, stock: Any) -> object:
    from kvtide.vllm._compat import can_run, features

    config, scheduler = engine.vllm_config, engine.scheduler
    if stock and _has_kvtide(scheduler) and can_run(features.HASHING, config.additional_config):
        from kvtide.vllm._hashing import hash_in_rust

        algorithm = config.cache_config.prefix_caching_hash_algo
        lookahead = scheduler.num_hash_lookahead_tokens
        return hash_in_rust(stock, algorithm, scheduler.hash_block_size, lookahead)
    return stock


def _on_sentinel(engine: Any, sentinel: object) -> object:
    if _has_kvtide(engine.scheduler):
        wrap_all(sentinel, engine.scheduler, "on_fault")
    return sentinel


def hook_front_end(config: Any) -> None:
    """Makes this process export kvtide's metrics and place its requests, where it can."""
    from kvtide.vllm._placement.settings import log_without_placement, why_no_placement

    if _exports_metrics(config.additional_config):
        _hook_loggers()
    if config.parallel_config.data_parallel_size > 1 and _asks_for_placement(config):
        if reason := why_no_placement(config):
            log_without_placement(reason)
        else:
            _hook_balancer()


@functools.cache
def _hook_balancer() -> None:
    from vllm.v1 import utils
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    from kvtide.vllm._placement import sharing
    from kvtide.vllm._placement.front_end import PlacingClient, can_place

    def on_config(client: Any, config: Any) -> object:
        if _asks_for_placement(config) and can_place(client, config):
            client.__class__ = PlacingClient
        return config

    stock_init: Callable[..., None] = utils.APIServerProcessManager.__init__

    @functools.wraps(stock_init)
    def spawn_servers(manager: Any, *args: Any, **kwargs: Any) -> None:
        with sharing.with_shared_file(utils.run_api_server_worker_proc) as run_server:
            stock_init(manager, *args, **{"target_server_fn": run_server} | kwargs)

    utils.APIServerProcessManager.__init__ = spawn_servers  # type: ignore[method-assign,assignment]
    on_assignment(DPLBAsyncMPClient, "vllm_config", on_config)


@functools.cache
def _hook_loggers() -> None:
    from vllm.v1.metrics.loggers import StatLoggerManager

    from kvtide.vllm._metrics import Exporter

    def on_loggers(manager: object, loggers: list[Any]) -> object:
        wrap_all(manager, Exporter(loggers), "record", "log")
        return loggers

    on_assignment(StatLoggerManager, "stat_loggers", on_loggers)


def _has_kvtide(scheduler: object) -> bool:
    from kvtide.vllm._cache.manager import CacheManager

    return isinstance(getattr(scheduler, "kv_cache_manager", None), CacheManager)


def _asks_for_placement(config: Any) -> bool:
    chosen = config.additional_config
    return is_selected(chosen) and Options.of(chosen).placement == "adaptive"


def _is_elastic(additional_config: object) -> bool:
    return is_selected(additional_config) and Options.of(additional_config).is_elastic


def _exports_metrics(additional_config: object) -> bool:
    from vllm import envs

    from kvtide.vllm._compat import can_run, features

    # vLLM's Rust front end would not know to take kvtide's figures out of the statistics.
    return (
        is_selected(additional_config)
        and can_run(features.METRICS, additional_config)
        and not envs.VLLM_USE_RUST_FRONTEND
    )
