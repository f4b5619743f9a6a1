"""JSON values to and from arrays. Nothing is coerced: a value of the wrong type or shape is refused by its name."""

import base64
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from .errors import ApiError, shown
from .models import Form, Model, Tensor

Array = NDArray[Any]
Arrays = dict[str, Array]

NON_FINITE = ("NaN", "Infinity", "-Infinity")
"""JSON has no such numbers, so they travel as these strings."""

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


def request_arrays(fields: Mapping[str, Any], model: Model) -> Arrays:
    """Converts a request's fields, nested as the model takes them, to its inputs. A null counts as left out."""
    arrays = {}
    for name, value in _leaves(fields, "", model):
        if name in arrays:
            raise ApiError(f"{name!r} is given twice.", name)
        arrays[name] = to_array(value, model.inputs[name])
    return arrays


def _leaves(members: Mapping[str, Any] | list[Any], prefix: str, model: Model) -> Iterator[tuple[str, Any]]:
    """Yields each input's dotted name and value from nested JSON. Skips nulls, and refuses unknown names."""
    for key, value in enumerate(members) if isinstance(members, list) else members.items():
        name = f"{prefix}{key}"
        if name in model.inputs and not isinstance(value, dict):
            if value is not None:
                yield name, value
            continue
        has_members = any(known.startswith(f"{name}.") for known in model.inputs)
        if name not in model.inputs and not has_members:
            takes = ", ".join(model.inputs)
            raise ApiError(f"The model {model.name!r} takes no {shown(name)}. Its inputs are: {takes}.", name[:200])
        if value is None:
            continue
        if has_members and isinstance(value, dict | list):
            yield from _leaves(value, f"{name}.", model)
        elif name in model.inputs:
            yield name, value
        else:
            raise ApiError(f"{name!r} must be an object or a list.", name)


def to_array(value: Any, tensor: Tensor) -> Array:
    """Converts nested lists, one level for each axis, to an array."""
    shape, items = [], [value]
    for size in tensor.shape:
        if set(map(type, items)) - {list}:
            raise _misfit(tensor)
        lengths = set(map(len, items)) or {max(size, 0)}
        if len(lengths) > 1:
            raise ApiError(f"The lists in {tensor.name!r} must have equal lengths.", tensor.name)
        shape.append(lengths.pop())
        if size not in (-1, shape[-1]):
            raise _misfit(tensor)
        items = list(itertools.chain.from_iterable(items))
    if tensor.form == Form.NUMBER:
        return _numbers(items, tensor).reshape(shape)
    return np.array([_element_bytes(item, tensor) for item in items], dtype=object).reshape(shape)


def _numbers(items: list[Any], tensor: Tensor) -> Array:
    """Converts a flat list of JSON values to the tensor's dtype. Refuses a wrong type or a number out of range."""
    types = set(map(type, items))
    if tensor.is_float:
        fits = types <= {int, float} or all(type(item) in (int, float) or item in NON_FINITE for item in items)
    elif tensor.is_integer:  # JSON does not tell 3 from 3.0.
        fits = types <= {int} or all(type(item) in (int, float) and item == int(item) for item in items)
    else:
        fits = types <= {bool}
    if not fits:
        raise _misfit(tensor)
    dtype = triton_to_np_dtype(tensor.datatype)
    out_of_range = ApiError(f"{tensor.name!r} holds a number that {tensor.datatype} cannot.", tensor.name)
    if tensor.is_integer and items and not np.iinfo(dtype).min <= min(items) <= max(items) <= np.iinfo(dtype).max:
        raise out_of_range
    try:
        with np.errstate(over="raise"):
            return np.array(list(map(float, items)) if str in types else items, dtype)
    except FloatingPointError:
        raise out_of_range from None


def _element_bytes(item: Any, tensor: Tensor) -> bytes:
    """Returns one element of a BYTES tensor: serialised JSON, UTF-8 text, or a file from an upload or from base64."""
    if tensor.form == Form.JSON:
        try:
            return orjson.dumps(item)
        except orjson.JSONEncodeError:
            raise ApiError(f"{tensor.name!r} must be JSON that is not nested so deep.", tensor.name) from None
    if isinstance(item, bytes):  # An upload.
        return item
    if not isinstance(item, str):
        raise _misfit(tensor)
    if tensor.form == Form.TEXT:
        return item.encode()
    if prefix := _DATA_URL.match(item):
        item = item[prefix.end() :]
    try:
        return base64.b64decode(item.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ApiError(
            f"{tensor.name!r} takes a file's content, in base64 or as an upload. A URL is never fetched.", tensor.name
        ) from None


def _misfit(tensor: Tensor) -> ApiError:
    number = "number" if tensor.is_float else "whole number" if tensor.is_integer else "boolean"
    element = {Form.TEXT: "string", Form.FILE: "base64 string", Form.JSON: "JSON value"}.get(tensor.form, number)
    if not tensor.shape:
        return ApiError(f"{tensor.name!r} must be a {element}.", tensor.name)
    lists = "a list" if len(tensor.shape) == 1 else "nested lists"
    sizes = ", ".join("any" if size < 0 else str(size) for size in tensor.shape)
    return ApiError(f"{tensor.name!r} must be {lists} of {element}s, of shape [{sizes}].", tensor.name)


def answer_object(arrays: Arrays, model: Model) -> dict[str, Any]:
    """Converts a response to a JSON object, nested as the model returned it."""
    root: dict[Any, Any] = {}
    for name, tensor in model.outputs.items():
        if name in arrays:
            branch = root
            for key in tensor.path[:-1]:
                branch = branch.setdefault(key, _Branch())
            branch[tensor.path[-1]] = to_json(arrays[name], tensor)
    return {key: _with_lists(value) for key, value in root.items()}


class _Branch(dict[Any, Any]):
    """An object or a list of the answer while it is filled, as opposed to an object that is an output's value."""


def _with_lists(value: Any) -> Any:
    if not isinstance(value, _Branch):
        return value
    if all(isinstance(key, int) for key in value):
        return [_with_lists(value.get(index)) for index in range(max(value) + 1)]
    return {key: _with_lists(member) for key, member in value.items()}


def to_json(array: Array, tensor: Tensor) -> Any:
    """Converts an output to what orjson can write, which includes arrays of finite numbers."""
    if tensor.form != Form.NUMBER:
        elements = np.empty(array.size, object)
        for index, content in enumerate(array.flat):
            elements[index] = _element_value(content, tensor.form)
        return elements.reshape(array.shape).tolist()
    if tensor.is_float and not np.isfinite(array).all():
        elements = array.astype(object)
        for name, places in zip(NON_FINITE, (np.isnan(array), array == np.inf, array == -np.inf), strict=True):
            elements[places] = name
        return elements.tolist()
    return array if array.ndim and array.size else array.tolist()


def _element_value(content: bytes, form: Form) -> Any:
    if form == Form.JSON:
        return json.loads(content, parse_constant=str)
    if form == Form.FILE:
        return base64.b64encode(content).decode()
    try:
        return content.decode()
    except UnicodeDecodeError:  # The config of someone else's model does not say whether its bytes are text.
        return {"base64": base64.b64encode(content).decode()}
