"""Finds the cells that have changed, quickly enough to be asked at every call of a graph."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .cells import Cell, Gauges

_FAN_OUT = 16
_version_of = operator.attrgetter("_version")
_flatten = itertools.chain.from_iterable


class Watch:
    """Reads all its cells' gauges at once. Only if those have moved does it ask its parts, and in the end each cell."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells = cells
        self._parts: list[Watch] = []
        if len(cells) > _FAN_OUT:
            size = math.ceil(len(cells) / _FAN_OUT)
            self._parts = [Watch(cells[start : start + size]) for start in range(0, len(cells), size)]
        self._remember()

    def changed_cells(self) -> list[Cell]:
        if self._is_still():
            return []
        if self._parts:
            changed = [cell for part in self._parts for cell in part.changed_cells()]
        else:
            changed = [cell for cell in self._cells if cell.has_changed()]
        if not changed:  # What moved does not count, such as a number that was replaced by an equal one.
            self._remember()
        return changed

    def _remember(self) -> None:
        gauges = self._gauges = Gauges()
        for cell in self._cells:
            cell.add_gauges(gauges)
        # Most containers of a model are its modules' empty tables of hooks, and `any` is the quickest way past them.
        self._empty = [container for container in gauges.sized if not len(container)]
        gauges.sized = [container for container in gauges.sized if len(container)]
        self._figures, self._objects = self._read_figures(), list(self._read_objects())

    def _is_still(self) -> bool:
        try:
            if any(self._empty) or self._read_figures() != self._figures:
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
