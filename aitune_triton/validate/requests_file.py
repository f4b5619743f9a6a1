"""Reads the user's own requests, from a file in the JSON format of perf_analyzer's `--input-data`."""

import base64
import itertools
import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.utils import deserialize_bytes_tensor

from ..errors import BadInputError
from ..records.stored_calls import raw_bytes
from ..runtime.specs import Field, Interface
from ..runtime.values.limits import MAX_REQUEST_BYTES
from ..runtime.values.streams import joined
from ..runtime.values.wire import Array, Arrays, input_shape, numpy_dtype, request_from_wire

_JSON_TYPES = {"O": (str,), "b": (bool,), "f": (int, float), "i": (int,), "u": (int,)}


def read_requests(path: Path, interface: Interface) -> list[Arrays]:
    """Reads and checks the file's requests. For a model with sequences, each item is a whole sequence."""
    if path.stat().st_size > MAX_REQUEST_BYTES:
        raise BadInputError(f"{path} is over the limit of {MAX_REQUEST_BYTES >> 20} MiB. Split it.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not JSON: {error}.") from None
    entries = document.get("data") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not any(map(_as_list, entries)):
        raise BadInputError(f'{path} holds no requests. Write {{"data": [{{"INPUT": [1, 2]}}]}}, as for perf_analyzer.')
    numbers = itertools.count(1)

    def read(entry: Any) -> Arrays:
        number = next(numbers)
        try:
            return _request(entry, interface)
        except (ValueError, OverflowError) as error:
            raise BadInputError(f"Request {number} of {path} cannot be used: {error}.") from None

    groups = [list(map(read, group)) for group in map(_as_list, entries) if group]
    return list(map(joined, groups)) if interface.has_sequences else list(itertools.chain.from_iterable(groups))


def _as_list(item: Any) -> list[Any]:
    """Returns an item's requests, as the file may group them into sequences."""
    return item if isinstance(item, list) else [item]


def _request(entry: Any, interface: Interface) -> Arrays:
    fields = {field.name: field for field in interface.inputs}
    required = {name for name, field in fields.items() if not field.optional}
    if not isinstance(entry, dict) or not required <= entry.keys() <= fields.keys():
        found = sorted(entry) if isinstance(entry, dict) else "none"
        raise ValueError(f"the model's inputs are {sorted(fields)}, and it has {found}")
    return request_from_wire(
        {name: _tensor(given, fields[name], interface) for name, given in entry.items()}, interface
    )


def _tensor(given: Any, field: Field, interface: Interface) -> Array:
    """Reads one input. Where the entry batches, the file holds one row and leaves that axis out."""
    batch_axis = (1,) if interface.max_batch_size else ()
    declared = input_shape(field, interface)[len(batch_axis) :]
    values = _values(given.get("content", given) if isinstance(given, dict) else given, field)
    shape = given.get("shape", declared) if isinstance(given, dict) else declared
    is_shape = isinstance(shape, list | tuple) and all(type(size) is int for size in shape)
    if (
        not is_shape
        or len(shape) != len(declared)
        or any(d not in (-1, n) for d, n in zip(declared, shape, strict=True))
    ):
        raise ValueError(f"{field.name!r} has the shape {shape}, where the model takes {list(declared)}")
    known = math.prod(size for size in shape if size >= 0)
    if shape.count(-1) > 1 or (values.size % max(known, 1) if -1 in shape else values.size != known):
        raise ValueError(f'the {values.size} values of {field.name!r} do not fill {list(shape)}; give its "shape"')
    return values.reshape(*batch_axis, *shape)


def _values(content: Any, field: Field) -> Array:
    dtype = np.dtype(numpy_dtype(field))
    if isinstance(content, dict) and isinstance(content.get("b64"), str):
        raw = base64.b64decode(content["b64"], validate=True)
        return _strings(raw, field) if field.dtype == "bytes" else np.frombuffer(raw, dtype)
    if not isinstance(content, list) or not all(type(item) in _JSON_TYPES[dtype.kind] for item in content):
        raise ValueError(f'{field.name!r} must be a flat list of {field.dtype} values, or have "b64"')
    return np.array([item.encode() for item in content] if field.dtype == "bytes" else content, dtype)


def _strings(raw: bytes, field: Field) -> Array:
    try:
        strings: Array = deserialize_bytes_tensor(raw)
        if raw_bytes(strings) == raw:
            return strings
    except struct.error:
        pass
    raise ValueError(f'in the "b64" of {field.name!r}, each string must follow its length in four bytes')
