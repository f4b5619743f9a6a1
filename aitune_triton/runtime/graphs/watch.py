"""The quick test, before each call of a graph, that nothing has moved which its trace read."""

import enum
import gc
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from . import dict_versions

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, torch.dtype, torch.device)
_version_of = operator.attrgetter("_version")


class Watch:
    """Filled with the places to look at, and then started."""

    def __init__(self) -> None:
        self.entries: list[tuple[Mapping[str, Any], str]] = []
        self.sized: dict[int, Collection[Any]] = {}
        """By their ids, the containers whose length counts. Those of `entries` and `views` are among them."""
        self.views: list[tuple[Collection[Any], Iterable[Any]]] = []
        self.getters: list[Callable[[], Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.small_arrays: list[np.ndarray[Any, Any]] = []

    def start(self) -> None:
        dicts = {key: table for key, container in self.sized.items() if (table := _dict_of(container)) is not None}
        self._in_dicts, self._elsewhere = (
            _Contents(self, keys) for keys in (dicts.keys(), self.sized.keys() - dicts.keys())
        )
        self._read_versions = dict_versions.version_reader(list(dicts.values()))
        self._versions, self._got, self._figures = self._read_versions(), self._get(), self._of_tensors()

    def has_moved(self) -> bool:
        try:
            # A write may be to a name that the trace did not read, or put back an equal value.
            if (versions := self._read_versions()) != self._versions:
                if self._in_dicts.have_moved():
                    return True
                self._versions = versions
            if self._elsewhere.have_moved() or not _are_same(self._get(), self._got):
                return True
        except (KeyError, AttributeError, ValueError):  # Something was deleted.
            return True
        return self._of_tensors() != self._figures

    def _get(self) -> list[Any]:
        return [get() for get in self.getters]

    def _of_tensors(self) -> list[Any]:
        versions, places = map(_version_of, self.tensors), map(torch.Tensor.data_ptr, self.tensors)
        return [*versions, *places, *map(np.ndarray.tobytes, self.small_arrays)]


class _Contents:
    """What some of a watch's containers hold."""

    def __init__(self, watch: Watch, ids: Collection[int]) -> None:
        self._containers = [watch.sized[key] for key in ids]
        self._tables = [table for table, _ in watch.entries if id(table) in ids]
        self._keys = [key for table, key in watch.entries if id(table) in ids]
        self._views = [view for container, view in watch.views if id(container) in ids]
        self._lengths, self._objects = list(map(len, self._containers)), self._current_objects()

    def have_moved(self) -> bool:
        if list(map(len, self._containers)) != self._lengths:
            return True
        return not _are_same(self._current_objects(), self._objects)

    def _current_objects(self) -> list[Any]:
        return [*map(operator.getitem, self._tables, self._keys), *itertools.chain.from_iterable(self._views)]


def _dict_of(container: object) -> dict[Any, Any] | None:
    """The dict with a version that holds its items, if there is one."""
    if type(container) is types.MappingProxyType:  # The attributes of a class.
        (container,) = gc.get_referents(container)
    return container if isinstance(container, dict) and dict_versions.ARE_KEPT else None


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return all(map(operator.is_, first, second)) or all(map(_is_same, first, second))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, PLAIN) and bool(first == second))
