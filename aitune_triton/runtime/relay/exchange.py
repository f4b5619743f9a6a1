"""Arrays and errors to and from Triton's Python backend. Importable only inside it."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ..values.messages import BFLOAT16, Failure
from ..values.wire import Array, Arrays

# From DLPack's header: where a DLTensor has its type code, and two of the codes.
_CODE_OFFSET, _UNSIGNED, _BFLOAT = 20, 1, 4
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_request(request: Any) -> Arrays:
    return to_arrays(request.inputs())


def to_arrays(tensors: Iterable[Any]) -> Arrays:
    return {tensor.name(): _to_array(tensor) for tensor in tensors}


def from_arrays(arrays: Arrays) -> list[Any]:
    return [_from_array(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def respond(answer: Arrays | Failure | BaseException) -> Any:
    if isinstance(answer, dict):
        return pb_utils.InferenceResponse(from_arrays(answer))
    return pb_utils.InferenceResponse(error=as_error(answer if isinstance(answer, Failure) else Failure.of(answer)))


def as_error(failure: Failure) -> Any:
    return pb_utils.TritonError(failure.message, getattr(pb_utils.TritonError, failure.fault.value))


def _to_array(tensor: Any) -> Array:
    try:
        return np.asarray(tensor.as_numpy())
    except pb_utils.TritonModelException as error:
        if "BF16" not in str(error):  # A tensor has no other way to tell its type.
            raise
    return np.array(_retyped(tensor, _UNSIGNED).as_numpy()).view(BFLOAT16)


def _from_array(name: str, array: Array) -> Any:
    if array.dtype != BFLOAT16:
        return pb_utils.Tensor(name, array)
    return _retyped(pb_utils.Tensor(name, array.view(np.uint16)), _BFLOAT)


def _retyped(tensor: Any, code: int) -> Any:
    """The same memory under another type. Only DLPack carries bfloat16, and this process has no PyTorch to read it."""
    capsule = tensor.to_dlpack()
    ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _CODE_OFFSET).value = code
    return pb_utils.Tensor.from_dlpack(tensor.name(), capsule)
