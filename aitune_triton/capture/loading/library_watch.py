"""Notices when loading changes a global of a library that the model's `forward` can read."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from ...host.library_globals import ModelKeys, globals_of, is_foundation, is_library, libraries_of
from ...runtime.registrations import Place
from ...runtime.state.walker import names_in
from ...runtime.values.discovery import find_modules

_IMPORTED = (type, types.ModuleType, types.FunctionType)
_PLAIN = (type(None), bool, int, float, str, bytes)
_ABSENT = object()


class LibraryWatch:
    """Compares the libraries' globals after `load_model()` with what they were before it."""

    def __init__(self) -> None:
        self._before: dict[Place, tuple[Any, dict[Any, Any]]] = {}
        self._modules: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the globals of each library: now, or else as soon as it has been imported."""
        for module in list(sys.modules.values()):
            self._note(module)
        execute = SourceFileLoader.exec_module

        def execute_and_note(loader: SourceFileLoader, module: types.ModuleType) -> None:
            execute(loader, module)
            self._note(module)

        SourceFileLoader.exec_module = execute_and_note  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            del SourceFileLoader.exec_module

    def _note(self, module: Any) -> None:
        if is_library(module):
            self._modules.add(vars(module)["__name__"])
            self._before.update((item.place, (item.value, _entries_of(item.value))) for item in globals_of(module))

    def first_effect(self, model: Any) -> str | None:
        """Describes a change that a saved model would lack. A registration is none, as it is saved too."""
        read, keys = _names_read_by(model), ModelKeys(model)
        noted = [module for module in libraries_of(model) if vars(module)["__name__"] in self._modules]
        for item in (item for module in noted for item in globals_of(module) if read.issuperset(item.names)):
            value, entries = self._before.get(item.place, (_ABSENT, {}))
            if value is _ABSENT and issubclass(type(item.value), _IMPORTED):
                continue
            if not _is_same(item.value, value):
                return f"sets {'.'.join(item.place)}"
            for key, entry in _entries_of(item.value).items():
                is_saved = key in keys and key not in entries and issubclass(type(item.value), dict)
                if not (is_saved or _is_same(entry, entries.get(key, _ABSENT))):
                    return f"changes {'.'.join(item.place)}"
        return None


def _entries_of(value: Any) -> dict[Any, Any]:
    """Copies what a dict, list or set holds. Anything else holds nothing."""
    if issubclass(type(value), dict):
        return dict(dict.items(value))
    if issubclass(type(value), list):
        return dict(enumerate(list.__iter__(value)))
    return dict.fromkeys(set.__iter__(value)) if issubclass(type(value), set) else {}


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _PLAIN and first == second)


def _names_read_by(model: Any) -> set[str]:
    """Collects the names in each module's `forward`, and in the methods and global functions that those name."""
    classes = {type(found.module) for found in find_modules(model).values()}
    pending: list[tuple[type, Any]] = [(cls, cls.forward) for cls in classes]
    seen: set[tuple[type, types.FunctionType]] = set()
    names = {base.__name__ for cls in classes for base in cls.__mro__}
    while pending:
        cls, function = pending.pop()
        if type(function) is not types.FunctionType or (cls, function) in seen:
            continue
        seen.add((cls, function))
        pending.append((cls, vars(function).get("__wrapped__")))
        if is_foundation(function.__globals__.get("__name__", "")):
            continue
        mentioned = set(names_in(function.__code__))
        names |= mentioned
        pending += [(cls, function.__globals__.get(name)) for name in mentioned]
        methods = [inspect.getattr_static(cls, name, None) for name in mentioned if not name.startswith("__")]
        pending += [(cls, method.fget if type(method) is property else method) for method in methods]
    return names
