"""One sample as an HTTP request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime.specs import Field, Interface, Kind
from ..runtime.values.dtypes import DTYPES
from ..runtime.values.streams import responses_in
from ..runtime.values.wire import Array, Arrays, count_rows, input_shape, size_in_bytes, take_rows, to_wire
from .stored_calls import EntryCall, raw_bytes

EXAMPLE_FILE = "aitune-request.bin"
"""Beside the manifest: the body of the example, if it is too long for a command line."""

_LONGEST_INLINE = 600
_SEQUENCE_OF_ONE = {"sequence_id": "example", "sequence_start": True, "sequence_end": True}


@dataclass(frozen=True)
class ExampleRequest:
    """The last part of its URL, and its body."""

    endpoint: str
    body: bytes
    json_length: int | None = None
    """Where binary tensors follow the JSON, the length of that."""

    @property
    def is_inline(self) -> bool:
        return self.json_length is None and len(self.body) <= _LONGEST_INLINE


def example_request(calls: Sequence[EntryCall], interface: Interface) -> ExampleRequest | None:
    """Picks a small request to show the user. Returns None for a stream whose inputs JSON cannot carry."""
    request = _small_sample(calls, interface)
    fields = [field for field in interface.inputs if field.name in request]
    is_plain = all(field.dtype != "float16" for field in interface.outputs)
    # Only `infer` reads a sequence's id and flags.
    if (
        is_plain
        and not interface.has_sequences
        and all(_fits_generate(request[field.name], field, interface) for field in fields)
    ):
        values = {name: _as_json(array) for name, array in request.items()}
        endpoint = "generate_stream" if interface.streams else "generate"
        return ExampleRequest(endpoint, json.dumps(values, ensure_ascii=False).encode())
    if interface.streams:
        return None
    arrays = to_wire(request, interface.max_batch_size > 0)
    contents = [raw_bytes(arrays[field.name]) for field in fields]
    inputs = [
        {
            "name": field.name,
            "datatype": DTYPES[field.dtype].wire,
            "shape": arrays[field.name].shape,
            "parameters": {"binary_data_size": len(content)},
        }
        for field, content in zip(fields, contents, strict=True)
    ]
    parameters = {"binary_data_output": not is_plain} | (_SEQUENCE_OF_ONE if interface.has_sequences else {})
    header = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    return ExampleRequest("infer", b"".join([header, *contents]), len(header))


def _small_sample(calls: Sequence[EntryCall], interface: Interface) -> Arrays:
    samples = [responses_in(call.request, interface.has_sequences)[0] for call in calls if call.is_sample]
    samples = [r for r in samples if all(size_in_bytes({"": array}) for array in r.values())] or samples
    if not interface.max_batch_size:
        return min(samples, key=size_in_bytes)
    # Several rows show best what is sent once.
    if interface.takes_values_once and all(len(field.shape) < 2 for field in interface.inputs):
        return take_rows(max(samples, key=count_rows), slice(2))
    return take_rows(samples[0], slice(1))


def _fits_generate(array: Array, field: Field, interface: Interface) -> bool:
    """Tells whether Triton's `/generate` can carry an input. It gives all the values to the last open axis."""
    if field.kind in (Kind.BLOB, Kind.BYTES_ROWS) or field.dtype == "float16" or not array.size:
        return False
    open_axes = [axis for axis, size in enumerate(input_shape(field, interface)) if size < 0]
    has_one_long_axis = array.ndim < 2 or all(array.shape[axis] == 1 for axis in open_axes[:-1])
    return has_one_long_axis and (array.dtype.kind != "f" or bool(np.isfinite(array).all()))


def _as_json(array: Array) -> object:
    if array.dtype == object:
        values = [row.decode() for row in array.flat]
    else:  # Through text, so that a float32 keeps its few digits.
        values = [float(str(item)) if array.dtype.kind == "f" else item.item() for item in array.flat]
    return values if array.ndim else values[0]
