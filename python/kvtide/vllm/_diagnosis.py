"""The checks behind `kvtide doctor`. vLLM may be absent or broken, so they import it late."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from kvtide import __version__
from kvtide.vllm import _compat, _cpu, _install
from kvtide.vllm._compat.features import BACKEND, FEATURES

_REINSTALL_VLLM = f"Run `{_compat.install_command()} --force-reinstall`."


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    remedy: str | None = None
    """The advice to print, if this finding is a problem."""


def diagnose() -> Iterator[Finding]:
    yield Finding("kvtide", f"{__version__} on Python {platform.python_version()}")
    yield (vllm := _check_vllm())
    if vllm.remedy:
        return
    for subject, check in (
        ("device", _check_device),
        ("plugin", _check_plugin),
        ("features", _check_features),
    ):
        try:
            yield Finding(subject, *check())
        except Exception as error:
            yield Finding(subject, f"vLLM raised {error!r}", _REINSTALL_VLLM)


def _check_vllm() -> Finding:
    try:
        import vllm
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "vllm":
            return Finding("vLLM", "not installed", f"Run `{_compat.install_command()}`.")
        return Finding("vLLM", f"importing it raised {error!r}", _REINSTALL_VLLM)
    if _compat.release_of(vllm.__version__) not in _compat.RELEASES:
        detail = f"{vllm.__version__}, but kvtide supports {_compat.SUPPORTED}"
        remedy = f"Run `{_compat.install_command()}`."
        if not _compat.mismatches(BACKEND, allows_untested=True):
            remedy += ' Or set "allow_untested_vllm", and run `kvtide verify` with it.'
        return Finding("vLLM", detail, remedy)
    return Finding("vLLM", f"{vllm.__version__} with {_version('torch')} and {_version('triton')}")


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


# Each check below returns its finding's detail and remedy.


def _check_device() -> tuple[str, str | None]:
    from vllm.platforms import current_platform as device

    if type(device).__module__.startswith(_cpu.__name__):
        return "the CPU, by KVTIDE_CPU=1: fit for trying kvtide, too slow to serve", None
    if _cpu.is_requested():
        remedy = _remedy_if_excluded("kvtide_cpu") or "Unset VLLM_TARGET_DEVICE."
        return "KVTIDE_CPU is set, but vLLM did not load kvtide's CPU platform", remedy
    if device.is_unspecified() or (device.is_cuda_alike() and not device.device_count()):
        remedy = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or set KVTIDE_CPU=1 to try the CPU."
        return "vLLM finds no GPU", remedy
    if device.is_cuda_alike():
        gibibytes = device.get_device_total_memory() / 2**30
        return f"{device.device_count()} x {device.get_device_name()}, {gibibytes:.0f} GiB", None
    return f"vLLM's {device.device_type} platform", None


def _check_plugin() -> tuple[str, str | None]:
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # type: ignore[no-untyped-call]
    # Building vLLM's parser to look for the flag would need a device.
    if _install.has_hooked_config():
        return "loads, and adds --kv-cache-backend", None
    remedy = _remedy_if_excluded("kvtide") or "Reinstall kvtide in the environment that has vLLM."
    return "vLLM does not load it", remedy


def _check_features() -> tuple[str, str | None]:
    remedy = f"{_REINSTALL_VLLM} Or remove the plugin that changes it."
    if reason := _compat.why_not(BACKEND, None):
        return f"kvtide cannot run: {reason}", remedy
    reasons = ((feature.title, _compat.why_not(feature, None)) for feature in FEATURES)
    if lost := [f"{title}: {reason}" for title, reason in reasons if reason]:
        return f"kvtide can run, but not {'. Nor '.join(lost)}", remedy
    return "this vLLM has all that they rely on", None


def _remedy_if_excluded(plugin: str) -> str | None:
    from vllm import envs

    if envs.VLLM_PLUGINS is None or plugin in envs.VLLM_PLUGINS:
        return None
    return f"Add {plugin} to VLLM_PLUGINS, or unset it."
