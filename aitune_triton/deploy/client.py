"""The names and types in the example client."""

import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..runtime.specs import Field, Interface
from ..runtime.values.dtypes import DTYPES
from ..runtime.values.wire import Arrays, to_wire, wire_shape

# The client's own names, which an input must not hide.
_TAKEN = (
    "client",
    "seed",
    "sequence",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "np",
    "triton",
    "inputs",
    "arrays",
    "reply",
    "name",
    "datatype",
    "array",
    "list",
    "queue",
    "arrived",
)


@dataclass(frozen=True)
class ClientTensor:
    """An input or output, as the client's code names it."""

    name: str
    identifier: str
    numpy_type: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool


def client_tensors(fields: Iterable[Field], interface: Interface) -> list[ClientTensor]:
    """Gives each input or output a Python name of its own. The optional ones come last."""
    tensors, taken = [], set(_TAKEN)
    for field in sorted(fields, key=lambda field: field.optional):
        identifier = re.sub(r"[^A-Za-z0-9]+", "_", field.name).strip("_")
        identifier = identifier if identifier.isidentifier() else f"tensor_{identifier}"
        while identifier in taken or keyword.iskeyword(identifier):
            identifier += "_"
        taken.add(identifier)
        numpy_type = {"bytes": "object_", "bool": "bool_"}.get(field.dtype, field.dtype)
        shape = wire_shape(field.shape, interface.max_batch_size > 0)
        tensors.append(
            ClientTensor(field.name, identifier, numpy_type, DTYPES[field.dtype].wire, shape, field.optional)
        )
    return tensors


def example_arrays(request: Arrays, inputs: Iterable[ClientTensor], interface: Interface) -> Arrays:
    """Returns a request's arrays by their Python names.

    Texts and bytes become hex, as a file of objects could only be read by running it.
    """
    arrays = to_wire(request, interface.max_batch_size > 0)
    given = {tensor.identifier: arrays[tensor.name] for tensor in inputs if tensor.name in arrays}
    return {key: np.vectorize(bytes.hex, "O")(a).astype(str) if a.dtype == object else a for key, a in given.items()}
