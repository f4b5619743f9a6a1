"""Walks all that a model and the user's own Python modules reach, and makes a cell for each place that can change.

It follows attributes, slots, containers, closures and caches; and in the user's own code also globals, class attributes
and default arguments. It reads no property, and stops at a library's globals and classes.
"""

import collections
import contextlib
import functools
import gc
import io
import logging
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..graphs.stand_in import ForwardStandIn
from ..values.discovery import Opaque
from ..values.tree import slots_of
from .cells import (
    MAX_COMPARED_ITEMS,
    MISSING,
    PLAIN,
    ArrayCell,
    AttributeCell,
    Cell,
    ClassCell,
    FrameCell,
    GeneratorCell,
    ItemsCell,
    LockCell,
    ScriptCell,
    TableCell,
    TensorCell,
    ThreadLocalCell,
    ValueCell,
    is_dense,
    path_of,
    plain_type_of,
    unexpanded,
)

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED_FUNCTION = type(functools.cache(abs))
_CONTAINERS = (dict, types.MappingProxyType, list, tuple, set, frozenset, collections.deque)
# Other threads, processes or event loops use their objects too, so putting their attributes back would break them.
_CONCURRENCY = ("threading", "queue", "_queue", "concurrent", "multiprocessing", "asyncio", "socket", "subprocess")
# Python 3.14 makes these to evaluate annotations. A class's has the class's own table in its closure.
_ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SMALL_BYTES = 1 << 20
_MAX_COPIED_ITEMS = 1 << 24


@dataclass(frozen=True)
class Scope:
    """How far a walk goes, and how closely its cells look."""

    homes: Collection[str] = ()
    """The names of the user's own Python modules."""
    names: frozenset[str] | None = None
    """For the guard of a graph: the only attributes and globals to follow. Its cells need not undo anything."""
    is_thorough: bool = False
    """For a build, which has the time to compare large containers, arrays and buffers by their content."""
    in_full: Container[str] = ()
    """The paths of large objects that are treated so in any case."""
    max_copied_bytes: int = -1
    """A write to any tensor or array of up to this size can be undone, whatever its kind and device."""
    ignored: Mapping[int, Collection[str]] = field(default_factory=dict)
    """By the id of a dict of attributes or buffers, the entries to pass over."""
    makes_cells: bool = True
    """False for a digest alone, which needs no copies of tensors and arrays."""


@dataclass
class Place:
    """A value that the walk has reached."""

    path: str
    value: Any
    is_repeat: bool = False
    """The same object was reached before, by another path."""
    is_described: bool = True
    """Its type and its members say all about it. Not so for an object of C, or a container that is too large."""
    is_large: bool = False
    """A server would not see, or could not undo, every change to it unless it were told to."""
    is_shared_resource: bool = False
    """It has a position or other threads behind it, which no cell can take out and put back."""
    cells: list[Cell] = field(default_factory=list)
    members: list[tuple[Any, Any]] = field(default_factory=list)


def walk(roots: Iterable[tuple[str, Any]], scope: Scope, known: Container[int] = ()) -> Iterator[Place]:
    """Yields each value under its shortest path first. Objects whose id is `known` are passed over."""
    seen: dict[int, Any] = {}
    pending = collections.deque(roots)
    while pending:
        place = Place(*pending.popleft())
        value = place.value
        if id(value) in known or issubclass(type(value), Opaque):
            continue
        if id(value) in seen:
            place.is_repeat = True
        elif not issubclass(type(value), PLAIN):
            if type(value) not in (tuple, frozenset):  # Equal ones are one object or several, by chance.
                seen[id(value)] = value
            _Opener(place, scope).open()
            pending += [(path_of(place.path, key), member) for key, member in place.members]
        yield place


@dataclass(frozen=True, eq=False)
class Globals:
    """A root that stands for the globals of one of the user's Python modules."""

    table: dict[str, Any]


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yields every name that some code mentions. Strings count, as `getattr` takes one."""
    yield from (code.co_name, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
        for item in constant if isinstance(constant, tuple | frozenset) else (constant,):
            if isinstance(item, str) and item.isidentifier():
                yield item


class _Opener:
    """Fills in one place's cells and members, by the type of its value."""

    def __init__(self, place: Place, scope: Scope) -> None:
        self._place = place
        self._scope = scope
        self._path = place.path
        self._is_in_full = scope.is_thorough or place.path in scope.in_full

    def open(self) -> None:
        value = self._place.value
        cls = type(value)  # Not `isinstance`, which asks a proxy for the class that it pretends to have.
        if issubclass(cls, logging.Logger | logging.Handler):
            return
        if issubclass(cls, torch.Tensor):
            self._open_tensor(value)
        elif cls in weakref.ProxyTypes or _is_of_pandas(cls, "Index"):
            self._place.is_described = False
        elif _is_of_pandas(cls, "DataFrame", "Series"):
            self._place.cells.append(frame := FrameCell(self._path, value))
            self._place.members += enumerate(frame.parts())
        elif issubclass(cls, np.ndarray):
            self._open_array(value)
        elif cls is Globals:
            self._add_table(value.table, self._scope.names)
        elif issubclass(cls, types.ModuleType):
            if vars(value).get("__name__") in self._scope.homes:
                self._add_table(vars(value), self._scope.names)
        elif issubclass(cls, type):
            self._open_class(value)
        elif cls is types.FunctionType:
            self._open_function(value)
        elif cls is _CACHED_FUNCTION:
            self._open_cached_function(value)
        elif (parts := _parts_of_wrapper(value)) is not None:
            self._place.members += parts
        elif cell := _cell_for_hidden_state(self._path, value):
            self._place.cells.append(cell)
        elif issubclass(cls, Iterator) or _is_for_concurrency(cls):
            self._place.is_shared_resource, self._place.is_described = not _is_a_closed_file(value), False
        else:
            _finish_reading_a_picture(value)
            self._open_object(value)

    def _open_tensor(self, tensor: torch.Tensor) -> None:
        if not (is_dense(tensor) and self._scope.makes_cells):
            self._place.is_described = False
            return
        is_small = tensor.numel() <= MAX_COMPARED_ITEMS
        is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.numel() > _MAX_COPIED_ITEMS
        compares_values = is_small or (self._is_in_full and not is_weight)
        is_asked_for = unexpanded(tensor).nbytes <= self._scope.max_copied_bytes or self._path in self._scope.in_full
        keeps_copy = is_asked_for or (not is_weight and tensor.nbytes <= _SMALL_BYTES)
        self._place.is_described, self._place.is_large = is_small, not is_small
        is_for_a_guard = self._scope.names is not None
        self._place.cells.append(TensorCell(self._path, tensor, keeps_copy and not is_for_a_guard, compares_values))
        if tensor.requires_grad and tensor.is_leaf and not is_for_a_guard:
            self._add_attribute("grad", tensor, "grad")

    def _open_array(self, array: np.ndarray[Any, Any]) -> None:
        self._place.is_large = array.size > MAX_COMPARED_ITEMS
        most_items = _MAX_COPIED_ITEMS if self._is_in_full else MAX_COMPARED_ITEMS
        if array.size <= most_items or array.nbytes <= self._scope.max_copied_bytes:
            self._place.cells += [ArrayCell(self._path, array)] if self._scope.makes_cells else []
            if array.dtype == object:
                self._place.members += enumerate(array.flat)
        else:
            self._place.is_described = False

    def _open_class(self, cls: type) -> None:
        names = self._scope.names
        if cls.__module__ in self._scope.homes:
            self._place.cells.append(ClassCell(self._path, cls, names))
            self._place.members += _entries(vars(cls), names)
        elif names is None or cls.__module__ in ("builtins", torch.nn.Module.__module__):
            return
        else:  # A trace also freezes the plain settings that a library keeps on its classes.
            settings = [(name, value) for name, value in _entries(vars(cls), names) if isinstance(value, PLAIN)]
            self._place.cells += [ClassCell(self._path, cls, names)] if settings else []
            self._place.members += settings
        self._place.members.append(("__bases__", cls.__bases__))

    def _open_function(self, function: types.FunctionType) -> None:
        scope, code = self._scope, function.__code__
        is_users = function.__globals__.get("__name__") in scope.homes
        if "__wrapped__" in vars(function):
            self._place.members.append(("__wrapped__", vars(function)["__wrapped__"]))
        if scope.names is not None and not (is_users and code.co_name in scope.names):
            self._place.is_described = function.__closure__ is None
            return
        for name, variable in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_attribute(name, variable, "cell_contents")
        if is_users:
            for name in ("__defaults__", "__kwdefaults__"):
                self._add_attribute(name, function, name)
            self._place.cells.append(AttributeCell(path_of(self._path, "__code__"), function, "__code__"))
            self._add_table(vars(function), scope.names)
            if scope.names is not None:  # Otherwise the globals are among the roots.
                self._add_table(function.__globals__, scope.names.intersection(names_in(code)))

    def _open_cached_function(self, function: Any) -> None:
        self._place.members.append(("__wrapped__", function.__wrapped__))
        if getattr(function, "__module__", None) in self._scope.homes and function.cache_info().maxsize is None:
            # Only the garbage collector can list what the cache holds.
            tables = [part for part in gc.get_referents(function) if type(part) is dict and part is not vars(function)]
            self._place.members += [("cache", table) for table in tables]

    def _open_object(self, value: Any) -> None:
        cls, names = type(value), self._scope.names
        if issubclass(cls, _CONTAINERS):
            self._add_items(value)
            # Each module has a dozen tables of hooks, whose own attributes would be a third of what a turn looks at.
            holds_hooks = cls is collections.OrderedDict and "_hooks" in self._path.rpartition(".")[2]
            if cls in _CONTAINERS or holds_hooks:
                return
        elif not _is_plain_python(cls):
            self._place.is_described = False
        if issubclass(cls, threading.local):
            self._open_thread_local(value)
        elif cls.__dictoffset__:
            self._add_table(object.__getattribute__(value, "__dict__"), names)
        for name, _ in slots_of(cls):  # type: ignore[arg-type]
            if names is None or name in names:
                self._add_attribute(name, value, name)
        if issubclass(cls, torch.nn.Module):
            self._open_module(value)
        self._place.members.append(("__class__", cls))

    def _open_thread_local(self, local: threading.local) -> None:
        """Adds a thread's own variables. Only the loading thread's need undoing, as any other ends with its request."""
        names = self._scope.names
        if names is None:
            self._add_table(vars(local), None)
        else:
            self._place.cells.append(ThreadLocalCell(self._path, local, names))
            self._place.members += _entries(vars(local), names)

    def _open_module(self, module: torch.nn.Module) -> None:
        """Adds a module's children, weights and buffers, under the paths by which users know them."""
        members = self._place.members
        members[:] = [(name, member) for name, member in members if name not in _MODULE_TABLES]
        for table in (vars(module).get(name, {}) for name in _MODULE_TABLES):
            if isinstance(table, dict):
                self._add_table(table, None)
            else:
                members += table.items()
        if isinstance(module, torch.jit.ScriptModule) and "_c" in vars(module):
            self._place.cells.append(script := ScriptCell(self._path, module))
            members += [(name, value) for name, value in script.usual.items() if name not in dict(members)]
        self._place.cells.append(AttributeCell(path_of(self._path, "__class__"), module, "__class__"))
        if self._scope.names is not None:
            # The hooks of the guarded module itself run outside its `forward`, and so around a graph too.
            members[:] = [(name, member) for name, member in members if not str(name).endswith("_hooks")]
            if self._path:
                members += [(name, vars(module)[name]) for name in ("_forward_hooks", "_forward_pre_hooks")]

    def _add_items(self, container: Any) -> None:
        is_whole = len(container) <= MAX_COMPARED_ITEMS or self._is_in_full
        self._place.is_described, self._place.is_large = is_whole, len(container) > MAX_COMPARED_ITEMS
        if isinstance(container, dict):
            self._place.cells.append(TableCell(self._path, container, is_whole=is_whole))
        elif isinstance(container, list | set | collections.deque):
            self._place.cells.append(ItemsCell(self._path, container, is_whole))
        if not is_whole:
            return
        if isinstance(container, dict | types.MappingProxyType):
            pairs = list(plain_type_of(container).items(container))
            self._place.members += [
                (key if issubclass(type(key), PLAIN) else n, item) for n, (key, item) in enumerate(pairs)
            ]
            self._place.members += [("keys", key) for key, _ in pairs if not isinstance(key, PLAIN)]
        elif isinstance(container, set | frozenset):
            self._place.members += enumerate(sorted(container, key=_order_in_a_set))
        else:
            self._place.members += zip(getattr(container, "_fields", range(len(container))), container, strict=True)

    def _add_table(self, table: Mapping[str, Any], names: Collection[str] | None) -> None:
        ignored = self._scope.ignored.get(id(table), ())
        self._place.cells.append(TableCell(self._path, table, names, ignored=ignored))
        self._place.members += [(name, value) for name, value in _entries(table, names) if name not in ignored]

    def _add_attribute(self, key: str, owner: Any, name: str) -> None:
        cell = AttributeCell(path_of(self._path, key), owner, name)
        self._place.cells.append(cell)
        if cell.usual is not MISSING:
            self._place.members.append((key, cell.usual))


def _entries(table: Mapping[str, Any], names: Collection[str] | None) -> Iterator[tuple[str, Any]]:
    """Yields attributes or globals, less Python's own such as `__file__`, and less our stand-ins for `forward`."""
    for name in list(table) if names is None else sorted(filter(names.__contains__, table)):
        value = table[name]
        while issubclass(type(value), ForwardStandIn) and value.was_own_attribute:
            value = value.original
        is_pythons = str(name).startswith("__") and str(name).endswith("__") and type(value) is not types.FunctionType
        if not is_pythons and name not in _ANNOTATION_FUNCTIONS and not issubclass(type(value), ForwardStandIn):
            yield name, value


def _parts_of_wrapper(value: Any) -> list[tuple[str, Any]] | None:
    """Returns what a method, a property or a partial is made of, and None for anything else."""
    cls = type(value)
    if cls is types.MethodType:
        return [("__func__", value.__func__), ("__self__", value.__self__)]
    if cls in (types.BuiltinFunctionType, types.MethodWrapperType):
        return [("__self__", value.__self__)]
    if cls is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if cls in (staticmethod, classmethod):
        return [("__func__", value.__func__)]
    return [("fget", value.fget), ("fset", value.fset)] if cls is property else None


def _cell_for_hidden_state(path: str, value: Any) -> Cell | None:
    """Makes the cell of a lock, a random generator or a byte array, and gives None for anything else."""
    cls = type(value)
    if issubclass(cls, _LOCKS):
        return LockCell(path, value)
    if cls is bytearray:
        return ValueCell(path, lambda: bytes(value), lambda content: value.__setitem__(slice(None), content))
    if cls is random.Random:
        return GeneratorCell(path, value.getstate, value.setstate, value.seed)
    if cls is torch.Generator:
        return GeneratorCell(
            path,
            lambda: value.get_state().numpy().tobytes(),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
            value.manual_seed,
        )
    if cls is np.random.RandomState:
        return GeneratorCell(
            path,
            lambda: pickle.dumps(value.get_state()),
            lambda state: value.set_state(pickle.loads(state)),
            lambda seed: value.seed(seed % 2**32),
        )
    if cls is np.random.Generator:
        bits = value.bit_generator
        return GeneratorCell(
            path,
            lambda: pickle.dumps(bits.state),
            lambda state: setattr(bits, "state", pickle.loads(state)),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    return None


def _is_of_pandas(cls: type, *names: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(cls, tuple(getattr(pandas, name) for name in names))


def _finish_reading_a_picture(value: Any) -> None:
    """Reads the pixels of a Pillow image. Its first use would do so and close its file, which cannot be undone."""
    pillow = sys.modules.get("PIL.ImageFile")
    if pillow is not None and issubclass(type(value), pillow.ImageFile) and vars(value).get("fp") is not None:
        with contextlib.suppress(OSError, ValueError):  # A damaged or closed file fails the code that uses it, too.
            value.load()


def _is_a_closed_file(value: Any) -> bool:
    return type(value) in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter) and value.closed


def _is_for_concurrency(cls: type) -> bool:
    return any(str(base.__module__).partition(".")[0] in _CONCURRENCY for base in cls.__mro__)


def _is_plain_python(cls: type) -> bool:
    """Tells whether an object's attributes are all that it holds: no base class of C has fields of its own."""
    bases_of_c = {base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)}
    has_attributes = bool(cls.__dictoffset__ or slots_of(cls))
    return has_attributes and bases_of_c <= {object, types.SimpleNamespace}


def _order_in_a_set(item: Any) -> str:
    return repr(item) if isinstance(item, (*PLAIN, tuple)) else getattr(item, "__qualname__", type(item).__qualname__)
