"""The places in which state can change. A cell remembers what its place held, and can read and write it."""

import collections
import enum
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..graphs.stand_in import ForwardStandIn

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, torch.dtype, torch.device)
"""Values that cannot change, and that their `repr` describes."""

MISSING = object()

MAX_COMPARED_ITEMS = 4096
"""A server compares a larger tensor by its version, and a larger container by its length, as it looks so often."""


def is_same(first: Any, second: Any) -> bool:
    """Tells whether two values are one object, or plain values that no code can tell apart."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return _are_same(first, second)
    if issubclass(type(first), str | bytes):
        return bool(first == second)
    return issubclass(type(first), PLAIN) and repr(first) == repr(second)  # `==` would take -0.0 for 0.0.


def _are_same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(is_same, first, second))


def path_of(parent: str, key: object) -> str:
    """Joins a path and a key. The path of a Python module's globals ends in a colon."""
    return f"{parent}{key}" if not parent or parent.endswith(":") else f"{parent}.{key}"


@dataclass
class Gauges:
    """What has to be read to see that some cells have not moved, sorted so that each list is read in one call of C."""

    tables: list[dict[Any, Any]] = field(default_factory=list)
    """Plain dicts, of which each key and value counts."""
    sized: list[Collection[Any]] = field(default_factory=list)
    keys: list[Iterable[Any]] = field(default_factory=list)
    items: list[Iterable[Any]] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    attribute_names: list[str] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    getters: list[Callable[[], Any]] = field(default_factory=list)
    """What they return is compared by `==`."""


class Cell:
    """One place whose content can change."""

    path: str
    usual: Any
    """The content when the cell was made."""

    def read(self) -> Any:
        """Returns the present content, in a form that later changes leave alone."""
        raise NotImplementedError

    def write(self, content: Any) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        raise NotImplementedError

    def add_gauges(self, gauges: Gauges) -> None:
        raise NotImplementedError

    def changes(self) -> dict[str, Any]:
        """Returns the path of each change, with the new value, or with the cell itself if there is no single one."""
        return {self.path: self} if self.has_changed() else {}

    def restore(self, paths: Collection[str] | None = None) -> None:
        """Undoes all changes, or those at these paths."""
        if paths is None or self.path in paths:
            self.write(self.usual)

    def can_be_restored(self) -> bool:
        return True

    def can_be_set_aside(self) -> bool:
        """Tells whether the changed content can be taken out now and put back later."""
        return self.can_be_restored()


class TableCell(Cell):
    """A dict, or the attributes of an object or a class. With `names`, only those entries count.

    The `ignored` ones never do. Unless it `is_whole`, it is compared by its length.
    """

    def __init__(
        self,
        path: str,
        table: Mapping[Any, Any],
        names: Collection[str] | None = None,
        is_whole: bool = True,
        ignored: Collection[str] = (),
    ) -> None:
        self.path = path
        self._table: Any = table
        self._names = names
        self._is_whole = is_whole
        self._ignored = ignored
        self._base = plain_type_of(table)
        self.usual = self.read()

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self._table))

    def write(self, content: dict[Any, Any]) -> None:
        self._write_keys(content, self._differing_keys(content))
        if self._is_out_of_order(content):
            for key in content:
                value = self._base.__getitem__(self._table, key)
                self._drop(key)
                self._put(key, value)

    def has_changed(self) -> bool:
        if not self._is_whole and len(self._table) == len(self.usual):
            return False
        return bool(self._differing_keys(self.usual)) or self._is_out_of_order(self.usual)

    def changes(self) -> dict[str, Any]:
        now = self.read()
        changes = {path_of(self.path, key): now.get(key) for key in self._differing_keys(self.usual)}
        return changes or super().changes()

    def restore(self, paths: Collection[str] | None = None) -> None:
        if paths is None or self.path in paths:
            self.write(self.usual)
        else:
            self._write_keys(
                self.usual, [k for k in self._differing_keys(self.usual) if path_of(self.path, k) in paths]
            )

    def add_gauges(self, gauges: Gauges) -> None:
        if self._ignored:  # They move all the time.
            gauges.getters.append(self.has_changed)
            return
        if self._is_whole and type(self._table) is dict and self._table:
            gauges.tables.append(self._table)
            return
        gauges.sized.append(self._table)
        if self._is_whole and len(self._table):
            gauges.keys.append(self._base.keys(self._table))
            gauges.items.append(self._base.values(self._table))

    def _differing_keys(self, content: dict[Any, Any]) -> list[Any]:
        now = self.read()
        moved = [key for key, value in content.items() if now.get(key, MISSING) is not value]
        keys = [key for key in moved if not is_same(now.get(key, MISSING), content[key])]
        keys += [key for key in now if key not in content]
        return [key for key in keys if self._counts(key, content.get(key, MISSING), now.get(key, MISSING))]

    def _counts(self, key: Any, wanted: Any, present: Any) -> bool:
        if key in self._ignored or (self._names is not None and key not in self._names):
            return False
        if issubclass(type(present), ForwardStandIn) and vars(present.module) is self._table:
            return False
        # Python imports a module once, so the name that the import gave it in its package has to stay.
        is_import = wanted is MISSING and type(present) is types.ModuleType and "__path__" in self._table
        return not is_import and key not in _PYTHONS_OWN_KEYS

    def _is_out_of_order(self, content: dict[Any, Any]) -> bool:
        if self._names is not None or self._ignored or self._base is types.MappingProxyType:
            return False
        now = self.read()
        return [key for key in now if key in content] != [key for key in content if key in now]

    def _write_keys(self, content: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            if key in content:
                self._put(key, content[key])
            else:
                self._drop(key)

    def _put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self._table, key, value)

    def _drop(self, key: Any) -> None:
        self._base.__delitem__(self._table, key)


def plain_type_of(table: Mapping[Any, Any]) -> Any:
    """Returns the type through which to use a table. A subclass's own methods may refuse a change, or react to one."""
    return next(cls for cls in (collections.OrderedDict, dict, types.MappingProxyType) if isinstance(table, cls))


# The interpreter adds these by itself, when a warning is given, an object is copied or annotations are read.
_PYTHONS_OWN_KEYS = (
    "__warningregistry__",
    "__slotnames__",
    "__annotations__",
    "__annotations_cache__",
    "__annotate_func__",
)


class ClassCell(TableCell):
    """The attributes of a class."""

    def __init__(self, path: str, cls: type, names: Collection[str] | None) -> None:
        super().__init__(path, vars(cls), names)
        self._cls = cls

    def _put(self, key: Any, value: Any) -> None:
        type.__setattr__(self._cls, key, value)

    def _drop(self, key: Any) -> None:
        type.__delattr__(self._cls, key)


class ThreadLocalCell(TableCell):
    """The attributes of a `threading.local`, as the thread that asks sees them."""

    def __init__(self, path: str, local: threading.local, names: Collection[str]) -> None:
        self._local = local
        super().__init__(path, vars(local), names)

    def read(self) -> dict[Any, Any]:
        return dict(vars(self._local))

    def add_gauges(self, gauges: Gauges) -> None:
        gauges.getters.append(self.has_changed)


class ItemsCell(Cell):
    """A list, a set or a deque."""

    def __init__(self, path: str, items: Any, is_whole: bool) -> None:
        self.path = path
        self._items = items
        self._is_whole = is_whole
        self._base: Any = next(cls for cls in (list, set, collections.deque) if isinstance(items, cls))
        self.usual = self.read()

    def read(self) -> list[Any]:
        return list(self._base.__iter__(self._items))

    def write(self, content: list[Any]) -> None:
        self._base.clear(self._items)
        fill = set.update if self._base is set else self._base.extend
        fill(self._items, content)

    def has_changed(self) -> bool:
        if len(self._items) != len(self.usual):
            return True
        if not self._is_whole:
            return False
        if self._base is set:
            return bool(self._items != set(self.usual))
        return not _are_same(self.read(), self.usual)

    def add_gauges(self, gauges: Gauges) -> None:
        gauges.sized.append(self._items)
        if self._is_whole and len(self._items):
            gauges.items.append(self._items)


class AttributeCell(Cell):
    """An attribute that is in no dict: a slot, a closure's variable, a function's defaults, an object's class."""

    def __init__(self, path: str, owner: Any, name: str) -> None:
        self.path = path
        self._owner = owner
        self._name = name
        self.usual = self.read()

    def read(self) -> Any:
        try:
            return object.__getattribute__(self._owner, self._name)
        except (AttributeError, ValueError):  # An empty slot, or an unbound variable.
            return MISSING

    def write(self, content: Any) -> None:
        if content is not MISSING:
            object.__setattr__(self._owner, self._name, content)
        elif self.read() is not MISSING:
            object.__delattr__(self._owner, self._name)

    def has_changed(self) -> bool:
        return not is_same(self.read(), self.usual)

    def changes(self) -> dict[str, Any]:
        return {self.path: self.read()} if self.has_changed() else {}

    def add_gauges(self, gauges: Gauges) -> None:
        if self.read() is MISSING:
            gauges.getters.append(lambda: self.read() is MISSING)
        else:
            gauges.owners.append(self._owner)
            gauges.attribute_names.append(self._name)


class ValueCell(Cell):
    """State that only its own functions reach, such as that of a random generator. It is compared by `==`."""

    def __init__(self, path: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.path = path
        self._get = get
        self._put = put
        self.usual = get()

    def read(self) -> Any:
        return self._get()

    def write(self, content: Any) -> None:
        self._put(content)

    def has_changed(self) -> bool:
        return bool(self._get() != self.usual)

    def add_gauges(self, gauges: Gauges) -> None:
        gauges.getters.append(self._get)


class LockCell(ValueCell):
    """A lock. No other request may run while one holds it, as that would wait for it with the turn in its hand."""

    def __init__(self, path: str, lock: Any) -> None:
        # Before Python 3.14, nothing else tells whether another thread holds a reentrant lock.
        super().__init__(path, lambda: repr(lock).startswith("<locked"), lambda _: None)

    def can_be_set_aside(self) -> bool:
        return False


class GeneratorCell(ValueCell):
    """A random generator that the model holds."""

    def __init__(
        self, path: str, get: Callable[[], Any], put: Callable[[Any], object], seed: Callable[[int], object]
    ) -> None:
        super().__init__(path, get, put)
        self.seed = seed


class ScriptCell(Cell):
    """The attributes and buffers of a TorchScript module, which lie in C++."""

    def __init__(self, path: str, module: torch.jit.ScriptModule) -> None:
        self.path = path
        self._module: Any = module._c
        attributes = torch._C._jit_debug_module_iterators(self._module)["named_attributes"]  # type: ignore[attr-defined]
        nested = torch._C.ScriptObject | torch._C.ScriptModule
        self._names = [name for name, value in attributes if not isinstance(value, nested)]
        self.usual = self.read()

    def read(self) -> dict[str, Any]:
        return {name: self._module.getattr(name) for name in self._names}

    def write(self, content: dict[str, Any]) -> None:
        for name, value in content.items():
            self._module.setattr(name, value)

    def has_changed(self) -> bool:
        return bool(self.changes())

    def changes(self) -> dict[str, Any]:
        now = self.read()
        return {path_of(self.path, n): now[n] for n in now if not is_same(_as_tuple(now[n]), _as_tuple(self.usual[n]))}

    def restore(self, paths: Collection[str] | None = None) -> None:
        self.write({n: value for n, value in self.usual.items() if paths is None or path_of(self.path, n) in paths})

    def add_gauges(self, gauges: Gauges) -> None:
        gauges.getters.append(self.has_changed)


def _as_tuple(value: Any) -> Any:
    """Freezes nested lists and dicts for comparing.

    TorchScript hands out a new list or dict each time that one is read.
    """
    if isinstance(value, dict):
        value = list(value.items())
    return tuple(map(_as_tuple, value)) if isinstance(value, list | tuple) else value


class FrameCell(Cell):
    """The columns and labels of a pandas DataFrame or Series, which lie in an object of C."""

    def __init__(self, path: str, frame: Any) -> None:
        self.path = path
        self._frame = frame
        self.usual = self.read()
        self._usual_parts = self.parts()

    def parts(self) -> list[Any]:
        """Returns its labels, and the arrays that hold its values."""
        return [*self._frame.axes, *(block.values for block in self._frame._mgr.blocks)]

    def read(self) -> Any:
        return self._frame.copy(deep=False)

    def write(self, content: Any) -> None:
        self._frame._update_inplace(content.copy(deep=False))
        if content is self.usual:
            self._usual_parts = self.parts()

    def has_changed(self) -> bool:
        return not _are_same(self.parts(), self._usual_parts)

    def add_gauges(self, gauges: Gauges) -> None:
        gauges.getters.append(self.has_changed)


class ArrayCell(Cell):
    """The values of a NumPy array."""

    def __init__(self, path: str, array: np.ndarray[Any, Any]) -> None:
        self.path = path
        self.array = array
        self.usual = self.read()

    def read(self) -> np.ndarray[Any, Any]:
        return self.array.copy()

    def write(self, content: np.ndarray[Any, Any]) -> None:
        if self.array.flags.writeable:  # Otherwise it is a view, whose base has a cell of its own.
            self.array[...] = content

    def has_changed(self) -> bool:
        return bool(self.array.tobytes() != self.usual.tobytes())

    def add_gauges(self, gauges: Gauges) -> None:
        gauges.getters.append(self.array.tobytes)


class TensorCell(Cell):
    """The memory that a tensor points at, and the values in it.

    Without `keeps_copy`, a write in place is noticed but cannot be undone. Without `compares_values`, it is noticed by
    the tensor's version alone, which a write through NumPy leaves as it was.
    """

    def __init__(self, path: str, tensor: torch.Tensor, keeps_copy: bool, compares_values: bool) -> None:
        self.path = path
        self.tensor = tensor
        self.memory = tensor.detach()
        # A tensor of inference mode has no version, so only its values can show a write.
        self._compares_values = (compares_values and tensor.is_cpu) or (keeps_copy and tensor.is_inference())
        self._values = unexpanded(self.memory)
        self._copy = self._values.clone() if keeps_copy or self._compares_values else None
        self._usual_version = version_of(tensor)
        self.usual = (self.memory, self._copy)

    @property
    def keeps_copy(self) -> bool:
        return self._copy is not None

    def read(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        now = self.tensor.detach()
        if not now.is_set_to(self.memory) and now.untyped_storage() is self.memory.untyped_storage():
            return now.clone(), None  # It was resized, and other requests would grow into the same memory.
        return now, self._values.clone() if self._was_written() else None

    def write(self, content: tuple[torch.Tensor, torch.Tensor | None]) -> None:
        memory, values = content
        with torch.inference_mode(self.memory.is_inference()), torch.no_grad():
            if not self.tensor.is_set_to(memory):
                self.tensor.data = memory
            if values is not None:
                self._values.copy_(values)
        if content is self.usual and self.keeps_copy:
            self._usual_version = version_of(self.tensor)

    def has_changed(self) -> bool:
        return self._was_written() or not self.tensor.is_set_to(self.memory)

    def can_be_restored(self) -> bool:
        return self.keeps_copy or not self._was_written()

    def add_gauges(self, gauges: Gauges) -> None:
        if not self.tensor.is_inference():
            gauges.tensors.append(self.tensor)
        if not self._compares_values:
            return
        # NumPy is ten times as quick, but a tensor that it has seen can never be resized. No code resizes a weight.
        if type(self.tensor) is torch.nn.Parameter and self.tensor.is_cpu and self.tensor.dtype in _COMMON_DTYPES:
            gauges.getters.append(self._values.numpy().tobytes)
        else:
            gauges.getters.append(self._was_written)

    def _was_written(self) -> bool:
        if self._copy is None or not self._compares_values:
            return version_of(self.tensor) != self._usual_version
        if self._copy.dtype in _COMMON_DTYPES and torch.equal(self._values, self._copy):
            return False
        return not np.array_equal(bytes_of(self._values), bytes_of(self._copy))  # NaN equals nothing.


_COMMON_DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view without the repeats that `expand` made. Only such a view can be written to."""
    strides = tensor.stride()
    return tensor if all(strides) else tensor[tuple(slice(None if stride else 1) for stride in strides)]


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_dense(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor's values are simply those in its memory."""
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor)
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_special or has_own_dispatch)


def bytes_of(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Returns a copy of a tensor's values as bytes, whatever its type."""
    copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.reshape(-1).view(torch.uint8).numpy()


def count_writes_through_data() -> None:
    """Makes a write through `tensor.data` raise the tensor's version, as one through `detach()` does.

    Nothing else shows such a write to a large weight. It changes every tensor, so it is for a process of our own.
    """
    setter = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
    torch.Tensor.data = property(torch.Tensor.detach, setter)  # type: ignore[assignment]
