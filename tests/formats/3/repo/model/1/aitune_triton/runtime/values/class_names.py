"""Classes as text, so that a structure can be stored as JSON."""

import functools
import importlib
from typing import Any


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class ClassTable:
    """Finds a class by its name: among those that it has seen, else by import."""

    def __init__(self) -> None:
        # A class defined inside a function or a notebook cannot be imported.
        self.seen: dict[str, type] = {}

    def add(self, cls: type) -> str:
        name = name_of(cls)
        self.seen[name] = cls
        return name

    def find(self, name: str) -> Any:
        if name not in self.seen:
            module, qualified = name.split(":")
            found: Any = functools.reduce(getattr, qualified.split("."), importlib.import_module(module))
            self.seen[name] = found
        return self.seen[name]
