"""The version policy: whether the installed vLLM can run each of kvtide's features.

`features` lists what each feature relies on, and `snapshots/` records what the supported releases
have there. A patch release or a fork of one of those is accepted where it matches its snapshot. Any
other version is refused. With `allow_untested_vllm`, any version is accepted where its names match
a snapshot, whatever the functions behind them do.

`releases` has the code that differs between releases. It tells them apart by what they have, since
an untested vLLM can carry any version number.
"""

import functools
import importlib
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide.vllm._compat import checks
from kvtide.vllm._compat.checks import SNAPSHOTS, Mismatch, Snapshot
from kvtide.vllm._compat.features import BACKEND, CONNECTORS, ELASTIC, EVENTS, HOST, Feature
from kvtide.vllm._compat.source import Source
from kvtide.vllm._options import Options

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MOST_MISMATCHES_SHOWN = 12

# vLLM shows only the loggers under its own name.
_warn_once = functools.cache(logging.getLogger("vllm.kvtide").warning)


def release_of(version: str) -> str | None:
    """The minor release that a version belongs to: 0.35 for 0.35.1+cu130."""
    match = re.match(r"\d+\.\d+(?=\.\d)", version)
    return match and match[0]


RELEASES = sorted(
    (file.stem for file in SNAPSHOTS.glob("*.json")),
    key=lambda release: [int(number) for number in release.split(".")],
)
SUPPORTED = " and ".join(RELEASES)


def install_command() -> str:
    return f"pip install 'vllm=={RELEASES[-1]}.0'"


def require_features(config: "VllmConfig") -> None:
    """Refuses a vLLM that cannot run the backend, or a feature that the user has turned on."""
    chosen = config.additional_config
    _require_backend(chosen)
    if config.kv_transfer_config is not None or config.aux_output_config.enabled:
        require(CONNECTORS, chosen)
    if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
        require(EVENTS, chosen)
    if Options.of(chosen).is_elastic:
        require(ELASTIC, chosen)
    if Options.of(chosen).host is not None:
        require(HOST, chosen)


def _require_backend(additional_config: object) -> None:
    """Refuses a vLLM on which kvtide cannot run at all."""
    version = installed_version()
    if release_of(version) in RELEASES or _allows_untested(additional_config):
        require(BACKEND, additional_config)
        return
    release = _nearest_release()
    found = _mismatches(BACKEND, release)
    message = (
        f"kvtide supports vLLM {SUPPORTED}, but {version} is installed. Run "
        f"`{install_command()}`, or run without `--kv-cache-backend kvtide`."
    )
    if found:
        message += f" It differs from {release} where kvtide relies on it: {_list(found)}."
    raise ValueError(message + _override(found))


def require_backend_names() -> None:
    """Refuses a vLLM under which kvtide's scheduler could not even be imported."""
    if mismatches(BACKEND) and mismatches(BACKEND, allows_untested=True):
        _require_backend(None)


def require(feature: Feature, additional_config: object) -> None:
    """Refuses a feature that the user asked for, if this vLLM cannot run it."""
    if found := mismatches(feature, _allows_untested(additional_config)):
        raise ValueError(
            f"kvtide cannot run {feature.title}: {_explain(found)}. Run `{install_command()}`, "
            "remove the plugin that changes vLLM, or run without `--kv-cache-backend kvtide`."
            f"{_override(found)}"
        )


def can_run(feature: Feature, additional_config: object) -> bool:
    """Whether this vLLM can run a feature that is on by default. If not, the log says why."""
    if reason := why_not(feature, additional_config):
        _warn_once(f"kvtide runs without {feature.title}: {reason}.")
    return reason is None


def why_not(feature: Feature, additional_config: object) -> str | None:
    """The reason why this vLLM cannot run a feature, if there is one."""
    found = mismatches(feature, _allows_untested(additional_config))
    return _explain(found) if found else None


def mismatches(feature: Feature, allows_untested: bool = False) -> list[Mismatch]:
    """The differences that keep a feature from running on the installed vLLM."""
    release = release_of(installed_version())
    if allows_untested or release not in RELEASES:
        release = _nearest_release()
    found = _mismatches(feature, release)
    return [it for it in found if not (allows_untested and it.is_in_logic)]


def installed_version() -> str:
    # This raises an ImportError that names vLLM if there is none.
    version: str = importlib.import_module("vllm").__version__
    return version


def installed_source() -> Source:
    return Source(Path(importlib.import_module("vllm").__file__ or "").parent)


def nearest_release(vllm: Source) -> str:
    """The supported release from which a vLLM differs least. Of equals, it is the latest."""

    def distance(release: str) -> int:
        return len(list(checks.in_source(vllm, BACKEND, Snapshot.load(release))))

    return min(reversed(RELEASES), key=distance)


def _allows_untested(additional_config: object) -> bool:
    return Options.of(additional_config).allow_untested_vllm


@functools.cache
def _nearest_release() -> str:
    return nearest_release(installed_source())


def _mismatches(feature: Feature, release: str) -> list[Mismatch]:
    # The files are read once. Another plugin can replace a function at any time.
    found = [*_in_source(feature, release), *checks.in_process(feature, _snapshot(release))]
    return list(dict.fromkeys(found))


@functools.cache
def _in_source(feature: Feature, release: str) -> Sequence[Mismatch]:
    return tuple(checks.in_source(installed_source(), feature, _snapshot(release)))


_snapshot = functools.cache(Snapshot.load)


def _explain(found: Sequence[Mismatch]) -> str:
    return f"this vLLM differs from the releases that kvtide supports, in that {_list(found)}"


def _list(found: Sequence[Mismatch]) -> str:
    texts = [it.text for it in sorted(found, key=lambda it: it.is_in_logic)]
    if (num_more := len(texts) - _MOST_MISMATCHES_SHOWN) > 0:
        texts[_MOST_MISMATCHES_SHOWN:] = [f"and {num_more} more"]
    return "; ".join(texts)


def _override(found: Iterable[Mismatch]) -> str:
    """The sentence that offers `allow_untested_vllm`, if that option would help."""
    if not all(it.is_in_logic for it in found):
        return ""
    return (
        ' To try this vLLM anyway, set "allow_untested_vllm" to true in '
        "--kv-cache-backend-config, and check the answers with `kvtide verify`."
    )
