"""Reads definitions from vLLM's source without importing it, so that a wheel can be checked too.

A name has the form `module:Class.member`, as in `vllm.v1.request:Request.num_tokens`.
"""

import ast
import hashlib
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from importlib.util import resolve_name
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Module(NamedTuple):
    name: str
    package: str
    tree: ast.Module


class _Definition(NamedTuple):
    module: _Module
    node: ast.AST


class Source:
    """The `vllm` folder of an installation or of a wheel."""

    def __init__(self, folder: Traversable) -> None:
        self._folder = folder
        self._modules: dict[str, _Module | None] = {}

    def find(self, name: str) -> ast.AST | None:
        """The statement that defines a name, after following imports and base classes."""
        module, _, path = name.partition(":")
        found = self._follow(self._open(module), path.split(".") if path else [])
        return found and found.node

    def _open(self, name: str) -> _Definition | None:
        if name not in self._modules:
            self._modules[name] = self._parse(name)
        module = self._modules[name]
        return module and _Definition(module, module.tree)

    def _parse(self, name: str) -> _Module | None:
        top, *path = name.split(".")
        if top != "vllm":
            return None
        if (file := self._folder.joinpath(*path, "__init__.py")).is_file():
            return _Module(name, name, ast.parse(file.read_bytes()))
        if (file := self._folder.joinpath("/".join(path) + ".py")).is_file():
            return _Module(name, name.rpartition(".")[0], ast.parse(file.read_bytes()))
        return None

    def _follow(self, owner: _Definition | None, path: list[str]) -> _Definition | None:
        for name in path:
            if owner is None:
                break
            if isinstance(owner.node, ast.Module):
                owner = self._global(owner.module, name)
            elif isinstance(owner.node, ast.ClassDef):
                owner = self._member(owner.module, owner.node, name)
            else:
                return None
        return owner

    def _global(self, module: _Module, name: str) -> _Definition | None:
        if node := _last_binding(module.tree, name):
            return _Definition(module, node)
        for statement in _statements(module.tree):
            if not isinstance(statement, ast.ImportFrom):
                continue
            origin = resolve_name("." * statement.level + (statement.module or ""), module.package)
            for alias in statement.names:
                if origin == module.name or (alias.asname or alias.name) not in (name, "*"):
                    continue
                wanted = name if alias.name == "*" else alias.name
                if found := self._follow(self._open(origin), [wanted]):
                    return found
        return self._open(f"{module.name}.{name}")

    def _member(self, module: _Module, owner: ast.ClassDef, name: str) -> _Definition | None:
        if node := _last_binding(owner, name) or _assignment_to_self(owner, name):
            return _Definition(module, node)
        for base in owner.bases:
            path = ast.unparse(base.value if isinstance(base, ast.Subscript) else base).split(".")
            if found := self._follow(_Definition(module, module.tree), [*path, name]):
                return found
        return None


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """The statements of a module or a class, with those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
            if not isinstance(child, Function | ast.ClassDef):
                yield from _statements(child)


def _last_binding(scope: ast.AST, name: str) -> ast.AST | None:
    """The last statement that binds a name, since overloads come before their function."""
    found: ast.AST | None = None
    for node in _statements(scope):
        match node:
            case ast.FunctionDef(name=bound) | ast.AsyncFunctionDef(name=bound) if bound == name:
                found = node
            case ast.ClassDef(name=bound) if bound == name:
                found = node
            case ast.AnnAssign(target=ast.Name(id=bound)) if bound == name:
                found = node
            case ast.Assign(targets=targets) if any(name in names_used(it) for it in targets):
                found = node
    return found


def _assignment_to_self(owner: ast.ClassDef, name: str) -> ast.AST | None:
    for node in ast.walk(owner):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()) if node.attr == name:
                return node
    return None


def parameters(function: Function) -> list[str]:
    """A function's parameters in order. One that a caller may leave out ends with `=`."""
    it = function.args
    positional = [argument.arg for argument in it.posonlyargs + it.args]
    num_required = len(positional) - len(it.defaults)
    keywords = zip(it.kwonlyargs, it.kw_defaults, strict=True)
    return [
        *positional[:num_required],
        *(f"{name}=" for name in positional[num_required:]),
        *([f"*{it.vararg.arg}="] if it.vararg else []),
        *(argument.arg + ("=" if default else "") for argument, default in keywords),
        *([f"**{it.kwarg.arg}="] if it.kwarg else []),
    ]


def names_used(code: ast.AST) -> set[str]:
    """The variables, attributes and imported names that some code mentions."""
    used = set()
    for node in ast.walk(code):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                used.add(name)
    return used


def members_used(code: ast.AST, variable: str) -> set[str]:
    """The attributes that some code takes from a variable or an attribute of this name."""
    used = set()
    for node in ast.walk(code):
        match node:
            case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner)):
                used |= {node.attr} if owner == variable else set()
    return used


def fingerprint(code: ast.AST) -> str:
    """A hash of what some code does. Layout, comments, docstrings and annotations do not count."""
    return hashlib.sha256(ascii(_essence(code)).encode()).hexdigest()[:12]


# `ast.dump` would do, but its text differs between versions of Python, as do f-strings' trees.
def _essence(node: object) -> object:
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return None
        case ast.Constant(value=value):
            return ascii(value)
        case ast.JoinedStr(values=parts):
            return [_essence(it.value) for it in parts if isinstance(it, ast.FormattedValue)]
        case ast.AST():
            fields = ast.iter_fields(node)
            kept = ((k, _essence(it)) for k, it in fields if k not in ("annotation", "returns"))
            return type(node).__name__, [(key, it) for key, it in kept if it]
        case list():
            return [it for it in map(_essence, node) if it]
    return node
