"""Describes state in a digest that is the same in every process that holds the same state."""

import hashlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .cells import MAX_COMPARED_ITEMS, PLAIN, bytes_of, is_dense
from .walker import Place

_SAMPLED_VALUES = 64


def digest_of(places: Iterable[Place], reads_all_values: bool = False) -> str:
    """Digests a walk. Without `reads_all_values`, a large tensor gives only a few of its values."""
    digest = hashlib.sha256()
    first_paths: dict[int, str] = {}
    for place in places:
        digest.update(f";{place.path}:{type(place.value).__name__}=".encode(errors="replace"))
        if place.is_repeat and _has_identity(place.value):
            digest.update(first_paths[id(place.value)].encode(errors="replace"))
            continue
        first_paths[id(place.value)] = place.path
        for part in _describe(place.value, reads_all_values):
            digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()[:32]


def _has_identity(value: Any) -> bool:
    """Tells whether a value can be known by its id.

    Code is known by its name. A bound method is a new object each time that it is looked up.
    """
    return not issubclass(type(value), types.MethodType | types.BuiltinFunctionType | types.ModuleType | type)


def _describe(value: Any, reads_all_values: bool) -> Iterator[Any]:
    """Yields what a value is, apart from its members."""
    cls = type(value)
    if issubclass(cls, PLAIN) or cls in (range, slice, bytearray):
        yield repr(value)
    elif issubclass(cls, torch.Tensor):
        yield from _describe_tensor(value, reads_all_values)
    elif issubclass(cls, np.ndarray):
        yield f"{value.dtype}{value.shape}"
        yield repr(value.size) if value.dtype == object else value.tobytes()
    elif cls is types.FunctionType:
        yield f"{value.__module__}.{value.__qualname__}"
        if "<" in value.__qualname__:  # Nothing but its code tells one lambda from another.
            yield from describe_code(value.__code__)
    elif issubclass(cls, type):
        yield f"{value.__module__}.{value.__qualname__}"
    elif cls in (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType):
        yield value.__qualname__
    elif issubclass(cls, types.ModuleType | np.ufunc):
        yield str(getattr(value, "__name__", ""))
    elif issubclass(cls, dict | list | tuple | set | frozenset):
        yield str(len(value))


def describe_code(code: types.CodeType) -> Iterator[Any]:
    """Yields what a function does, without its file and its line numbers."""
    yield from (code.co_code, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from describe_code(constant)
        else:
            yield repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _describe_tensor(tensor: torch.Tensor, reads_all_values: bool) -> Iterator[Any]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return
    yield f"{tensor.dtype}{list(tensor.shape)}"
    if reads_all_values:
        yield str(tensor.device)
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    if is_dense(tensor):
        flat = tensor.detach().reshape(-1)
        if len(flat) > MAX_COMPARED_ITEMS and not reads_all_values:
            flat = flat[:: len(flat) // _SAMPLED_VALUES]
        yield bytes_of(flat)
