"""Gives each request its own version of what requests share: the model, the user's globals, the random generators.

At the end of a turn, whatever differs from the state between requests is taken out and kept for that request.
"""

import collections
import itertools
import operator
import random
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...graphs.module_state import MOST_WATCHED_ITEMS
from ...pipeline import Pipeline
from ...values.discovery import data_globals, walk
from ...values.tree import slots_of
from ..users_code import is_users

_MISSING = object()
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, Iterator)
_version_of = operator.attrgetter("_version")


class RandomState:
    """That of the global generators, when this is made."""

    def __init__(self) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)


class _Holder:
    """Something whose content can be read and put back."""

    def __init__(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], None]) -> None:
        self.read, self.write = read, write
        self.usual = read()

    def change(self) -> list[Any] | None:
        now = self.read()
        return None if len(now) == len(self.usual) and all(map(operator.is_, now, self.usual)) else now


Changes = list[tuple[_Holder, list[Any]]]


class SharedState:
    """All that can be reached from the model and from the user's own Python modules, as it is when this is made."""

    def __init__(self, pipeline: Pipeline, namespaces: Iterable[dict[str, Any]]) -> None:
        self.obstacle: str | None = None
        """Why requests cannot be kept apart."""
        self._holders: list[_Holder] = []
        self._sized: list[Collection[Any]] = []
        self._views: list[Iterable[Any]] = []
        self._getters: list[Callable[[], Any]] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self._arrays: dict[str, np.ndarray[Any, Any]] = {}
        roots = {"model": pipeline.model, **pipeline.steps}
        for space in {id(space): space for space in (*namespaces, *_globals_of_steps(pipeline))}.values():
            self._add_table(space)
            own_code = {name: value for name, value in space.items() if _is_made_in(value, space.get("__name__"))}
            for name, value in (own_code | data_globals(space)).items():
                roots[f"{space.get('__name__')}:{name}" if name in roots else name] = value
        for name, cls in [(name, cls) for name, cls in roots.items() if isinstance(cls, type)]:
            self._add_class(cls)
            roots |= {f"{name}.{key}": value for key, value in data_globals(vars(cls)).items()}
        for path, value in walk(roots):
            self._add(path, value)
        self._sizes, self._objects = list(map(len, self._sized)), self._current_objects()
        self._writes = self._current_writes()

    def take_changes(self) -> Changes:
        """Leaves the usual state."""
        has_same_sizes = list(map(len, self._sized)) == self._sizes
        if has_same_sizes and all(map(operator.is_, self._current_objects(), self._objects)):
            return []
        changes = [(holder, content) for holder in self._holders if (content := holder.change()) is not None]
        for holder, _ in changes:
            holder.write(holder.usual)
        return changes

    def apply(self, changes: Changes) -> None:
        for holder, content in changes:
            holder.write(content)

    def written_in_place(self) -> str | None:
        """Why that cannot be undone, if it has happened."""
        if (writes := self._current_writes()) == self._writes:
            return None
        paths = [*self._tensors, *self._tensors, *self._arrays]
        path = next(path for path, now, usual in zip(paths, writes, self._writes, strict=True) if now != usual)
        return f"a call writes into {path!r}, which all requests share"

    def _current_objects(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._views), *(get() for get in self._getters)]

    def _current_writes(self) -> list[Any]:
        tensors, arrays = self._tensors.values(), self._arrays.values()
        return [*map(_version_of, tensors), *map(torch.Tensor.data_ptr, tensors), *map(np.ndarray.tobytes, arrays)]

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, _LOCKS + _GENERATORS):
            what = "a lock" if isinstance(value, _LOCKS) else "a generator or an open file"
            self.obstacle = self.obstacle or f"{path!r} is {what} that all requests share"
        elif isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not (value.is_inference() or torch.nn.parameter.is_lazy(value)):
                self._tensors[path] = value
        elif isinstance(value, np.ndarray):
            self._arrays |= {path: value} if value.size <= MOST_WATCHED_ITEMS else {}
        elif not isinstance(value, type | types.ModuleType):
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, dict | list | set | collections.deque) and len(value) <= MOST_WATCHED_ITEMS:
            self._add_table(value) if isinstance(value, dict) else self._add_items(value)
        if isinstance(table := getattr(value, "__dict__", None), dict):
            self._add_table(table)
        for table in (value._parameters, value._buffers, value._modules) if isinstance(value, torch.nn.Module) else ():
            self._add_table(table)
        for name, _ in slots_of(type(value)):  # type: ignore[arg-type]
            self._add_attribute(value, name)
        for cell in value.__closure__ or () if type(value) is types.FunctionType else ():
            self._add_attribute(cell, "cell_contents")

    def _watch(self, container: Collection[Any], *views: Iterable[Any]) -> None:
        self._sized.append(container)
        self._views += views if len(container) else ()

    def _add_table(self, table: dict[Any, Any]) -> None:
        plain: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict

        def write(content: list[Any]) -> None:
            _write_table(content, table, plain.__setitem__, plain.__delitem__, table)

        self._watch(table, plain.keys(table), plain.values(table))
        self._holders.append(_Holder(lambda: [*plain.keys(table), *plain.values(table)], write))

    def _add_class(self, cls: type) -> None:
        table = vars(cls)

        def write(content: list[Any]) -> None:
            _write_table(content, table, type.__setattr__, type.__delattr__, cls)

        self._watch(table, table.values())
        self._holders.append(_Holder(lambda: [*table, *table.values()], write))

    def _add_items(self, items: Any) -> None:
        def write(content: list[Any]) -> None:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(content)

        self._watch(items, items)
        self._holders.append(_Holder(lambda: list(items), write))

    def _add_attribute(self, owner: Any, name: str) -> None:
        def get() -> Any:
            try:
                return getattr(owner, name)
            except (AttributeError, ValueError):  # An empty slot or cell.
                return _MISSING

        def write(content: list[Any]) -> None:
            delattr(owner, name) if content[0] is _MISSING else object.__setattr__(owner, name, content[0])

        self._getters.append(get)
        self._holders.append(_Holder(lambda: [get()], write))


def _write_table(
    content: list[Any], table: Mapping[Any, Any], put: Callable[..., None], drop: Callable[..., None], owner: Any
) -> None:
    """`content` is its keys, then its values."""
    wanted = dict(zip(content[: len(content) // 2], content[len(content) // 2 :], strict=True))
    # Python imports a module once, so the name that the import made has to stay.
    for key in [key for key in table if key not in wanted and not isinstance(table[key], types.ModuleType)]:
        drop(owner, key)
    for key, value in wanted.items():
        if key not in table or table[key] is not value:
            put(owner, key, value)


def _globals_of_steps(pipeline: Pipeline) -> list[dict[str, Any]]:
    """Those of a function that was saved with a live object belong to no Python module."""
    functions = [getattr(step, "function", step) for step in pipeline.steps.values()]
    return [f.__globals__ for f in functions if isinstance(f, types.FunctionType) and is_users(f.__code__.co_filename)]


def _is_made_in(value: Any, module_name: str | None) -> bool:
    return isinstance(value, type | types.FunctionType) and value.__module__ == module_name
