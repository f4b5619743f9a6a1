"""Lets the annotations and defaults of the first step decide the entry's inputs. The samples fill in the rest.

Every default of the user's `preprocess` or `run` is an input, as those functions are written for clients. A default of
the model's own `forward` is one only if a sample gives it: it is mostly a switch for training or for a library, and as
an input it would rule out an ensemble.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ...host.files import is_installed_code
from ...runtime.pipeline import Pipeline
from ...runtime.specs import Kind, Node
from ...runtime.values.json_types import ANY, find_mismatch
from ...runtime.values.leaves import Column
from ...runtime.values.limits import MAX_NESTING
from .annotations import alternatives, dict_member, json_type, list_item, member_hints, resolve
from .columns import survives_json

# The widest first: a parameter that may be an int or a float is sent as a float.
_SCALARS = (str, bytes, float, int, bool)
_COLUMN_TYPES = {
    str: (Kind.TEXT_ROWS, None),
    bytes: (Kind.BYTES_ROWS, None),
    float: (Kind.NUMBER_ROWS, "float64"),
    int: (Kind.NUMBER_ROWS, "int64"),
    bool: (Kind.NUMBER_ROWS, "bool"),
}


class Signature:
    """What the first step declares about its parameters."""

    def __init__(self, pipeline: Pipeline) -> None:
        step = "preprocess" if "preprocess" in pipeline.steps else "run"
        function = pipeline.function(step)
        self.is_users_step = step in pipeline.steps and not isinstance(function, torch.nn.Module)
        namespace = getattr(_underlying_function(function), "__globals__", {})
        self.is_from_a_library = is_installed_code(namespace.get("__file__") or "")
        self.defaults: dict[str, Any] = {}
        self._hints: dict[str, Any] = {}
        self._contradicted: set[str] = set()
        for name, parameter in pipeline.signature_of(step).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            hint = Any if parameter.annotation is parameter.empty else resolve(parameter.annotation, namespace)
            if parameter.default is not parameter.empty and not name.startswith("_"):
                self.defaults[name] = parameter.default
                hint = _hint_from_default(parameter.default) if hint is Any else hint
            self._hints[name] = hint

    def conform(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Gives a sample's arguments the declared types: a whole number becomes a float, and a list a `Column`."""
        conformed = {name: _conform(value, self._hints.get(name, Any), 0) for name, value in arguments.items()}
        for name, value in conformed.items():
            declared = self.row_type(name)
            if declared and isinstance(value, Column) and find_mismatch(list(value), ("array", declared), name):
                self._contradicted.add(name)
        return conformed

    def row_type(self, name: str) -> Node | None:
        """Gives the JSON type of a list's items, unless a sample has shown the annotation to be wrong."""
        item = list_item(self._hints.get(name, Any))
        if item is None or name in self._contradicted:
            return None
        declared = json_type(item)
        return None if declared == ANY else declared

    def example(self, name: str) -> Any | None:
        """Makes up a value of the type of a parameter that has a default. Gives None if the wire has no such type."""
        hint, default = self._hints[name], self.defaults[name]
        item = list_item(hint)
        if item is not None and json_type(item) != ANY and (column := _as_column([], item)) is not None:
            return column
        for scalar in _SCALARS:
            if scalar in alternatives(hint):
                return scalar()
        is_flat_tuple = type(default) is tuple and all(type(member) in _SCALARS for member in default)
        if is_flat_tuple and default:
            return default
        value = _conform(default, hint, 0)
        return value if isinstance(value, Column) else None


def _underlying_function(function: Callable[..., Any]) -> Any:
    """Finds the function whose globals the annotations refer to."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__:
        function = function.forward
    elif not inspect.isroutine(function):
        function = type(function).__call__
    return inspect.unwrap(function)


def _hint_from_default(default: Any) -> Any:
    return type(default) if type(default) in (*_SCALARS, list) else Any


def _conform(value: Any, hint: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        return value
    if type(value) is int and float in alternatives(hint):
        return float(value)
    if type(value) in (list, tuple) and (item := list_item(hint)) is not None:
        column = _as_column(list(value), item)
        return value if column is None else column
    if type(value) is dict:
        return {key: _conform(member, dict_member(hint, key), depth + 1) for key, member in value.items()}
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, dict | type):
        hints, changed = member_hints(type(value)), copy.copy(value)
        for name, member in vars(value).items():
            vars(changed)[name] = _conform(member, hints.get(name, Any), depth + 1)
        return changed
    return value


def _as_column(rows: list[Any], item: Any) -> Column | None:
    """Makes one input of a list whose items are declared as `item`. Gives None if they cannot travel so."""
    rows = [row.item() if isinstance(row, np.generic) else row for row in rows]
    options, seen = set(alternatives(item)), set(map(type, rows))
    if options == {Any}:
        if not rows:
            return None
        options = seen
    if options == {int, float} or options == {float}:
        options, seen = {float}, seen - {int}
    for scalar, (kind, dtype) in _COLUMN_TYPES.items():
        if options == {scalar}:
            # Where the annotation is wrong, the samples decide.
            return Column(map(scalar, rows), kind, dtype) if seen <= options else None
    if json_type(item) is None or not survives_json(rows):
        return None
    return Column(rows, Kind.JSON_ROWS)
