"""From the user's flags to the arguments of one of the engines."""

import json
import tempfile
from dataclasses import asdict
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvtide.verify._messages import NUM_CANDIDATES, Job
from kvtide.vllm._options import BACKEND_KEY, OPTIONS_KEY, Options

_SHARING_OPTIONS = ("pool", "budget", "min", "max", "sleep_after_s")
# No row opens the user's folder: it would hit an earlier run's blocks, and evict a server's.
_DISK_OPTIONS = ("disk", "disk_path", "disk_write_rate")
# The default contexts leave room for a row's five blocks. A longer one only raises an elastic
# engine's `min`, which its row has to outgrow.
_CPU_LENGTH, _LENGTH = 160, 8192
_TINY_CPU_BYTES, _TINY_GPU_BYTES = 64 << 20, 6 << 30


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"vLLM's engine flags: {message}")


def engine_arguments(job: Job) -> tuple[AsyncEngineArgs, dict[str, Any]]:
    """Also returns the options that the user gave kvtide."""
    parser = AsyncEngineArgs.add_cli_args(_Parser(add_help=False))  # type: ignore[no-untyped-call]
    parsed = parser.parse_args([f"--model={job.model.path}", *job.flags])
    if parsed.model != job.model.path:
        raise ValueError("Give the model before the `--`, and not as --model.")
    arguments: AsyncEngineArgs = AsyncEngineArgs.from_cli_args(parsed)
    _require_one_local_engine(arguments)
    given = _choose_backend(arguments, job)
    arguments.enable_sleep_mode |= "sleep_after_s" in (job.setup.options or {})
    # The prompts are token ids, and the rows read logprobs and the drafts' statistics.
    arguments.skip_tokenizer_init, arguments.disable_log_stats = True, False
    arguments.logprobs_mode, arguments.max_logprobs = "raw_logprobs", NUM_CANDIDATES
    if job.model.tiny:
        _size_tiny_model(arguments, job.setup.drafts)
    if arguments.max_model_len is None:
        model = arguments.create_model_config()
        is_short = current_platform.is_cpu() and not model.is_hybrid
        arguments.max_model_len = min(model.max_model_len, _CPU_LENGTH if is_short else _LENGTH)
    return arguments, given


def _require_one_local_engine(arguments: AsyncEngineArgs) -> None:
    """Refuses workers started elsewhere: they would miss the private ledger, and outlive us."""
    if arguments.data_parallel_size > 1:
        raise ValueError("verify runs one replica. Drop --data-parallel-size.")
    if arguments.nnodes > 1 or arguments.distributed_executor_backend not in (None, "uni", "mp"):
        raise ValueError(
            "verify starts its own workers on this machine. Drop --nnodes and "
            "--distributed-executor-backend."
        )


def _choose_backend(arguments: AsyncEngineArgs, job: Job) -> dict[str, Any]:
    """Overrides the user's options with a setup's, or chooses stock. Returns the user's."""
    rest = dict(arguments.additional_config or {})
    parsed = Options.parse(rest.pop(OPTIONS_KEY, None))
    given = {key: it for key, it in asdict(parsed).items() if it != getattr(Options(), key)}
    rest.pop(BACKEND_KEY, None)
    if (own := job.setup.options) is not None:
        dropped = _DISK_OPTIONS + (_SHARING_OPTIONS if own.get("memory") == "fixed" else ())
        options = {key: it for key, it in given.items() if key not in dropped} | own
        if "host" in given:
            # A model with very large blocks may need more than the row's own size.
            options["host"] = given["host"]
        if "disk" in own:
            options["disk_path"] = tempfile.mkdtemp(prefix="disk-tier-", dir=job.folder)
        rest |= {BACKEND_KEY: "kvtide", OPTIONS_KEY: json.dumps(options)}
    arguments.additional_config = rest
    return given


def _size_tiny_model(arguments: AsyncEngineArgs, drafts: bool) -> None:
    """A tiny model would otherwise get millions of blocks, and graphs for hundreds of requests."""
    is_cpu = current_platform.is_cpu()
    arguments.max_num_seqs = arguments.max_num_seqs or 8
    arguments.max_num_batched_tokens = arguments.max_num_batched_tokens or (256 if is_cpu else 2048)
    if is_cpu and arguments.max_model_len is None:
        arguments.max_model_len = _CPU_LENGTH
    if arguments.kv_cache_memory_bytes is None and arguments.gpu_memory_utilization is None:
        if is_cpu:
            arguments.kv_cache_memory_bytes = _TINY_CPU_BYTES
        else:
            share = _TINY_GPU_BYTES / current_platform.get_device_total_memory()
            arguments.gpu_memory_utilization = min(share, 0.8)
    if drafts and arguments.speculative_config is None:
        arguments.speculative_config = {"method": "mtp", "num_speculative_tokens": 3}
