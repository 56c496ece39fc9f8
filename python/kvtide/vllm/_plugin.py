"""The `vllm.general_plugins` entry point. It runs in every vLLM process, so it stays light."""

import argparse
from typing import TYPE_CHECKING

from kvtide.vllm import _patches
from kvtide.vllm._options import BACKEND_KEY, BACKENDS, OPTIONS_KEY, Options, is_selected

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def register() -> None:
    _patches.install_flag(add_flags=_add_flags, on_flags=_carry_flags, on_config=_apply_choice)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("KVCacheBackend", "The KV cache backend, added by kvtide.")
    group.add_argument(
        "--kv-cache-backend",
        choices=BACKENDS,
        help="What manages the KV cache: vLLM's own manager, or kvtide.",
    )
    group.add_argument(
        "--kv-cache-backend-config",
        type=_checked_options,
        metavar="JSON",
        help=f"kvtide's options. The defaults are '{Options()}'.",
    )


def _checked_options(text: str) -> str:
    try:
        Options.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _carry_flags(args: argparse.Namespace) -> None:
    """Move the flags into `additional_config`, which reaches the engine and its workers."""
    flags = {key: getattr(args, key, None) for key in (BACKEND_KEY, OPTIONS_KEY)}
    if given := {key: value for key, value in flags.items() if value is not None}:
        args.additional_config = {**(getattr(args, "additional_config", None) or {}), **given}


def _apply_choice(config: "VllmConfig") -> None:
    if is_selected(config.additional_config):
        from kvtide.vllm._seams import require_seams

        require_seams()
        from kvtide.vllm._selection import select_kvtide

        select_kvtide(config)
    elif type(config.scheduler_config).__module__ == "kvtide.vllm._selection":
        # It was copied from a config that chose kvtide.
        from kvtide.vllm._selection import select_stock

        select_stock(config)
