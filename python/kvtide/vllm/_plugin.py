"""The `vllm.general_plugins` entry point. It runs in every vLLM process, so it stays light."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kvtide.vllm import _install
from kvtide.vllm._options import (
    BACKEND_KEY,
    BACKENDS,
    INTERVAL_KEY,
    OPTIONS_KEY,
    Options,
    has_host_tier,
    is_selected,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_INTERVAL_FLAG = "--prefix-cache-retention-interval"


def register() -> None:
    _install.hook_config(_add_flags, _carry_flags, _add_connector, _apply_choice)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("KVCacheBackend", "The KV cache backend, added by kvtide.")
    group.add_argument(
        "--kv-cache-backend",
        action=_StoreAndCarry,
        choices=BACKENDS,
        help="What manages the KV cache: vLLM's own manager, or kvtide.",
    )
    group.add_argument(
        "--kv-cache-backend-config",
        action=_StoreAndCarry,
        type=_checked_options,
        metavar="JSON",
        help=f"kvtide's options. The defaults are '{Options()}'.",
    )
    # A later --additional-config would overwrite what the flags have put there.
    for flag in ("--additional-config", _INTERVAL_FLAG):
        if stock := parser._option_string_actions.get(flag):
            stock.__class__ = _StoreAndCarry


class _StoreAndCarry(argparse.Action):
    """Carries the choice as it is parsed, since a program can read the result in any way.

    Even `EngineArgs.from_cli_args(make_parser().parse_args())` bypasses the hook on that method:
    Python looks the method up before the parser loads the plugin.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, values)
        if _INTERVAL_FLAG in self.option_strings:
            setattr(namespace, INTERVAL_KEY, True)
        try:
            _carry_flags(namespace)
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def _checked_options(text: str) -> str:
    try:
        Options.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _carry_flags(args: argparse.Namespace) -> None:
    """Copies the flags into `additional_config`, which reaches the engine and its workers.

    `from_cli_args` calls this too, for a namespace that a program has built or changed itself.
    """
    flags = {key: getattr(args, key, None) for key in (BACKEND_KEY, OPTIONS_KEY)}
    if given := {key: value for key, value in flags.items() if value is not None}:
        others = getattr(args, "additional_config", None) or {}
        if not isinstance(others, Mapping):
            raise ValueError(f"kvtide needs --additional-config to be a JSON object: {others!r}")
        args.additional_config = {**others, **given}
    chosen = getattr(args, "additional_config", None)
    has_chosen = isinstance(chosen, Mapping) and chosen.get(BACKEND_KEY) == "kvtide"
    if has_chosen and hasattr(args, INTERVAL_KEY):
        args.additional_config = {**args.additional_config, INTERVAL_KEY: True}


def _add_connector(config: "VllmConfig") -> None:
    """Adds the host tier's connector, early enough for vLLM to fit the rest of the config to it."""
    has_had_choice = type(config.scheduler_config).__module__ == "kvtide.vllm._selection"
    if is_selected(config.additional_config) or has_had_choice:
        from kvtide.vllm._compat import features, require, require_backend_names

        require_backend_names()
        from kvtide.vllm._host.config import apply

        apply(config)
        if has_host_tier(chosen := config.additional_config):
            require(features.HOST, chosen)


def _apply_choice(config: "VllmConfig") -> None:
    if is_selected(config.additional_config):
        from kvtide.vllm._compat import require_features

        require_features(config)
        from kvtide.vllm._selection import select_kvtide

        select_kvtide(config)
    elif type(config.scheduler_config).__module__ == "kvtide.vllm._selection":
        # This config was copied from one that chose kvtide.
        from kvtide.vllm._selection import select_stock

        select_stock(config)
