"""Measures the objects that a sequence has made, and undoes what a failed request did to them."""

import collections
import sys
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from ..values.limits import MAX_SEQUENCE_BYTES
from .cells import Cell, is_dense, unexpanded
from .walker import Scope, walk

_OTHER_OBJECT_BYTES = 32
_SCOPE = Scope(is_thorough=True, max_copied_bytes=MAX_SEQUENCE_BYTES)


class OwnObjects:
    """All that some values reach, as it is when this is made, less the objects whose id is among the `shared`.

    One is made after each request and seldom asked for changes, so unlike a `Snapshot` it prepares no quick check. It
    stops once it is past a sequence's limit, as such state is refused.
    """

    def __init__(self, values: list[Any], shared: Container[int] = ()) -> None:
        self.size_in_bytes = 0
        """Roughly, of all the values that were reached. A view counts by its own size, whatever it is a part of."""
        self.viewed_storages: dict[int, int] = {}
        """By address, the size of each storage that is larger than a tensor that keeps it alive."""
        self._cells: list[Cell] = []
        for place in walk([("", value) for value in values], _SCOPE, shared):
            if not place.is_repeat:
                self._measure(place.value)
            self._cells += place.cells
            if self.size_in_bytes > MAX_SEQUENCE_BYTES:
                break

    def restore(self) -> None:
        """Undoes every change."""
        for cell in [cell for cell in self._cells if cell.has_changed()]:
            cell.restore()

    def _measure(self, value: Any) -> None:
        if not issubclass(type(value), torch.Tensor):
            self.size_in_bytes += _size_of(value)
        elif is_dense(value):
            storage = value.untyped_storage()
            self.size_in_bytes += unexpanded(value).nbytes
            if storage.nbytes() > value.nbytes:
                self.viewed_storages[storage.data_ptr()] = storage.nbytes()


class HeldMemory:
    """Adds up what several sequences hold. A storage that many of them view, such as a batch's cache, counts once.

    Those at the `free` addresses belong to the model, and do not count.
    """

    def __init__(self, free: Container[int]) -> None:
        self.total_bytes = 0
        self._free = free
        self._viewers: collections.Counter[tuple[int, int]] = collections.Counter()

    def viewed_bytes(self, own: OwnObjects) -> int:
        """Returns the size of the storages that one sequence's views keep alive."""
        return sum(size for address, size in own.viewed_storages.items() if address not in self._free)

    def replace(self, old: OwnObjects, new: OwnObjects) -> None:
        self.total_bytes += new.size_in_bytes - old.size_in_bytes
        for address, size in new.viewed_storages.items():
            if not self._viewers[address, size] and address not in self._free:
                self.total_bytes += size
            self._viewers[address, size] += 1
        for address, size in old.viewed_storages.items():
            self._viewers[address, size] -= 1
            if not self._viewers[address, size]:
                del self._viewers[address, size]
                self.total_bytes -= 0 if address in self._free else size


def _size_of(value: Any) -> int:
    if issubclass(type(value), np.ndarray):
        return int(value.nbytes)
    if type(value) in (str, bytes, list, dict, set, tuple, collections.deque):
        return sys.getsizeof(value)
    return _OTHER_OBJECT_BYTES
