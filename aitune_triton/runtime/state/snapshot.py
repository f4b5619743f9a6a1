"""Notices what a call changes in the model or in the user's globals, and undoes it or sets it aside."""

import bisect
import itertools
import types
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import torch

from ..graphs.stateful_step import entries_passed_in
from .cells import PLAIN, ArrayCell, Cell, GeneratorCell, TensorCell
from .walker import Globals, Scope, names_in, walk
from .watch import Watch

_SEED_STEP = 0x9E3779B97F4A7C15
Changes = list[tuple[Cell, Any]]
"""Cells, each with a content other than its usual one."""


class Snapshot:
    """All that a model and some Python modules reach, as it is when this is made. A global's path is `module:name`.

    `in_full` is None in a build, which compares everything by its content. A server gives the paths of the large
    objects that it needs compared and copied.
    """

    def __init__(
        self,
        model: Any,
        namespaces: Mapping[str, dict[str, Any]],
        in_full: Container[str] | None = None,
        more_roots: Iterable[tuple[str, Any]] = (),
        more_cells: Iterable[Cell] = (),
    ) -> None:
        roots = [("", model), *((f"{name}:", Globals(table)) for name, table in namespaces.items()), *more_roots]
        homes = frozenset(table.get("__name__", name) for name, table in namespaces.items())
        scope = Scope(homes, is_thorough=in_full is None, in_full=in_full or (), ignored=entries_passed_in(model))
        self.objects: dict[int, Any] = {}
        """Each object that was reached, by its id."""
        self._large_paths: list[str] = []
        self.had_lazy_parameters = False
        """They are made by the first call, which cannot be undone."""
        cells: list[Cell] = []
        has_shared_resource = False
        for place in walk(roots, scope):
            cells += place.cells
            if not issubclass(type(place.value), PLAIN):
                self.objects[id(place.value)] = place.value
            if place.is_large:
                self._large_paths.append(place.path)
            has_shared_resource |= place.is_shared_resource
            if issubclass(type(place.value), torch.Tensor) and torch.nn.parameter.is_lazy(place.value):
                self.had_lazy_parameters = True
        self.shared_resource = _resource_in_use(roots, homes, self.objects.values()) if has_shared_resource else None
        """The path of an object, such as an open file or a pool of threads, that requests cannot use in turns."""
        self._watch = Watch([*cells, *more_cells])
        self._generators = [cell for cell in cells if isinstance(cell, GeneratorCell)]
        self.storage_addresses = {c.memory.untyped_storage().data_ptr() for c in cells if isinstance(c, TensorCell)}
        spans = sorted(filter(None, map(_restored_memory, cells)))
        self._starts = [start for start, _ in spans]
        self._ends = list(itertools.accumulate((end for _, end in spans), max))  # A view may lie within another.

    def changes(self) -> dict[str, Any]:
        """Returns the path of each change, with the new value if it has one."""
        return {path: value for cell in self.changed_cells() for path, value in cell.changes().items()}

    def changed_cells(self) -> list[Cell]:
        return self._watch.changed_cells()

    def large_objects_among(self, changes: Iterable[str]) -> set[str]:
        """Returns the paths of the large objects that some changes were made to, or within."""
        prefixes = {path[:end] for path in changes for end, letter in enumerate(f"{path}.") if letter == "."}
        return prefixes.intersection(self._large_paths)

    def seed_generators(self, seed: int) -> None:
        """Seeds the random generators that were reached. Put back as they were, they would repeat their numbers."""
        for number, cell in enumerate(self._generators, 1):
            cell.seed((seed + number * _SEED_STEP) % 2**63)

    def restore(self, paths: Collection[str] | None = None) -> None:
        """Undoes every change, or those at these paths, as far as they can be undone."""
        for cell in self.changed_cells():
            cell.restore(paths)

    def restores_memory_of(self, tensor: torch.Tensor) -> bool:
        """Tells whether undoing a change could overwrite this tensor's values."""
        address = tensor.data_ptr()
        place = bisect.bisect_right(self._starts, address)
        return place > 0 and address < self._ends[place - 1]


def set_aside(cells: Collection[Cell]) -> Changes:
    """Undoes the changes to these cells, and returns them."""
    changes = [(cell, cell.read()) for cell in cells]
    for cell in cells:
        cell.restore()
    return changes


def put_back(changes: Changes) -> None:
    for cell, content in changes:
        cell.write(content)


def _resource_in_use(roots: Collection[tuple[str, Any]], homes: Collection[str], reached: Iterable[Any]) -> str | None:
    """Returns the path of a shared resource, passing over the globals that none of the user's functions mentions.

    Those are left over from loading, such as the `pool` of a `with` statement at the top of a file.
    """
    functions = [value for value in reached if type(value) is types.FunctionType]
    codes = [function.__code__ for function in functions if function.__globals__.get("__name__") in homes]
    mentioned = {name for code in codes for name in names_in(code)}
    tables = [root.table for _, root in roots if type(root) is Globals]
    unmentioned = {id(table): table.keys() - mentioned for table in tables}
    places = walk(roots, Scope(homes, ignored=unmentioned, makes_cells=False))
    return next((place.path for place in places if place.is_shared_resource), None)


def _restored_memory(cell: Cell) -> tuple[int, int] | None:
    if isinstance(cell, TensorCell) and cell.keeps_copy:
        storage = cell.memory.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if isinstance(cell, ArrayCell):
        return cell.array.ctypes.data, cell.array.ctypes.data + cell.array.nbytes
    return None
