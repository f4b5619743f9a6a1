"""Requests and results as named arrays, and back.

A leaf is what one wire tensor carries. Its name is its path, joined by dots. Arrays here have
the shapes that Python sees; `wire` adds the axes that Triton wants.
"""

import collections
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..specs import Field, Kind, Node
from .class_names import ClassTable
from .frames import columns_of, frame_of, is_frame
from .json_types import find_mismatch
from .limits import MAX_NESTING, MAX_TENSORS
from .refusal import RefusedError
from .wire import Array, Arrays

ABSENT: Node = ("absent",)
ROW_KINDS = (Kind.TEXT_ROWS, Kind.BYTES_ROWS, Kind.JSON_ROWS)
LIST_KINDS = (*ROW_KINDS, Kind.NUMBER_ROWS)
"""Python sees a list, with one item a row."""


class Column(list[Any]):
    """A list in a sample that is one input of any length, not one input for each item.

    `kind` and `dtype` come from an annotation. Without them, the items decide.
    """

    def __init__(self, rows: Iterable[Any] = (), kind: Kind | None = None, dtype: str | None = None) -> None:
        super().__init__(rows)
        self.kind = kind
        self.dtype = dtype


class UnsupportedValueError(TypeError):
    """A value that has no form on the wire."""


def split(value: Any, name: str, classes: ClassTable, is_result: bool = False) -> tuple[Node, dict[str, Any]]:
    """Returns the structure of a value, and its leaves by name. A whole result has the name ""."""
    leaves: dict[str, Any] = {}

    def visit(item: Any, path: str, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise UnsupportedValueError(f"{path[:60]}... is nested more than {MAX_NESTING} deep")
        if item is None:
            return ("none",)
        if kind_of(item, is_result) is not None:
            path = path or "output"
            if path in leaves:
                raise UnsupportedValueError(f"two values would be named {path!r}; rename one")
            if len(leaves) == MAX_TENSORS:
                raise UnsupportedValueError(f"{name or 'the result'} holds more than {MAX_TENSORS} values; stack them")
            leaves[path] = item
            return ("leaf", path)
        if is_frame(item):
            return ("frame", "", tuple(visit_columns(item, path, depth)))
        if isinstance(item, list | tuple):
            children = tuple(
                visit(child, f"{path}.{i}" if path else f"output_{i}", depth + 1) for i, child in enumerate(item)
            )
            return ("sequence", classes.add(type(item)), children)
        if isinstance(item, Mapping):
            form, pairs = "mapping", list(item.items())
        elif dataclasses.is_dataclass(item):
            form, pairs = "dataclass", [(field.name, getattr(item, field.name)) for field in dataclasses.fields(item)]
        else:
            raise UnsupportedValueError(
                f"{path or 'the result'} is a {type(item).__name__}; use tensors, NumPy arrays, numbers, "
                "list[str] or list[bytes], in dicts, tuples, lists or dataclasses"
            )
        if not all(isinstance(key, str | int) for key, _ in pairs):
            raise UnsupportedValueError(f"the keys of {path or 'the result'} must be strings or integers")
        members = tuple((key, visit(child, f"{path}.{key}" if path else str(key), depth + 1)) for key, child in pairs)
        return (form, classes.add(dict if isinstance(item, collections.defaultdict) else type(item)), members)

    def visit_columns(frame: Any, path: str, depth: int) -> Iterator[tuple[Any, Node]]:
        for key, content, dtype in columns_of(frame):
            place = f"{path}.{key}" if path else str(key)
            if content is None or not isinstance(key, str | int):
                raise UnsupportedValueError(
                    f"column {place!r} is {dtype}, or has gaps; give it as plain numbers or as text, "
                    "under a plain name, and convert it in preprocess()"
                )
            yield key, (*visit(content, place, depth + 1), dtype)

    return visit(value, name, 0), leaves


def join(structure: Node, leaves: Mapping[str, Any], classes: ClassTable) -> Any:
    form = structure[0]
    if form == "none":
        return None
    if form == "leaf":
        return _checked_leaf(structure, leaves[structure[1]])
    if form == "frame":
        return frame_of((key, leaves[name], dtype) for key, (_, name, dtype) in structure[2])
    cls = classes.find(structure[1])
    if form == "sequence":
        return getattr(cls, "_make", cls)([join(child, leaves, classes) for child in structure[2]])
    members = {key: join(child, leaves, classes) for key, child in structure[2]}
    if form == "mapping":
        return cls(**members) if dataclasses.is_dataclass(cls) else cls(members)  # type: ignore[operator]
    # The values are those after __post_init__, so it must not run again.
    instance = object.__new__(cls)
    for key, member in members.items():
        object.__setattr__(instance, key, member)
    return instance


def _checked_leaf(structure: Node, value: Any) -> Any:
    """Refuses JSON rows that are not of the declared type, which is the third item of their structure."""
    if len(structure) == 3:
        _, name, row_type = structure
        if problem := find_mismatch(value, ("array", row_type), name):
            raise RefusedError(f"input {name!r} is of the wrong type: {problem}")
    return value


def leaf_names(structure: Node) -> Iterator[str]:
    if structure[0] == "leaf":
        yield structure[1]
    elif len(structure) == 3:
        for child in structure[2]:
            yield from leaf_names(child if structure[0] == "sequence" else child[1])


def kind_of(value: Any, is_result: bool = False) -> Kind | None:
    if isinstance(value, torch.Tensor):
        return Kind.TENSOR
    if isinstance(value, Column):
        is_numbers = all(type(row) in (int, float) for row in value) or all(type(row) is bool for row in value)
        return value.kind or (Kind.NUMBER_ROWS if is_numbers else Kind.JSON_ROWS)
    if isinstance(value, str | bytes):
        return Kind.STRING if isinstance(value, str) else Kind.BLOB
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
        return kind_of(value.tolist(), is_result)
    if isinstance(value, np.ndarray | np.generic):
        return Kind.ARRAY
    if isinstance(value, bool | int | float):
        return Kind.NUMBER
    if isinstance(value, list) and (value or is_result):
        if all(isinstance(row, str) for row in value):
            return Kind.TEXT_ROWS
        if all(isinstance(row, bytes) for row in value):
            return Kind.BYTES_ROWS
        if is_result and _is_json_like(value):
            return Kind.JSON_ROWS
    return None


def _is_json_like(value: Any, depth: int = 0) -> bool:
    if depth > MAX_NESTING:
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_json_like(item, depth + 1) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_json_like(item, depth + 1) for item in value)
    return value is None or isinstance(value, str | bool | int | float | np.number | np.bool_)


def to_array(value: Any, kind: Kind | None, name: str) -> Array:
    """Returns a leaf as a new array, since later calls may reuse the memory behind it."""
    if kind == Kind.JSON_ROWS:
        return _byte_rows(json.dumps(row, default=np.generic.item) for row in value)
    if kind in ROW_KINDS:
        return _byte_rows(value)
    if kind in (Kind.STRING, Kind.BLOB):
        return _byte_rows([value.item() if isinstance(value, np.ndarray) else value]).reshape(())
    if isinstance(value, torch.Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise UnsupportedValueError(f"{name} is a {value.type()}; convert it to a dense float32 tensor")
        # NumPy, and so most clients, have no bfloat16. float32 holds each of its values exactly.
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.array(value, value.dtype if isinstance(value, Column) else None, order="C")


def _byte_rows(rows: Iterable[str | bytes]) -> Array:
    # dtype=object: NumPy's own byte strings drop trailing zero bytes.
    return np.array([row.encode() if isinstance(row, str) else bytes(row) for row in rows], dtype=object)


def from_array(array: Array, field: Field) -> Any:
    """Returns an input as the value that the user's code takes. It is a copy, which that may change in place."""
    if field.kind == Kind.TENSOR:
        return torch.from_numpy(array.copy()).to(field.device)
    if field.kind == Kind.ARRAY:
        return array.copy()
    if field.kind in (Kind.NUMBER, Kind.NUMBER_ROWS, Kind.BLOB, Kind.BYTES_ROWS):
        return array.tolist()
    try:
        rows = [row.decode() for row in array.reshape(-1)]
    except UnicodeDecodeError as error:
        raise RefusedError(f"input {field.name!r} must be UTF-8 text: {error}") from None
    if field.kind == Kind.JSON_ROWS:
        return [_from_json(row, field.name) for row in rows]
    return rows[0] if field.kind == Kind.STRING else rows


def _from_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"input {name!r} takes one JSON text a row: {error}") from None


def rebuild(structures: Sequence[Node], leaves: Mapping[str, Any], classes: ClassTable) -> Any:
    """Returns the value whose leaves are exactly these, or ABSENT."""
    for structure in structures:
        if leaves.keys() == set(leaf_names(structure)):
            return ABSENT if structure == ABSENT else join(structure, leaves, classes)
    choices = " or ".join(str(sorted(leaf_names(structure))) for structure in structures)
    raise RefusedError(f"the inputs {sorted(leaves)} do not go together; send {choices}")


def to_arguments(
    arrays: Arrays, fields: Sequence[Field], parameters: Mapping[str, Sequence[Node]], classes: ClassTable
) -> dict[str, Any]:
    leaves = {field.name: from_array(arrays[field.name], field) for field in fields if field.name in arrays}
    arguments = {}
    for parameter, structures in parameters.items():
        names = {name for structure in structures for name in leaf_names(structure)}
        value = rebuild(structures, {name: leaves[name] for name in names & leaves.keys()}, classes)
        if value is not ABSENT:
            arguments[parameter] = value
    return arguments


def result_arrays(result: Any, fields: Sequence[Field]) -> Arrays:
    declared = {field.name: field for field in fields}
    arrays = {}
    for name, leaf in split(result, "", ClassTable(), is_result=True)[1].items():
        if name not in declared:
            raise RefusedError(f"the model returned {name!r}, which no sample produced; build with a sample that does")
        kind = kind_of(leaf, is_result=True)
        # Whether a list of strings is text or JSON must not change from one request to the next.
        if kind in ROW_KINDS and Kind.JSON_ROWS in (kind, declared[name].kind):
            if declared[name].kind != Kind.JSON_ROWS:
                raise RefusedError(f"output {name!r} held only text in the samples; build with a sample like this one")
            kind = Kind.JSON_ROWS
        arrays[name] = to_array(leaf, kind, name)
        if kind == Kind.NUMBER and declared[name].dtype == "float64":
            arrays[name] = arrays[name].astype(np.float64)
    return arrays
