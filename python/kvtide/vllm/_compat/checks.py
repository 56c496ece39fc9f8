"""Compares a vLLM with the snapshot of a supported release, one feature at a time."""

import ast
import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FunctionType
from typing import NamedTuple, Self

from kvtide.vllm._compat import source
from kvtide.vllm._compat.features import Feature
from kvtide.vllm._compat.source import Function, Source

SNAPSHOTS = Path(__file__).with_name("snapshots")


class Mismatch(NamedTuple):
    text: str
    is_in_logic: bool = False
    """Whether only a function's body differs. `allow_untested_vllm` accepts that."""


@dataclass(frozen=True)
class Snapshot:
    """What one release has under the names that the features list."""

    absent: list[str]
    """The listed names that only another supported release has."""
    parameters: dict[str, str]
    fingerprints: dict[str, str]
    manager_members: list[str]
    """The members of `KVCacheManager` that the scheduler and the engine use."""

    @classmethod
    def take(cls, vllm: Source, features: Iterable[Feature]) -> Self:
        absent, members = set[str](), set[str]()
        parameters, fingerprints = dict[str, str](), dict[str, str]()
        for feature in features:
            for name in feature.all_names:
                if (node := vllm.find(name)) is None:
                    absent.add(name)
                elif isinstance(node, Function) and name in (*feature.names, *feature.replaces):
                    parameters[name] = " ".join(source.parameters(node))
            for name in feature.repeats:
                fingerprints |= _fingerprints(vllm, name)
            for module in filter(None, map(vllm.find, feature.manager_callers)):
                members |= source.members_used(module, "kv_cache_manager")
        return cls(sorted(absent), parameters, fingerprints, sorted(members))

    @classmethod
    def load(cls, release: str) -> Self:
        return cls(**json.loads((SNAPSHOTS / f"{release}.json").read_bytes()))

    def save(self, release: str) -> None:
        text = json.dumps(asdict(self), indent=1, sort_keys=True)
        (SNAPSHOTS / f"{release}.json").write_text(text + "\n")


def in_source(vllm: Source, feature: Feature, expected: Snapshot) -> Iterator[Mismatch]:
    """How a vLLM's files differ from a release's, where this feature relies on them."""
    for name in sorted(_imports(feature) - set(feature.all_names)):
        if vllm.find(name) is None:
            yield Mismatch(f"{name} is missing")
    found = Snapshot.take(vllm, [feature])
    for name in feature.all_names:
        if name in found.absent and name not in expected.absent:
            yield Mismatch(f"{name} is missing")
        elif name in expected.absent and name not in found.absent:
            yield Mismatch(f"{name} is new")
        elif isinstance(node := vllm.find(name), Function):
            parameters, used = source.parameters(node), source.names_used(node)
            yield from _in_function(name, parameters, used, feature, expected)
    for member in sorted(set(found.manager_members) - set(expected.manager_members)):
        yield Mismatch(f"the scheduler uses KVCacheManager.{member}, which is new")
    for name in sorted(found.fingerprints.keys() | _repeated(feature, expected)):
        is_gone = any(_is_within(name, it) for it in found.absent)
        if not is_gone and found.fingerprints.get(name) != expected.fingerprints.get(name):
            yield Mismatch(f"{name} has changed", is_in_logic=True)


def in_process(feature: Feature, expected: Snapshot) -> Iterator[Mismatch]:
    """How the functions that other plugins have put in place of vLLM's differ from a release's."""
    repeated = _repeated(feature, expected)
    for name in sorted({*feature.all_names, *repeated}):
        module, _, path = name.partition(":")
        if module not in sys.modules:
            continue
        found = _attribute(sys.modules[module], path)
        if found is None and name in expected.parameters:
            yield Mismatch(f"{name} is missing")
        if (function := _as_replacement(found)) is None:
            continue
        declared = inspect.signature(function).parameters.values()
        parameters = [_spell(parameter) for parameter in declared]
        used = set(function.__code__.co_names)
        yield from _in_function(name, parameters, used, feature, expected)
        if name in repeated:
            yield Mismatch(f"{name} is replaced by {function.__module__}", is_in_logic=True)


def _in_function(
    name: str, parameters: list[str], used: set[str], feature: Feature, expected: Snapshot
) -> Iterator[Mismatch]:
    wanted = expected.parameters.get(name, "").split()
    if name in feature.names:
        # A caller does not mind a new last parameter that it may leave out.
        while len(parameters) > len(wanted) and parameters[-1].endswith("="):
            parameters = parameters[:-1]
    is_called = name in expected.parameters and name in (*feature.names, *feature.replaces)
    if is_called and parameters != wanted:
        yield Mismatch(f"{name} takes ({' '.join(parameters)}), not ({' '.join(wanted)})")
    if unused := [it for it in feature.uses.get(name, "").split() if it not in used]:
        yield Mismatch(f"{name} no longer uses {', '.join(unused)}")


def _fingerprints(vllm: Source, name: str) -> dict[str, str]:
    """A class has a fingerprint for each of its methods, so that a report can name the method."""
    match vllm.find(name):
        case None:
            return {}
        case ast.ClassDef(body=body):
            methods = (it for it in body if isinstance(it, Function))
            return {f"{name}.{it.name}": source.fingerprint(it) for it in methods}
        case node:
            return {name: source.fingerprint(node)}


def _repeated(feature: Feature, expected: Snapshot) -> set[str]:
    names = expected.fingerprints
    return {name for name in names if any(_is_within(name, it) for it in feature.repeats)}


def _is_within(name: str, owner: str) -> bool:
    return name == owner or name.startswith(f"{owner}.")


def _imports(feature: Feature) -> set[str]:
    """The names that a feature's own modules import from vLLM."""
    names = set()
    for file in feature.files():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "vllm":
                names |= {f"{node.module}:{alias.name}" for alias in node.names}
    return names


def _attribute(owner: object, path: str) -> object:
    for part in path.split("."):
        owner = inspect.getattr_static(owner, part, None)
    return owner


def _as_replacement(found: object) -> FunctionType | None:
    """The object's function, if that is not vLLM's own. A wrapper of vLLM's does not count."""
    # A static method or a class method holds its function as a wrapper does.
    function = inspect.unwrap(found) if hasattr(found, "__wrapped__") else found  # type: ignore[arg-type]
    if not inspect.isfunction(function):
        return None
    is_stock = (function.__module__ or "vllm").split(".")[0] in ("vllm", "kvtide")
    return None if is_stock else function


def _spell(parameter: inspect.Parameter) -> str:
    """A live parameter as `source.parameters` spells it."""
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")  # type: ignore[call-overload]
    is_optional = stars or parameter.default is not parameter.empty
    return f"{stars}{parameter.name}{'=' if is_optional else ''}"
