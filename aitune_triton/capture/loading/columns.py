"""Finds the lists in the samples that are columns: those of numbers or records whose length varies."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ...runtime.values.leaves import Column
from ...runtime.values.limits import MAX_NESTING

Call = dict[str, Any]
_SAMPLES_READ_AHEAD = 256


def with_columns(calls: Iterable[Call], notes: list[str]) -> Iterator[Call]:
    """Yields the same calls, with each list whose length varies as a `Column`. Adds a note on each other list."""
    lengths: dict[str, set[int]] = {}

    def measure(path: str, rows: list[Any]) -> list[Any]:
        lengths.setdefault(path, set()).add(len(rows))
        return rows

    rest, ahead = iter(calls), list[Call]()
    for call in rest:
        _each_plain_list(call, "", measure)
        if not lengths:
            yield call
            continue
        ahead.append(copy.deepcopy(call))  # The next sample may reuse its memory.
        if len(ahead) == _SAMPLES_READ_AHEAD:
            break
    columns = {path for path, seen in lengths.items() if len(seen) > 1}
    notes += [
        f"{path!r} has {min(lengths[path])} items in every sample, so each is an input of its own. "
        "To serve it as a column of any length, annotate it as a list, or give samples of different lengths."
        for path in lengths
        if path not in columns
    ]
    for call in itertools.chain(ahead, rest):
        yield with_these_columns(call, columns)


def with_these_columns(call: Call, columns: Collection[str]) -> Call:
    """Returns the call with the lists at these paths as `Column`s."""
    marked: Call = _each_plain_list(call, "", lambda path, rows: Column(rows) if path in columns else rows)
    return marked


def _each_plain_list(value: Any, path: str, change: Callable[[str, list[Any]], list[Any]]) -> Any:
    """Copies a nested value, with `change` applied to each list that could be a column."""

    def inner(key: object, item: Any) -> Any:
        return _each_plain_list(item, f"{path}.{key}" if path else str(key), change)

    if path.count(".") > MAX_NESTING:
        return value
    if type(value) is list and _could_be_a_column(value):
        return change(path, value)
    if type(value) in (list, tuple):
        return type(value)(inner(index, item) for index, item in enumerate(value))
    if type(value) is dict:
        return {key: inner(key, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, dict | type):
        changed = copy.copy(value)
        vars(changed).update({name: inner(name, item) for name, item in vars(value).items()})
        return changed
    return value


def _could_be_a_column(rows: list[Any]) -> bool:
    """Tells whether a list holds numbers or records. A list of text is one input anyway."""
    if all(isinstance(row, str) for row in rows):
        return False
    if all(type(row) in (int, float) for row in rows):
        return True
    return survives_json(rows)


def survives_json(rows: list[Any]) -> bool:
    """Tells whether a list is the same after a trip through JSON."""
    try:
        return bool(json.loads(json.dumps(rows)) == rows)
    except (TypeError, ValueError, RecursionError):
        return False
