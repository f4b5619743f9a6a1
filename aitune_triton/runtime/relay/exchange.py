"""Arrays and errors to and from Triton's Python backend. Importable only inside it."""

import ctypes
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ..values.messages import BFLOAT16, Failure, Fault, Request, SequencePlace
from ..values.wire import Array, Arrays, size_in_bytes

_LARGE_RESPONSE_BYTES = 1 << 20
# From DLPack's header: where a DLTensor has its type code, and two of the codes.
_CODE_OFFSET, _UNSIGNED, _BFLOAT = 20, 1, 4
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place_of(request: Any) -> SequencePlace:
    is_first = bool(request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
    is_last = bool(request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
    return SequencePlace(request.correlation_id(), is_first, is_last)


def as_request(request: Any, place: SequencePlace | None) -> Request:
    return Request(read_request(request), json.loads(request.parameters() or "{}"), sequence=place)


def send_response(sender: Any, response: Arrays | None, flags: int = 0) -> Failure | None:
    """Sends a response. Returns why that failed, as it does when Triton's shared memory is full."""
    tensors = from_arrays(response or {})
    try:
        if size_in_bytes(response or {}) >= _LARGE_RESPONSE_BYTES:
            _move_to_shared_memory(tensors)
        sender.send(None if response is None else pb_utils.InferenceResponse(tensors), flags)
    except pb_utils.TritonModelException as error:
        return Failure(Fault.FAILED, f"RuntimeError: the response could not be handed to Triton: {error}")
    return None


def _move_to_shared_memory(tensors: list[Any]) -> None:
    """Puts tensors where Triton reads them, and they then stay there. Raises if they do not fit.

    A last response that fails to be sent closes its sender, so that not even an error could follow. The only other
    thing that moves tensors is a call of a model, and it does so before it finds that the model does not exist.
    """
    request = pb_utils.InferenceRequest(model_name="no/model", inputs=tensors, requested_output_names=[])
    if "shared memory" in (reason := request.exec().error().message()):
        raise pb_utils.TritonModelException(reason)


def send_last(sender: Any, outcome: Arrays | Failure | None) -> Failure | None:
    """Ends a request with its answer or its failure, or a stream with nothing. Returns the failure that was sent."""
    final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
    failure = outcome if isinstance(outcome, Failure) else send_response(sender, outcome, final)
    if failure:
        try:
            sender.send(as_response(failure), final)
        except pb_utils.TritonModelException as error:  # A failed send has closed it. The other requests must go on.
            pb_utils.Logger.log_error(f"a request got no response: {failure.message}; and then {error}")
    return failure


def call_model(name: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays | Failure:
    """Calls another model of the same Triton, and waits for its answer."""
    try:
        response = pb_utils.InferenceRequest(
            model_name=name,
            model_version=1,
            inputs=from_arrays(inputs),
            requested_output_names=outputs,
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            return Failure(Fault.FAILED, response.error().message())
        return to_arrays(response.output_tensors())
    except Exception as error:  # The request that made the call waits for an outcome.
        return Failure.of(error)


def read_request(request: Any) -> Arrays:
    return to_arrays(request.inputs())


def to_arrays(tensors: Iterable[Any]) -> Arrays:
    return {tensor.name(): _to_array(tensor) for tensor in tensors}


def from_arrays(arrays: Arrays) -> list[Any]:
    return [_from_array(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def as_response(answer: Arrays | Failure | BaseException) -> Any:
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
    """Returns the same memory under another type.

    Only DLPack carries bfloat16, and this process has no PyTorch to read it.
    """
    capsule = tensor.to_dlpack()
    ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _CODE_OFFSET).value = code
    return pb_utils.Tensor.from_dlpack(tensor.name(), capsule)
