"""Measures the objects that a sequence has made, and undoes what a failed request did to them."""

import collections
import sys
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from .cells import Cell, is_dense
from .walker import Scope, walk

_OTHER_OBJECT_BYTES = 32


class OwnObjects:
    """All that some values reach, as it is when this is made, less the objects whose id is among the `shared`.

    One is made after each request and seldom asked for changes, so unlike a `Snapshot` it prepares no quick check.
    """

    def __init__(self, values: list[Any], shared: Container[int] = ()) -> None:
        self.size_in_bytes = 0
        """Roughly, of all the values that were reached."""
        self._cells: list[Cell] = []
        for place in walk([("", value) for value in values], Scope(is_thorough=True), shared):
            self.size_in_bytes += 0 if place.is_repeat else _size_of(place.value)
            self._cells += place.cells

    def restore(self) -> None:
        """Undoes every change, as far as it can be undone."""
        for cell in [cell for cell in self._cells if cell.has_changed()]:
            cell.restore()


def _size_of(value: Any) -> int:
    if issubclass(type(value), torch.Tensor):
        return int(value.untyped_storage().nbytes()) if is_dense(value) else 0
    if issubclass(type(value), np.ndarray):
        return int(value.nbytes)
    if type(value) in (str, bytes, list, dict, set, tuple, collections.deque):
        return sys.getsizeof(value)
    return _OTHER_OBJECT_BYTES
