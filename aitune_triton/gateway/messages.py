"""Arrays in the shapes that a model's Python code sees, to and from Triton's gRPC messages."""

import math
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from .errors import ApiError
from .json_values import Array, Arrays
from .models import Model

Parameters = Mapping[str, bool | int | str]

_MAX_REPEATED_BYTES = 64 << 20
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def infer_request(model: Model, arrays: Arrays, parameters: Parameters, version: str) -> Any:
    """Builds the `ModelInferRequest` for these inputs."""
    for name, tensor in model.inputs.items():
        if name not in arrays and not tensor.optional:
            raise ApiError(f"{name!r} is missing.", name)
    request = ModelInferRequest(model_name=model.name, model_version=version)
    for name, array in _in_wire_shapes(arrays, model).items():
        request.inputs.add(name=name, datatype=model.inputs[name].datatype, shape=array.shape)
        request.raw_input_contents.append(_raw_content(array))
    for name, value in parameters.items():
        setattr(request.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    return request


def _in_wire_shapes(arrays: Arrays, model: Model) -> Arrays:
    """Reshapes inputs for Triton, which has no rank 0, and in a model that batches no rank 1 either."""
    if not model.max_rows:
        return {name: np.atleast_1d(array) for name, array in arrays.items()}
    rows = _count_rows(arrays, model)
    if model.takes_values_once and all(array.ndim < 2 for array in arrays.values()):
        return {name: array.reshape(1, -1) for name, array in arrays.items()}
    shaped = {}
    for name, array in arrays.items():
        if not array.ndim and array.dtype == object and rows * len(array.item()) > _MAX_REPEATED_BYTES:
            message = f"{name!r} is too long to be repeated for each of {rows} rows. Send fewer rows."
            raise ApiError(message, name, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        shaped[name] = array if array.ndim > 1 else (array if array.ndim else array.repeat(rows)).reshape(rows, 1)
    return shaped


def _count_rows(arrays: Arrays, model: Model) -> int:
    counts = {name: len(array) for name, array in arrays.items() if array.ndim}
    rows = next(iter(counts.values()), 1)
    for name, count in counts.items():
        if not 1 <= count <= model.max_rows:
            raise ApiError(f"{name!r} has {count} rows; the limits are 1 to {model.max_rows}.", name)
        if count != rows:
            raise ApiError(f"{name!r} has {count} rows, and another input has {rows}; they must be equal.", name)
    return rows


def _raw_content(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(part for element in array.flat for part in (len(element).to_bytes(4, "little"), element))


def output_arrays(response: Any, model: Model) -> Arrays:
    """Reads a `ModelInferResponse`, less the axes that only Triton wanted."""
    arrays = {}
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            array = deserialize_bytes_tensor(content)
        else:
            array = np.frombuffer(content, triton_to_np_dtype(output.datatype))
        shape, rank = tuple(output.shape), len(model.outputs[output.name].shape)
        has_added_axis = len(shape) > rank and math.prod(shape[rank:]) == 1
        arrays[output.name] = array.reshape(shape[:rank] if has_added_axis else shape)
    return arrays
