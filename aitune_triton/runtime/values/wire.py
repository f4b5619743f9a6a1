"""Arrays as Python sees them, to and from the shapes that Triton carries.

Triton has no rank 0, and in a model that batches no rank 1 either.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..specs import Bound, Field, Interface, Kind, Shape
from .dtypes import dtype_name
from .limits import MAX_REQUEST_BYTES, MAX_TEXT_BYTES
from .refusal import RefusedError

Array = NDArray[Any]
Arrays = dict[str, Array]

CACHE_SALT = "cache_salt"
"""A request's parameter. Only requests that agree in it share the prefix cache."""

_SEED = "seed"
_TRITONS_PARAMETERS = ("priority", "timeout", "headers", "binary_data_output")
_TRITONS_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")


def wire_shape(shape: Sequence[int], batches: bool, rows: int = -1) -> Shape:
    if not shape:
        return (rows, 1) if batches else (1,)
    return (*shape, 1) if batches and len(shape) == 1 else tuple(shape)


def count_rows(arrays: Arrays) -> int:
    return next((len(array) for array in arrays.values() if array.ndim), 1)


def take_rows(request: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] if array.ndim else array for name, array in request.items()}


def to_wire(arrays: Arrays, batches: bool) -> Arrays:
    rows = count_rows(arrays)
    shaped = {}
    for name, array in arrays.items():
        shape = wire_shape(array.shape, batches, rows)
        shaped[name] = array.reshape(shape) if array.ndim else np.tile(array, shape)
    return shaped


def input_shape(field: Field, interface: Interface) -> Shape:
    """Returns an input's shape as the entry declares it.

    Beside a value that is sent once, the rows of a column may lie along axis 1.
    """
    if interface.takes_values_once and len(field.shape) == 1:
        return (-1, -1)
    return wire_shape(field.shape, interface.max_batch_size > 0)


def size_in_bytes(arrays: Arrays) -> int:
    return sum(sum(map(len, array.flat)) if array.dtype == object else array.nbytes for array in arrays.values())


def request_from_wire(arrays: Arrays, interface: Interface, parameters: Mapping[str, Any] | None = None) -> Arrays:
    """Checks what a client sent, and gives its inputs the shapes that Python sees."""
    parameters = parameters or {}
    for name in parameters:
        _check_parameter_name(name, arrays, interface)
    request, size = {}, 0
    for field in interface.inputs:
        array = arrays.get(field.name)
        if array is None and not field.shape:
            array = _from_parameters(field, parameters)
        if array is None:
            continue
        size += _checked_size(array, field, interface)
        if size > MAX_REQUEST_BYTES:
            raise RefusedError(
                f"input {field.name!r} takes the request over its limit of {MAX_REQUEST_BYTES >> 20} MiB"
            )
        request[field.name] = _as_python_sees_it(array, field)
    if interface.takes_values_once:
        _check_rows(request, interface.accepted_rows)
    check_bounds({name: array.shape for name, array in request.items()}, interface.bounds)
    return request


def _as_python_sees_it(array: Array, field: Field) -> Array:
    if len(field.shape) > 1:
        return array
    if array.ndim == 2 and min(array.shape) > 1:
        raise RefusedError(f"input {field.name!r} takes one value a row, as [rows, 1] or [1, rows]")
    values = array.reshape(-1)
    if field.shape:
        return values
    if len(values) > 1 and (values != values[:1]).any():
        raise RefusedError(f"input {field.name!r} takes one value a request: all its rows must be equal")
    return values[:1].reshape(())


def _check_parameter_name(name: str, arrays: Arrays, interface: Interface) -> None:
    """Refuses a parameter that nothing would read. HTTP's `generate` makes one of every field that is not an input."""
    if name in (_SEED, CACHE_SALT, *_TRITONS_PARAMETERS, *_TRITONS_SEQUENCE_PARAMETERS) or name.startswith("triton_"):
        return
    field = next((field for field in interface.inputs if field.name == name), None)
    if field is None:
        names = ", ".join(field.name for field in interface.inputs)
        raise RefusedError(f"the model has no input {name[:100]!r}; its inputs are {names}")
    if field.shape:
        raise RefusedError(f"{name!r} takes several values, so send it as an input, not as a parameter")
    if name in arrays:
        raise RefusedError(f"{name!r} was sent both as an input and as a parameter; send it once")


def _from_parameters(field: Field, parameters: Mapping[str, Any]) -> Array | None:
    if field.name == _SEED and field.optional:
        return None  # That parameter seeds the random numbers of any model, and must not replace this one's default.
    if field.name not in parameters:
        if field.optional:
            return None
        raise RefusedError(f"input {field.name!r} is missing; send it as an input, or as a parameter of the request")
    value = parameters[field.name]
    # Triton has no parameters that are floats, so those come as text.
    kinds = {"O": (str,), "b": (bool,), "f": (int, float, str)}.get(np.dtype(numpy_dtype(field)).kind, (int,))
    if type(value) in kinds:
        with contextlib.suppress(ValueError, OverflowError):
            return np.array([value.encode() if field.dtype == "bytes" else value], numpy_dtype(field))
    raise RefusedError(f"parameter {field.name!r} must be {field.dtype}, not {value!r}")


def numpy_dtype(field: Field) -> str:
    return "object" if field.dtype == "bytes" else field.dtype


def _check_rows(request: Arrays, most: int) -> None:
    """Refuses a request with too many rows, or with unequal numbers of them. Triton checks only axis 0."""
    rows = count_rows(request)
    for name, array in request.items():
        if array.ndim and not 1 <= len(array) <= most:
            raise RefusedError(f"input {name!r} has {len(array)} rows; the limits are 1 to {most}")
        if array.ndim and len(array) != rows:
            raise RefusedError(f"input {name!r} has {len(array)} rows, and another has {rows}; they must be equal")


def _checked_size(array: Array, field: Field, interface: Interface) -> int:
    if field.dtype != "bytes":
        return array.nbytes
    lengths = [len(row) for row in array.flat]
    if field.kind in (Kind.TEXT_ROWS, Kind.STRING) and max(lengths, default=0) > MAX_TEXT_BYTES:
        raise RefusedError(f"a text in input {field.name!r} is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    # A chat template makes one text of all the messages.
    if interface.api == "chat" and field.name == "messages" and sum(lengths) > MAX_TEXT_BYTES:
        raise RefusedError(f"input 'messages' is over the limit of {MAX_TEXT_BYTES >> 20} MiB for one text")
    return sum(lengths)


def response_to_wire(arrays: Arrays, rows: int, interface: Interface) -> Arrays:
    """Checks a response, and gives it the wire's shapes.

    Triton checks neither the dtypes nor the rows of a response, and a client would trust both.
    """
    batches = interface.max_batch_size > 0
    for field in interface.outputs:
        if (array := arrays.get(field.name)) is None:
            continue
        if dtype_name(array.dtype) != field.dtype:
            raise RefusedError(f"output {field.name!r} is {dtype_name(array.dtype)} here, but {field.dtype} at build")
        if batches and array.shape[:1] != (rows,):
            raise RefusedError(
                f"output {field.name!r} has shape {list(array.shape)} for {rows} rows, but had one row for each "
                "row of every sample; build with a sample like this request"
            )
    return to_wire(arrays, batches)


def check_bounds(shapes: Mapping[str, Sequence[int]], bounds: Sequence[Bound]) -> None:
    first_with_label: dict[str, tuple[str, int]] = {}
    for bound in bounds:
        if bound.input not in shapes:
            continue
        size = shapes[bound.input][bound.axis]
        where = f"axis {bound.axis} of input {bound.input!r} has size {size}"
        if not bound.low <= size <= bound.high:
            raise RefusedError(f"{where}; the limits of {bound.label!r} are {bound.low} to {bound.high}")
        other, other_size = first_with_label.setdefault(bound.label, (bound.input, size))
        if size != other_size:
            raise RefusedError(f"{where}, but {bound.label!r} is {other_size} in {other!r}; they must be equal")
