"""Notices, and undoes, what a call changes in the model or in the user's globals."""

import collections
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..runtime.graphs.stand_in import ForwardStandIn
from ..runtime.values.discovery import data_globals, walk

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_LARGEST_COPY = 1 << 24
_MISSING = object()


class Snapshot:
    """A global's path is `module:name`."""

    def __init__(self, model: Any, namespaces: Mapping[str, dict[str, Any]]) -> None:
        self._tables: list[tuple[str, Any, dict[Any, Any]]] = []
        self._sequences: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, Any, Any, int]] = []
        self._cells: list[tuple[str, Any, Any]] = []
        self.had_lazy_parameters = False
        """They are made by the first call, which cannot be undone."""
        roots = {"": model}
        for name, namespace in namespaces.items():
            self._tables.append((f"{name}:", namespace, dict(namespace)))
            roots |= {f"{name}:{key}": value for key, value in data_globals(namespace).items()}
        for path, value in walk(roots):
            self._add(path, value)

    def _add(self, path: str, value: Any) -> None:
        prefix = f"{path}." if path else ""
        if torch.nn.parameter.is_lazy(value):
            self.had_lazy_parameters = True
        elif isinstance(value, torch.Tensor):
            is_copied = value.numel() < _LARGEST_COPY and not isinstance(value, torch.nn.Parameter)
            self._arrays.append((path, value, value.detach().clone() if is_copied else None, _version(value)))
        elif isinstance(value, np.ndarray):
            if value.size < _LARGEST_COPY and value.dtype != object and value.flags.writeable:
                self._arrays.append((path, value, value.copy(), 0))
        elif isinstance(value, types.FunctionType):
            self._cells += [(path, cell, _content(cell)) for cell in value.__closure__ or ()]
        elif not isinstance(value, type | types.ModuleType):
            tables = [value, getattr(value, "__dict__", None)]
            if isinstance(value, torch.nn.Module):
                tables += [value._parameters, value._buffers, value._modules]
            self._tables += [(prefix, table, dict(table)) for table in tables if isinstance(table, dict)]
            if isinstance(value, list | set | collections.deque):
                self._sequences.append((path, value, list(value)))

    def changes(self) -> list[str]:
        changed = [prefix + str(key) for prefix, table, old in self._tables for key in _changed_keys(table, old)]
        changed += [path for path, items, old in self._sequences if not _same_items(items, old)]
        changed += [path for path, *array in self._arrays if _was_written(*array)]
        return changed + [path for path, cell, old in self._cells if not _same(_content(cell), old)]

    def restore(self) -> None:
        for _, table, old in self._tables:
            for key in _changed_keys(table, old):
                if key in old:
                    table[key] = old[key]
                else:
                    del table[key]
        for _, items, old_items in self._sequences:
            if not _same_items(items, old_items):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(old_items)
        for _, array, copy, version in self._arrays:
            if copy is not None and _was_written(array, copy, version):
                if isinstance(array, torch.Tensor):
                    array.data = copy.clone()
                else:
                    array[...] = copy
        for _, cell, content in self._cells:
            if content is not _MISSING:
                cell.cell_contents = content


def _changed_keys(table: dict[Any, Any], old: dict[Any, Any]) -> list[Any]:
    keys = [key for key, value in old.items() if not _same(dict.get(table, key, _MISSING), value)]
    keys += [key for key in table if key not in old]
    return [k for k in keys if k != "__warningregistry__" and not isinstance(dict.get(table, k), ForwardStandIn)]


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, _PLAIN) and first == second)


def _same_items(items: Any, old: list[Any]) -> bool:
    return len(items) == len(old) and all(map(_same, items, old))


def _was_written(array: Any, copy: Any, version: int) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.tobytes() != copy.tobytes())
    if copy is None or array.layout != torch.strided or array.is_quantized or array.is_meta:
        return _version(array) != version
    # By value: a write through `.data` leaves the version as it was.
    return array.shape != copy.shape or not ((array == copy) | ((array != array) & (copy != copy))).all()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
