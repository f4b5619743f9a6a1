"""A graph freezes all that its trace read. This notices when any of that is no longer what it was.

The build notes every name that the traced code mentions, and those names are followed from the module. What is found
has a digest, which has to be the one from the build. What no digest describes has to be the very object that it was
when the guard was made.
"""

import functools
import os
import types
from collections.abc import Collection
from typing import Any

import torch

from ..graphs.stateful_step import entries_passed_in
from ..specs import Reads
from .cells import ValueCell, version_of
from .digest import digest_of
from .walker import Scope, walk
from .watch import Watch

CHANGED_STATE = "an attribute, global or weight that the code reads is not as it was when it was tuned"

ENVIRONMENT_PREFIX = "$"
"""Among the names, it marks a variable of the environment."""

_MAX_VERDICTS = 64


class ReadState:
    """All that can be reached from a module by some names, as it is now."""

    def __init__(self, module: torch.nn.Module, names: Collection[str], homes: Collection[str]) -> None:
        variables = [
            ValueCell(name, functools.partial(os.environ.get, name.removeprefix(ENVIRONMENT_PREFIX)), _never_written)
            for name in sorted(names)
            if name.startswith(ENVIRONMENT_PREFIX)
        ]
        roots = [("", module), *((variable.path, variable.usual) for variable in variables)]
        places = list(walk(roots, Scope(frozenset(homes), frozenset(names), ignored=entries_passed_in(module))))
        self.digest = digest_of(places)
        self.data_names = {place.path.rpartition(".")[2] for place in places if _is_data(place.value)}
        """The names under which data was found, rather than code."""
        self._undescribed = [place.value for place in places if not place.is_described]
        self.identities = list(map(_identity_of, self._undescribed))
        """Stands for what the digest does not describe. The objects are held, so that no other gets their ids."""
        self._watch = Watch([*variables, *(cell for place in places for cell in place.cells)])

    def has_moved(self) -> bool:
        return bool(self._watch.changed_cells())

    def changes(self) -> dict[str, Any]:
        """Returns the path of each change, with the new value if it has one."""
        return {path: value for cell in self._watch.changed_cells() for path, value in cell.changes().items()}


def _is_plain(value: Any) -> bool:
    """Tells whether its `repr` says all about a value. None does not: it also stands for an entry that was removed."""
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in (bool, int, float, str) for item in items)


def _never_written(_: object) -> None:
    raise NotImplementedError


def _is_data(value: Any) -> bool:
    return not callable(value) and not issubclass(type(value), types.ModuleType)


def _identity_of(value: Any) -> object:
    if (
        issubclass(type(value), torch.Tensor)
        and value.layout == torch.strided
        and not torch.nn.parameter.is_lazy(value)
    ):
        return value.data_ptr(), value.stride(), version_of(value)
    return id(value)


class FrozenState:
    """Tells whether a module, and all else that its trace read, is as it was when it was traced."""

    def __init__(self, module: torch.nn.Module, reads: Reads) -> None:
        self._read = functools.partial(ReadState, module, reads.names, reads.homes)
        self._digest = reads.digest
        self._first = self._last = self._read()
        self._verdicts: dict[str, bool] = {}

    def has_changed(self) -> bool:
        changes = self._first.changes()
        if not changes:
            return self._first.digest != self._digest
        if not all(map(_is_plain, changes.values())):
            return self._differs_when_read()
        # Requests that switch between a few settings, such as adapters, would otherwise each pay for a whole walk.
        key = repr(changes)
        if key not in self._verdicts:
            if len(self._verdicts) == _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = self._differs_when_read()
        return self._verdicts[key]

    def _differs_when_read(self) -> bool:
        if self._last.has_moved():
            self._last = self._read()
        is_same = self._last is self._first or self._last.identities == self._first.identities
        return not (is_same and self._last.digest == self._digest)
