"""A module's arguments and results, taken apart into tensors, numbers and structure, and put together again.

This goes by structure alone: any plain Python object is its attributes and items. A tensor or an
object that occurs twice is stored once, so aliases and cycles survive.
"""

import collections
import enum
import functools
import inspect
import itertools
import types
from collections.abc import Sequence, Sized
from typing import Any

import torch

from ..specs import Node
from .class_names import ClassTable
from .dtypes import dtype_name
from .limits import MAX_NESTING, MAX_TENSORS
from .unread import is_stand_in, node_of, stand_in_for

UNREAD = "unread"
"""The form of an argument that no graph reads. See `unread`."""

_CONSTANTS = (type(None), bool, str)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
# An object made by any other constructor may hold state that Python cannot see.
_PLAIN_CONSTRUCTORS = (object.__new__, list.__new__, dict.__new__, types.SimpleNamespace.__new__)
_NO_CONSTRUCTOR_FLAG = 1 << 7  # Of locks and generators, which only seem to inherit `object.__new__`.


class NotFlattenableError(TypeError):
    """A value that cannot be an input or an output of a graph."""


class TooLargeError(NotFlattenableError):
    """A value that is past one of the limits."""


def attributes_of(value: object) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in slots_of(type(value)):  # type: ignore[arg-type]
        if hasattr(value, name):
            attributes[name] = slot.__get__(value)
    return attributes


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> list[tuple[str, Any]]:
    members = [member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    return [(name, slot) for name, slot in members if isinstance(slot, types.MemberDescriptorType)]


class Flattener:
    """Collects the tensors, numbers and objects of the values that it visits."""

    def __init__(self, classes: ClassTable, share_tensors: bool = True) -> None:
        self.classes = classes
        self.tensors: list[torch.Tensor] = []
        self.tensor_paths: list[str] = []
        self.numbers: list[Any] = []
        self.number_paths: list[str] = []
        self.objects: list[Any] = []
        self.object_paths: list[str] = []
        self._share_tensors = share_tensors
        self._seen: dict[int, Node] = {}

    def adopt(self, other: "Flattener") -> None:
        """Goes on from another flattener's tensors and objects, so that they keep their numbers."""
        self.tensors += other.tensors
        self.objects += other.objects
        self.object_paths += other.object_paths
        self._seen |= other._seen

    def visit(self, value: Any, path: str) -> Node:
        cls = type(value)
        if cls in _CONSTANTS:
            return ("constant", value)
        if cls in _NUMBERS:
            return self.visit_number(value, path)
        if cls is torch.dtype:
            return ("dtype", dtype_name(value))
        if cls is torch.device:
            return ("device", str(value))
        if is_stand_in(value):
            return self.visit_stand_in(value, path)
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, torch.Tensor):
            if len(self.tensors) == MAX_TENSORS:
                raise TooLargeError(f"{path!r} is past the limit of {MAX_TENSORS} tensors; stack them")
            node = ("tensor", len(self.tensors))
            self.tensors.append(value)
            self.tensor_paths.append(path)
            if self._share_tensors:
                self._seen[id(value)] = node
            return node
        if path.count(".") >= MAX_NESTING:
            raise TooLargeError(f"'{path[:60]}...' is nested more than {MAX_NESTING} deep; flatten it")
        if isinstance(value, tuple):
            return ("tuple", self.classes.add(cls), self._visit_items(value, path))
        if isinstance(value, enum.Enum):
            return ("enum", self.classes.add(cls), value.name)
        if isinstance(value, type):
            return ("class", self.classes.add(value))
        if cls is slice:
            return ("slice", self._visit_items((value.start, value.stop, value.step), path))
        is_plain = cls.__new__ in _PLAIN_CONSTRUCTORS and not cls.__flags__ & _NO_CONSTRUCTOR_FLAG
        if cls is object or not is_plain or isinstance(value, torch.nn.Module):
            raise NotFlattenableError(f"{path!r} is a {cls.__name__}, which cannot be copied into a graph")
        self._seen[id(value)] = ("again", len(self.objects))
        self.objects.append(value)
        self.object_paths.append(path)
        return ("object", self.classes.add(cls), self.visit_content(value, path))

    def visit_argument(self, value: Any, name: str, is_known_unread: bool) -> Node:
        """Visits one argument of a module. One that cannot be taken apart is left whole, and known by its class."""
        if not is_known_unread:
            tensors, numbers, objects, seen = map(len, (self.tensors, self.numbers, self.objects, self._seen))
            try:
                return self.visit(value, name)
            except NotFlattenableError as error:
                # A long list is data, and the message says what to do about it.
                if isinstance(error, TooLargeError) and type(value) in (list, tuple):
                    raise
                # Code tells these apart by identity, which a stand-in would not notice.
                if type(value) is object or isinstance(value, torch.nn.Module | torch.Tensor):
                    raise
            del self.tensors[tensors:], self.tensor_paths[tensors:], self.numbers[numbers:], self.number_paths[numbers:]
            del self.objects[objects:], self.object_paths[objects:]
            self._seen = dict(itertools.islice(self._seen.items(), seen))
        function = f"{value.__module__}.{value.__qualname__}" if inspect.isroutine(value) else ""
        return (UNREAD, self.classes.add(type(value)), function)

    def visit_stand_in(self, value: Any, path: str) -> Node:
        return node_of(value)

    def visit_number(self, value: Any, path: str) -> Node:
        self.numbers.append(value)
        self.number_paths.append(path)
        return ("number", len(self.numbers) - 1)

    def visit_content(self, value: Any, path: str) -> Node:
        items: tuple[Node, ...] = ()
        if isinstance(value, list):
            items = self._visit_items(value, path)
        elif isinstance(value, dict):
            _require_few(value, path)
            if not all(type(key) in (str, int) for key in value):
                raise NotFlattenableError(f"{path!r} has keys other than strings and integers; use those")
            items = tuple((key, self.visit(item, f"{path}.{key}")) for key, item in value.items())
        attributes = attributes_of(value).items()
        return (items, tuple((name, self.visit(item, f"{path}.{name}")) for name, item in attributes))

    def _visit_items(self, items: Sequence[Any], path: str) -> tuple[Node, ...]:
        _require_few(items, path)
        return tuple(self.visit(item, f"{path}.{index}") for index, item in enumerate(items))


def _require_few(items: Sized, path: str) -> None:
    """Keeps a table such as a vocabulary from being walked at every call."""
    if len(items) > MAX_TENSORS:
        raise TooLargeError(f"{path!r} is past the limit of {MAX_TENSORS} items; stack them")


class Builder:
    """The inverse of `Flattener`. It numbers the objects that it makes in the order that they were visited."""

    def __init__(
        self, classes: ClassTable, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], objects: Sequence[Any] = ()
    ) -> None:
        self._classes = classes
        self._tensors = tensors
        self._numbers = numbers
        self._objects = list(objects)

    def build(self, node: Node) -> Any:
        match node:
            case ("tensor", index):
                return self._tensors[index]
            case ("constant", value):
                return value
            case ("device", name):
                return torch.device(name)
            case ("number", index):
                return self._numbers[index]
            case ("item", index):
                return self._tensors[index].item()
            case ("again", index):
                return self._objects[index]
            case ("tuple", name, items):
                cls = self._classes.find(name)
                return getattr(cls, "_make", cls)([self.build(item) for item in items])
            case ("object", name, content):
                cls = self._classes.find(name)
                value = cls.__new__(cls)
                self._objects.append(value)
                self.fill(value, content)
                return value
            case ("unread", name, _):
                return stand_in_for(self._classes.find(name), node)
            case ("enum", name, member):
                return self._classes.find(name)[member]
            case ("class", name):
                return self._classes.find(name)
            case ("dtype", name):
                return getattr(torch, name)
            case ("slice", parts):
                return slice(*map(self.build, parts))
        raise ValueError(f"unknown node {node[0]!r}")

    def fill(self, value: Any, content: Node) -> None:
        """Replaces what an object holds, past any methods of its own that would refuse or react."""
        items, attributes = content
        if isinstance(value, list):
            list.__setitem__(value, slice(None), [self.build(item) for item in items])
        elif isinstance(value, dict):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            base.clear(value)
            for key, item in items:
                base.__setitem__(value, key, self.build(item))
        for name in attributes_of(value).keys() - dict(attributes).keys():
            object.__delattr__(value, name)
        for name, item in attributes:
            object.__setattr__(value, name, self.build(item))
