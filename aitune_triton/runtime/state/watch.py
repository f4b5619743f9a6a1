"""Finds the cells that have changed, quickly enough to be asked at every call of a graph."""

import collections
import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .cells import Cell, Gauges

_FAN_OUT = 16
_OFTEN, _MAX_VOLATILE_CELLS = 16, 8
_version_of = operator.attrgetter("_version")
_flatten = itertools.chain.from_iterable
_DICTS_HAVE_VERSIONS = sys.version_info < (3, 13)
"""From then on, an object's attributes may lie in the object itself, where a write can pass its dict by."""


class Watch:
    """Watches some cells. The few that change all the time, such as a sequence's state, are asked one by one.

    Left among the others, they would fail the quick check at each call, and have to be searched for.
    """

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._order = {cell: index for index, cell in enumerate(cells)}
        self._times_changed: collections.Counter[Cell] = collections.Counter()
        self._volatile: list[Cell] = []
        self._steady = _Group(cells)

    def changed_cells(self) -> list[Cell]:
        """Returns the cells that do not hold their usual content, in the order in which they were given."""
        found = self._steady.changed_cells()
        changed = found + [cell for cell in self._volatile if cell.has_changed()]
        if found and len(self._volatile) + len(found) <= _MAX_VOLATILE_CELLS:
            self._times_changed.update(found)
            # All of them at once, as a group must be made of cells that have not changed.
            if any(self._times_changed[cell] >= _OFTEN for cell in found):
                self._set_apart(found)
        return sorted(changed, key=self._order.__getitem__)

    def _set_apart(self, cells: list[Cell]) -> None:
        volatile = [*self._volatile, *cells]
        others = [cell for cell in self._order if cell not in volatile]
        steady = _Group(others)
        # What another thread has changed meanwhile would pass for usual.
        if not any(cell.has_changed() for cell in others):
            self._volatile, self._steady = volatile, steady


class _Group:
    """Reads all its cells' gauges at once. Only if those have moved does it ask its parts, and in the end each cell."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells = cells
        self._figures: list[Any] | None = None
        self._parts: list[_Group] = []
        if len(cells) > _FAN_OUT:
            size = math.ceil(len(cells) / _FAN_OUT)
            self._parts = [_Group(cells[start : start + size]) for start in range(0, len(cells), size)]
        self._remember()

    def changed_cells(self) -> list[Cell]:
        if self._is_still():
            return []
        if changed := self._ask_each():
            return changed
        self._remember()  # What moved does not count, such as a number that was replaced by an equal one.
        if changed := self._ask_each():  # Another thread has just changed these, so what was remembered is not usual.
            self._figures = None
        return changed

    def _ask_each(self) -> list[Cell]:
        if self._parts:
            return [cell for part in self._parts for cell in part.changed_cells()]
        return [cell for cell in self._cells if cell.has_changed()]

    def _remember(self) -> None:
        gauges = self._gauges = Gauges()
        for cell in self._cells:
            cell.add_gauges(gauges)
        # Most containers of a model are its modules' empty tables of hooks, and `any` is the quickest way past them.
        self._empty = [container for container in gauges.sized if not len(container)]
        gauges.sized = [container for container in gauges.sized if len(container)]
        self._tables = _Tables(gauges.tables)
        self._figures, self._objects = self._read_figures(), list(self._read_objects())

    def _is_still(self) -> bool:
        try:
            if any(self._empty) or not self._tables.are_still() or self._read_figures() != self._figures:
                return False
            return all(map(operator.is_, self._read_objects(), self._objects))
        except (AttributeError, ValueError):  # A slot or a variable was emptied.
            return False

    def _read_figures(self) -> list[Any]:
        gauges = self._gauges
        return [
            *map(len, gauges.sized),
            *_flatten(gauges.keys),
            *map(_version_of, gauges.tensors),
            *map(torch.Tensor.data_ptr, gauges.tensors),
            *[get() for get in gauges.getters],
        ]

    def _read_objects(self) -> Any:
        gauges = self._gauges
        return itertools.chain(_flatten(gauges.items), map(getattr, gauges.owners, gauges.attribute_names))


class _Tables:
    """Watches plain dicts that are not empty. Their entries are read only if Python has counted a write to one."""

    def __init__(self, tables: Sequence[dict[Any, Any]]) -> None:
        self._tables = tables
        self._versions = self._read_versions()  # First, so that no write between the two is missed.
        self._keys, self._values = self._read_keys(), list(self._read_values())

    def are_still(self) -> bool:
        versions = self._read_versions()
        if versions and versions == self._versions:
            return True
        if self._read_keys() != self._keys or not all(map(operator.is_, self._read_values(), self._values)):
            return False
        self._versions = versions
        return True

    def _read_versions(self) -> list[int]:
        return list(map(torch._C._dynamo.guards.dict_version, self._tables)) if _DICTS_HAVE_VERSIONS else []

    def _read_keys(self) -> list[Any]:
        return [*map(len, self._tables), *_flatten(self._tables)]

    def _read_values(self) -> Iterator[Any]:
        return _flatten(map(dict.values, self._tables))
