"""A digest of a model as it is loaded: its modules' classes, and their tensors."""

import functools
import hashlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kvtide.vllm._identity.checksum import checksum

# The buffers that vLLM's models write as they run. None of them is saved with a checkpoint.
_SCRATCH = re.compile(
    r"(_buffer|counters?|counts|topk_indices|hidden_states|_ptrs|_amax\w*)$|^(residual|deepstack\w*"
    r"|per_layer_inputs|mrope_positions|draft_tokens|decode_requests|_prefetched_lookup)$"
)
# Kernels that repack a weight often keep it in a plain attribute, which torch does not list.
_REPACKED = re.compile(r"weight|scale|bias|precision_config")
_MAX_DEPTH = 4
# The code of these is named by their versions.
_VERSIONED = ("builtins", "kvtide", "torch", "transformers", "vllm")


class UnknownWeightsError(Exception):
    """Some of the weights cannot be read, so no digest could tell them from others."""


def digest_of(model: nn.Module) -> bytes:
    digest = hashlib.sha256()
    for path, module in model.named_modules():
        tensors = dict(_tensors_of(module))
        _require_readable(path, tensors)
        checksums = [(name, checksum(tensor)) for name, tensor in sorted(tensors.items())]
        # The name of a remote class's Python module has the model's path in it.
        digest.update(repr((path, type(module).__qualname__, checksums)).encode())
    classes = {base for module in model.modules() for base in type(module).__mro__}
    for source in sorted(set(map(_source_of, classes))):
        digest.update(source)
    return digest.digest()


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's own tensors, without its children's, its scratch and its KV cache."""
    values: dict[str, object] = dict(module._parameters)
    for name, buffer in module._buffers.items():
        if not (name in module._non_persistent_buffers_set and _SCRATCH.search(name)):
            values[name] = buffer
    method = getattr(module, "quant_method", None)
    for prefix, owner in (("", module), ("quant_method.", method)):
        for name, value in getattr(owner, "__dict__", {}).items():
            if _REPACKED.search(name) and not _SCRATCH.search(name):
                values[prefix + name] = value
    for name, value in values.items():
        yield from _tensors_in(name, value, _MAX_DEPTH)


def _tensors_in(name: str, value: object, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    parts: dict[object, object] = {}
    if is_traceable_wrapper_subclass(value):
        parts = {part: getattr(value, part) for part in value.__tensor_flatten__()[0]}
    elif isinstance(value, torch.Tensor):
        # One of vLLM's kinds of parameter is empty itself, and has its data in partitions.
        if not (parts := getattr(value, "partitions", {})):
            yield name, value.detach().as_subclass(torch.Tensor)
    elif isinstance(value, dict):
        parts = value
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif not callable(value):
        parts = getattr(value, "__dict__", {})
    for key, part in parts.items() if depth else ():
        yield from _tensors_in(f"{name}.{key}", part, depth - 1)


def _require_readable(path: str, tensors: dict[str, torch.Tensor]) -> None:
    has_matrix = any(tensor.dim() > 1 and tensor.numel() for tensor in tensors.values())
    for name, tensor in tensors.items():
        if tensor.is_meta and tensor.numel():
            raise UnknownWeightsError(f"{path}.{name} is not loaded")
        if name.endswith("weight") and not (tensor.numel() or has_matrix):
            raise UnknownWeightsError(f"a kernel keeps {path}.{name} where it cannot be read")


@functools.cache
def _source_of(cls: type) -> bytes:
    """A digest of the file that defines a class of a plugin, or of a model's remote code.

    It is read once, since a later edit of the file does not change the class.
    """
    if cls.__module__.partition(".")[0] in _VERSIONED:
        return b""
    file = getattr(inspect.getmodule(cls), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).digest() if file else b""
