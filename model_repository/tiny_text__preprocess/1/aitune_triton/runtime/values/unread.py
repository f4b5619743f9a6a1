"""Stands in for an argument that cannot be copied into a graph, such as a tokenizer that is only handed along.

A call is replayed and traced with the stand-in. If that goes through without anything being read from it, then nothing
but the argument's class can matter, and a graph may answer for any object of that class.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ..specs import Node

# Python looks these up on the class, past `__getattribute__`. Those that the real class lacks stay undefined.
_SPECIAL_METHODS = (
    *("call", "len", "iter", "next", "contains", "getitem", "setitem", "delitem", "enter", "exit", "setattr"),
    *("delattr", "eq", "ne", "lt", "le", "gt", "ge", "hash", "repr", "str", "format", "int", "float", "index", "bool"),
)


class ArgumentReadError(TypeError):
    """The code has read from a stand-in."""


class Unread:
    """The base of the stand-ins. One passes for its class, and raises when anything else is asked of it."""

    real_class: type

    def __init__(self, node: Node) -> None:
        object.__setattr__(self, "node", node)
        object.__setattr__(self, "was_read", False)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return type(self).real_class
        return _read(self)


def stand_in_for(cls: type, node: Node) -> Unread:
    stand_in: Unread = _stand_in_class(cls)(node)
    return stand_in


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), Unread)


def node_of(stand_in: Unread) -> Node:
    node: Node = object.__getattribute__(stand_in, "node")
    return node


@contextlib.contextmanager
def leaving_unread(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Raises `ArgumentReadError` if a stand-in among the arguments was read, even if the code caught the error."""
    try:
        yield
    finally:
        for name, value in arguments.items():
            if is_stand_in(value) and object.__getattribute__(value, "was_read"):
                raise ArgumentReadError(f"it reads its argument {describe(name, type(value).real_class)}")


def describe(name: str, cls: type) -> str:
    return f"{name!r}, a {cls.__name__}, which cannot be copied into a graph"


@functools.cache
def _stand_in_class(cls: type) -> type:
    defined = {name for base in cls.__mro__ for name, value in vars(base).items() if value is not None}
    methods = {f"__{name}__": _read for name in _SPECIAL_METHODS if f"__{name}__" in defined}
    return type(cls.__name__, (Unread,), {"real_class": cls, **methods})


def _read(stand_in: Unread, *_args: object, **_kwargs: object) -> NoReturn:
    object.__setattr__(stand_in, "was_read", True)
    raise ArgumentReadError(f"the code reads a {type(stand_in).__name__}, which cannot be copied into a graph")
