"""Reads the globals of the libraries that a model's classes come from.

Transformers, for one, enters each model in a table when it is constructed. Unpickling runs no constructor.
"""

import collections
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..runtime.registrations import Place, Registration
from ..runtime.values.discovery import find_modules, walk
from .files import is_installed_code

# Their globals belong to the process, and their objects are made to be pickled.
_FOUNDATIONS = {"torch", "numpy", "sympy", "scipy", "pandas", "aitune_triton", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Global:
    """A global of a Python module, or an attribute of one."""

    place: Place
    value: Any
    names: tuple[str, ...]
    """What code has to mention in order to read it."""


def is_library(module: Any) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    name, file = vars(module).get("__name__"), vars(module).get("__file__")
    return isinstance(name, str) and isinstance(file, str) and not is_foundation(name) and is_installed_code(file)


def is_foundation(module_name: str) -> bool:
    return module_name.partition(".")[0] in _FOUNDATIONS


def libraries_of(model: Any) -> list[types.ModuleType]:
    """Lists the imported modules of each library that defines a class of the model."""
    classes = {type(value) for _, value in walk({"": model})}
    packages = {str(base.__module__).partition(".")[0] for cls in classes for base in cls.__mro__}
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
    return list(filter(is_library, modules))


def globals_of(module: types.ModuleType) -> Iterator[Global]:
    """Lists a module's globals, with the attributes of its own classes and objects.

    Only types are asked: a lazy module or a proxy imports, warns or raises when anything is read from it.
    """
    home = vars(module)["__name__"]
    for name, value in _public(vars(module)):
        yield Global((home, name), value, (name,))
        cls = type(value)
        if issubclass(cls, type):
            if vars(value).get("__module__") == home:
                yield from (Global((home, name, key), item, (name, key)) for key, item in _public(vars(value)))
        elif cls.__module__ in (home, "weakref", collections.__name__) and cls.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            yield from (Global((home, name, key), item, (name,)) for key, item in _public(attributes))


def _public(table: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in list(table.items()) if isinstance(name, str) and name[:2] != "__"]


class ModelKeys:
    """The keys under which a library may register a model: its modules, their classes, and those classes' names."""

    def __init__(self, model: Any) -> None:
        self._modules = [found.module for found in find_modules(model).values()]
        classes = {cls for cls in map(type, self._modules) if not is_foundation(cls.__module__)}
        self._identities = {id(key) for key in (*self._modules, *classes)}
        self._names = {name for cls in classes for name in (str(cls), f"{cls.__module__}.{cls.__qualname__}")}

    def __contains__(self, key: object) -> bool:
        return id(key) in self._identities or (type(key) is str and key in self._names)


def registrations_of(model: Any) -> list[Registration]:
    """Lists the entries that the model's libraries keep about it."""
    keys = ModelKeys(model)
    found: dict[int, Registration] = {}
    for module in libraries_of(model):
        for item in globals_of(module):
            if not issubclass(type(item.value), dict) or id(item.value) in found:
                continue
            if entries := {key: value for key, value in dict.items(item.value) if key in keys}:
                found[id(item.value)] = Registration(item.place, entries)
    return list(found.values())
