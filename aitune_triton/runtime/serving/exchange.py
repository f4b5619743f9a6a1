"""Tensors and errors to and from Triton's Python backend. Importable only inside it."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ..values.refusal import RefusedError
from ..values.wire import Arrays
from .cancellation import Cancelled


def read_request(request: Any) -> Arrays:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


def respond(answer: Arrays | BaseException) -> Any:
    if not isinstance(answer, BaseException):
        tensors = [pb_utils.Tensor(name, np.ascontiguousarray(array)) for name, array in answer.items()]
        return pb_utils.InferenceResponse(tensors)
    if isinstance(answer, RefusedError):
        error = pb_utils.TritonError(str(answer), pb_utils.TritonError.INVALID_ARG)
    elif isinstance(answer, Cancelled):
        error = pb_utils.TritonError("the request was cancelled", pb_utils.TritonError.CANCELLED)
    else:
        error = pb_utils.TritonError(f"{type(answer).__name__}: {answer}", pb_utils.TritonError.INTERNAL)
    return pb_utils.InferenceResponse(error=error)


def to_torch(tensor: Any, dtype: str) -> Any:
    """Triton may hand over a tensor on either device, whatever was asked for."""
    import torch
    from torch.utils.dlpack import from_dlpack

    if tensor.is_cpu():
        if dtype == "bfloat16":
            return from_dlpack(tensor.to_dlpack()).clone()
        return torch.from_numpy(tensor.as_numpy())
    # The memory goes back to Triton's pool with the last reference, and nothing waits for our stream.
    copy = from_dlpack(tensor.to_dlpack()).clone()
    torch.cuda.current_stream(copy.device).synchronize()
    return copy


def from_torch(name: str, tensor: Any) -> Any:
    # Triton's own test for contiguity skips axis 0, and would send wrong data for `x[::2]`.
    tensor = tensor.detach().contiguous()
    if tensor.is_cuda or str(tensor.dtype) == "torch.bfloat16":
        return pb_utils.Tensor.from_dlpack(name, tensor)
    return pb_utils.Tensor(name, tensor.numpy())
