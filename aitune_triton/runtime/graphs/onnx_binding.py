"""Runs an ONNX Runtime session on the memory of torch tensors, as NumPy has neither a GPU nor bfloat16."""

import contextlib
import ctypes
import math
import queue
import threading
import weakref
from typing import Any

import numpy as np
import onnxruntime
import torch

from ..specs import Port
from ..values.dtypes import dtype_name
from .onnx_session import ONNX_BFLOAT16, session_ports
from .side_stream import in_order_with_pytorch, on_device
from .tensors import Tensors


class BoundSession:
    """Copies no input or output. On a GPU, where the session was opened on `stream`, a run does not wait for it.

    The `weights` are inputs that are the same in every run.
    """

    def __init__(self, session: Any, device: torch.device, stream: torch.cuda.Stream | None, weights: Tensors) -> None:
        self._session = session
        self._device = device
        self._stream = stream
        self._place = (device.type, device.index or 0)
        inputs, self._outputs = session_ports(session)
        self._inputs = [port for port in inputs if port.name not in weights]
        self._binding = session.io_binding()
        self._weights = [self._bind(port, weights[port.name]) for port in inputs if port.name in weights]
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._one_at_a_time = threading.Lock()
        self._dropped: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """Outputs that no tensor uses any more. A kernel may still read one, so the session must not reuse it yet."""

    def __call__(self, feed: Tensors) -> Tensors:
        with self._one_at_a_time:
            _inputs = [self._bind(port, feed[port.name]) for port in self._inputs]  # Copies have to outlive the run.
            for port in self._outputs:
                self._binding.bind_output(port.name, *self._place)
            # Their readers are in PyTorch's stream by now, and so come before this run.
            for _ in range(self._dropped.qsize()):
                self._dropped.get()
            try:
                with in_order_with_pytorch(self._stream) if self._stream else contextlib.nullcontext():
                    self._session.run_with_iobinding(self._binding, self._options)
                values = self._binding.get_outputs_as_ortvaluevector()
                return {port.name: self._tensor_on(values[place], port) for place, port in enumerate(self._outputs)}
            finally:
                self._binding.clear_binding_outputs()  # Or logits that are kept would keep the whole cache.

    def _bind(self, port: Port, tensor: torch.Tensor) -> torch.Tensor:
        """Points an input at a tensor, or at a copy that is laid out for it. Returns the one that is read."""
        if dtype_name(tensor.dtype) != port.dtype:  # Nothing else would notice.
            raise TypeError(f"{port.name!r} must be {port.dtype}, not {dtype_name(tensor.dtype)}")
        tensor = on_device(tensor, self._device).contiguous()
        element = ONNX_BFLOAT16 if port.dtype == "bfloat16" else np.dtype(port.dtype)
        self._binding.bind_input(port.name, *self._place, element, tuple(tensor.shape), tensor.data_ptr())
        return tensor

    def _tensor_on(self, value: Any, port: Port) -> torch.Tensor:
        """Wraps an output's memory. It goes as bytes, since the builds of ONNX Runtime differ in their DLPack."""
        dtype, shape = getattr(torch, port.dtype), value.shape()
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype, device=self._device)
        if self._device.type == "cuda":
            memory: Any = _CudaMemory(value.data_ptr(), size)
            as_bytes = torch.as_tensor(memory, device=self._device)
        else:
            memory = (ctypes.c_uint8 * size).from_address(value.data_ptr())
            as_bytes = torch.frombuffer(memory, dtype=torch.uint8)
        weakref.finalize(memory, self._dropped.put, value)
        return as_bytes.view(dtype).view(shape).detach()  # Its own views then have it as their base.


class _CudaMemory:
    """Lets torch read bytes that ONNX Runtime owns."""

    def __init__(self, pointer: int, length: int) -> None:
        self.__cuda_array_interface__ = {"data": (pointer, False), "shape": (length,), "typestr": "|u1", "version": 2}
