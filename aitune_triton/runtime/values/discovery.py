"""Finds the modules that an object holds, through attributes, containers and plain objects."""

import collections
import functools
import logging
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .tree import attributes_of

logger = logging.getLogger(__name__)


class Opaque:
    """Base of our own objects that sit inside a model without being part of it."""


_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_ATOMS = (*_PLAIN, torch.Tensor)
# These lead to the whole process, not to parts of the model.
_BORDERS = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger, logging.Handler, Opaque)
_FUNCTIONS = (types.MethodType, types.FunctionType, functools.partial)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True)
class FoundModule:
    """A module, and its place in the model."""

    module: torch.nn.Module
    path: str
    """Dotted; "" is the root."""
    parent: str | None
    depth: int


def members(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields what an object holds, each with its path. No property is read."""
    if isinstance(value, _ATOMS + _BORDERS):
        return
    try:
        pairs = _named_members(value)
    except Exception as error:
        logger.debug("skipped %r: reading it raised %r", path, error)
        return
    for key, member in pairs:
        yield f"{path}.{key}" if path else str(key), member


def _named_members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, types.MethodType):
        return [("__self__", value.__self__)]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(name, cell.cell_contents) for name, cell in cells]
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    pairs: list[tuple[Any, Any]] = []
    attributes = attributes_of(value)
    if isinstance(value, torch.nn.Module):
        for table in _MODULE_TABLES:
            pairs += attributes.pop(table, {}).items()
    elif isinstance(value, dict | types.MappingProxyType):
        pairs += value.items()
    elif isinstance(value, list | tuple | collections.deque):
        pairs += zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return pairs + list(attributes.items())


def data_globals(namespace: Mapping[str, Any]) -> dict[str, Any]:
    code = (types.ModuleType, types.FunctionType, type)
    return {
        name: value for name, value in namespace.items() if not name.startswith("__") and not isinstance(value, code)
    }


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each object that the roots hold, once, under its shortest path."""
    seen: dict[int, Any] = {}
    pending = collections.deque(roots.items())
    while pending:
        path, value = pending.popleft()
        if id(value) not in seen and not isinstance(value, (*_PLAIN, Opaque)):
            seen[id(value)] = value
            yield path, value
            pending += members(value, path)


def find_modules(root: Any) -> Mapping[str, FoundModule]:
    """Finds each module once, under its shallowest path, parents first.

    A path leads through a bound method or a closure only if there is no other: wrappers keep the methods of the modules
    deep inside them.
    """
    found: dict[str, FoundModule] = {}
    if isinstance(root, torch.nn.Module):
        found[""] = FoundModule(root, "", None, 0)
    seen = {id(root): root}
    # Each is a value to look into, its path, and the path and depth of the module that holds it.
    holders: collections.deque[tuple[Any, str, str, int]] = collections.deque([(root, "", "", 0)])
    functions: collections.deque[tuple[Any, str, str, int]] = collections.deque()
    while holders or functions:
        holder, holder_path, parent, depth = (holders or functions).popleft()
        pending = list(members(holder, holder_path))[::-1]
        while pending:
            path, value = pending.pop()
            if id(value) in seen or isinstance(value, _ATOMS):
                continue
            seen[id(value)] = value
            if isinstance(value, _FUNCTIONS):
                functions.append((value, path, parent, depth))
            elif isinstance(value, torch.nn.Module):
                while path in found or not path:  # The keys 1 and "1" give one path.
                    path += "_"
                logger.debug("visited %r at depth %d", path, depth + 1)
                found[path] = FoundModule(value, path, parent if parent in found else None, depth + 1)
                holders.append((value, path, path, depth + 1))
            else:
                pending += list(members(value, path))[::-1]
    return found
