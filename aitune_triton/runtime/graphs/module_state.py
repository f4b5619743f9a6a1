"""A graph freezes all that its trace read. This notices when any of that is no longer what it was.

The build notes every name that the traced code mentions. Here those names are followed from the module: through
attributes, containers and classes, and through the globals and closures of the user's own functions. What is found
has a digest, which has to be the one from the build. Between calls, a far quicker test shows that nothing has moved.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import os
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..specs import Reads
from ..values.discovery import Opaque
from ..values.tree import slots_of
from .stand_in import ForwardStandIn
from .watch import PLAIN, Watch

MOST_WATCHED_ITEMS = 4096
"""Of one tensor, array or container. A larger tensor is watched by its version, the others by their size."""

CHANGED_STATE = "an attribute, global or weight that the code reads is not as it was when it was tuned"

ENVIRONMENT_PREFIX = "$"
"""Among the names, it marks a variable of the environment."""

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# Calling any module mentions these. Two matter only with gradients; the others change only with the forward hooks.
_IDLE_TABLES = {
    "_backward_hooks",
    "_backward_pre_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
}


def count_writes_through_data() -> None:
    """A write through `.data` leaves a tensor's version as it was; one through `detach()` does not.

    This changes every tensor, so it is for a process of our own.
    """
    setter = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
    torch.Tensor.data = property(torch.Tensor.detach, setter)  # type: ignore[assignment]


def names_in(code: types.CodeType) -> Iterator[str]:
    """Strings count, as `getattr` takes one."""
    yield from (code.co_name, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
        for item in constant if isinstance(constant, tuple | frozenset) else (constant,):
            if isinstance(item, str) and item.isidentifier():
                yield item


class ReadState:
    """All that can be reached from a module by some names, as it is now."""

    def __init__(self, module: torch.nn.Module, names: Collection[str], homes: Collection[str]) -> None:
        self.data_names: set[str] = set()
        """The names under which data was found, rather than code."""
        self._module, self._names, self._homes = module, frozenset(names) - _IDLE_TABLES, frozenset(homes)
        self._watch = Watch()
        self._large_tensors: list[torch.Tensor] = []
        self.digest = self._walk()
        self.large_tensors = [(tensor.data_ptr(), tensor._version) for tensor in self._large_tensors]
        """The digest holds only a few of their values."""
        self._watch.start()

    def has_moved(self) -> bool:
        return self._watch.has_moved()

    def _walk(self) -> str:
        digest = hashlib.sha256()
        seen: dict[int, Any] = {}
        pending: list[tuple[object, Any]] = [("", self._module)]
        for marked in sorted(name for name in self._names if name.startswith(ENVIRONMENT_PREFIX)):
            self._watch.getters.append(functools.partial(os.environ.get, marked.removeprefix(ENVIRONMENT_PREFIX)))
            pending.append((marked, self._watch.getters[-1]()))
        while pending:
            name, value = pending.pop()
            if isinstance(value, PLAIN):
                digest.update(f"{name}={value!r};".encode(errors="replace"))
            elif id(value) not in seen:
                if not isinstance(value, tuple | frozenset):  # Equal ones are one object or several, by chance.
                    seen[id(value)] = value
                digest.update(f"{name}:{type(value).__name__};".encode(errors="replace"))
                pending += self._members(value)
        return digest.hexdigest()[:32]

    def _members(self, value: Any) -> Iterator[tuple[object, Any]]:
        """Also starts to watch them."""
        if isinstance(value, Opaque | logging.Logger):
            return
        if isinstance(value, torch.Tensor):
            yield "values", self._watch_tensor(value)
        elif isinstance(value, np.ndarray):
            yield "values", self._watch_array(value)
        elif isinstance(value, types.FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, types.MethodType):
            yield from (("function", value.__func__), ("self", value.__self__))
        elif isinstance(value, functools.partial):
            yield "parts", (value.func, value.args, value.keywords)
        elif isinstance(value, property | staticmethod | classmethod):
            yield "function", value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, types.ModuleType):
            yield from self._named(vars(value), self._names) if value.__name__ in self._homes else ()
        elif isinstance(value, type):
            yield from self._of_class(value)
        else:
            yield from self._items(value) if isinstance(value, _CONTAINERS) else ()
            yield from self._of_object(value) if type(value) not in _CONTAINERS else ()

    def _named(self, table: Mapping[str, Any], names: Collection[str]) -> Iterator[tuple[object, Any]]:
        self._watch.sized[id(table)] = table
        for name in sorted(filter(names.__contains__, table)):
            value = table[name]
            self._watch.entries.append((table, name))
            if not callable(value) and not isinstance(value, types.ModuleType):
                self.data_names.add(name)
            while isinstance(value, ForwardStandIn) and value.was_own_attribute:
                value = value.original
            # Such as `__file__`, which differs on the server.
            is_bookkeeping = name.startswith("__") and not isinstance(value, types.FunctionType)
            if not (is_bookkeeping or isinstance(value, ForwardStandIn)):
                yield name, value

    def _items(self, container: Any) -> Iterator[tuple[object, Any]]:
        can_change = not isinstance(container, tuple | frozenset)
        if can_change:
            self._watch.sized[id(container)] = container
        yield "length", len(container)
        if len(container) > MOST_WATCHED_ITEMS or not container:
            return
        views: list[Any] = (
            [dict.keys(container), dict.values(container)] if isinstance(container, dict) else [container]
        )
        self._watch.views += [(container, view) for view in views if can_change]
        if isinstance(container, set | frozenset):
            yield "members", str(sorted(repr(item) for item in container if isinstance(item, PLAIN)))
        else:
            yield from enumerate(itertools.chain.from_iterable(views))

    def _of_object(self, value: Any) -> Iterator[tuple[object, Any]]:
        yield "class", type(value)
        if isinstance(table := getattr(value, "__dict__", None), dict):
            yield from self._named(table, self._names)
        for name, slot in slots_of(type(value)):  # type: ignore[arg-type]
            if name in self._names and hasattr(value, name):
                self._watch.getters.append(functools.partial(slot.__get__, value))
                yield name, slot.__get__(value)
        if isinstance(value, torch.nn.Module):
            self.data_names.update(value._parameters, value._buffers)
            yield "tables", (value._parameters, value._buffers, value._modules)
            # The module's own hooks run outside `forward`, so also around a graph.
            for hooks in () if value is self._module else (value._forward_hooks, value._forward_pre_hooks):
                self._watch.sized[id(hooks)] = hooks
                yield "hooks", len(hooks)

    def _of_class(self, cls: type) -> Iterator[tuple[object, Any]]:
        yield "name", cls.__qualname__
        if cls.__module__ in ("builtins", torch.nn.Module.__module__):
            return
        yield "bases", cls.__bases__
        is_users = cls.__module__ in self._homes
        yield from (pair for pair in self._named(vars(cls), self._names) if is_users or isinstance(pair[1], PLAIN))

    def _of_function(self, function: types.FunctionType) -> Iterator[tuple[object, Any]]:
        yield from (("name", function.__code__.co_name), ("wrapped", getattr(function, "__wrapped__", None)))
        if function.__globals__.get("__name__") not in self._homes or function.__code__.co_name not in self._names:
            return
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        yield from self._named(function.__globals__, self._names.intersection(names_in(function.__code__)))
        yield from self._named(vars(function), self._names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield name, cell.cell_contents
                self._watch.getters.append(functools.partial(getattr, cell, "cell_contents"))
                self.data_names.add(name)

    def _watch_tensor(self, tensor: torch.Tensor) -> str:
        is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
        if not is_dense or torch.nn.parameter.is_lazy(tensor):
            return ""
        is_small, flat = tensor.numel() <= MOST_WATCHED_ITEMS, tensor.detach().reshape(-1)
        if not tensor.is_inference():
            self._watch.tensors.append(tensor)
            self._large_tensors += [] if is_small else [tensor]
        if is_small and tensor.is_cpu:
            self._watch.small_arrays.append(_as_array(tensor))
        some = flat if is_small else flat[:: len(flat) // 64]
        return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(_as_array(some.cpu()).tobytes()).hexdigest()}"

    def _watch_array(self, array: np.ndarray[Any, Any]) -> str:
        if array.dtype == object:
            return ""
        self._watch.small_arrays += [array] if array.size <= MOST_WATCHED_ITEMS else []
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """A view. NumPy has no bfloat16."""
    return (tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


class FrozenState:
    """Tells whether a module, and all else that its trace read, is as it was when it was traced."""

    def __init__(self, module: torch.nn.Module, reads: Reads) -> None:
        self._read = functools.partial(ReadState, module, reads.names, reads.homes)
        self._digest = reads.digest
        self._first = self._last = self._read()

    def has_changed(self) -> bool:
        if self._last.has_moved():
            self._last = self._read()
        is_same = self._last is self._first or self._last.large_tensors == self._first.large_tensors
        return not (is_same and self._last.digest == self._digest)
