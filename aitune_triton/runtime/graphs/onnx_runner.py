"""Runs an ONNX file on torch tensors."""

import contextlib
import ctypes
import json
import math
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from ..specs import APPENDS_KEY, CACHE_RETURNED, CACHE_ROOM, Port
from ..values.dtypes import dtype_name
from .kv_cache import CacheAppender
from .onnx_session import ONNX_BFLOAT16, ThriftySession, open_session, session_ports
from .tensors import Tensors, as_numpy

_METADATA_BYTES = 1 << 20


class OnnxRunner:
    """Runs one file. On a GPU, its inputs and outputs stay there; on a CPU, it appends to a KV cache in place."""

    def __init__(self, path: Path, device: str = "cpu", threads: int = 0) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        options = onnxruntime.SessionOptions()
        # Threads that spin on after a run would take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A cache has another length at each step, so each run would plan its memory, and keep the plan, in vain.
        options.enable_mem_pattern = not _seems_to_append(path)
        self._session = open_session(
            path, self._device.index if self._device.type == "cuda" else None, threads, options
        )
        self._thrifty = ThriftySession(self._session)
        self.inputs, self.outputs = session_ports(self._session)
        self._output_names = [port.name for port in self.outputs]
        has_bfloat16 = any(port.dtype == "bfloat16" for port in (*self.inputs, *self.outputs))
        self._binds_memory = self._device.type == "cuda" or has_bfloat16
        self._input_names = [port.name for port in self.inputs]
        appends = self._session.get_modelmeta().custom_metadata_map.get(APPENDS_KEY)
        self._dropped: list[Any] = []
        """Outputs that no tensor uses any more. A kernel may still read one, so the session must not reuse it yet."""
        self._appender = None
        if appends and not self._binds_memory:
            self._appender = CacheAppender(json.loads(appends))
            self._input_names += [CACHE_ROOM, CACHE_RETURNED]

    def __call__(self, feed: Tensors) -> Tensors:
        if self._binds_memory:
            return self._run_bound({p.name: feed[p.name].detach().to(self._device).contiguous() for p in self.inputs})
        return self._appender.run(self._run, feed) if self._appender else self._run(feed)

    def _run(self, feed: Tensors) -> Tensors:
        arrays = self._thrifty.run(self._output_names, {name: as_numpy(feed[name]) for name in self._input_names})
        return dict(zip(self._output_names, map(torch.from_numpy, arrays), strict=True))

    def _run_bound(self, tensors: Tensors) -> Tensors:
        """Runs on the tensors' own memory, as NumPy has neither a GPU nor bfloat16."""
        binding, place = self._session.io_binding(), (self._device.type, self._device.index or 0)
        for port in self.inputs:
            tensor = tensors[port.name]
            if dtype_name(tensor.dtype) != port.dtype:  # Nothing else would notice.
                raise TypeError(f"{port.name!r} must be {port.dtype}, not {dtype_name(tensor.dtype)}")
            element = ONNX_BFLOAT16 if port.dtype == "bfloat16" else np.dtype(port.dtype)
            binding.bind_input(port.name, *place, element, tuple(tensor.shape), tensor.data_ptr())
        for name in self._output_names:
            binding.bind_output(name, *place)
        self._wait_for_torch()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        values = binding.get_outputs_as_ortvaluevector()
        outputs = {port.name: self._tensor_on(values[place], port) for place, port in enumerate(self.outputs)}
        binding.clear_binding_outputs()  # Or an output that is kept, such as logits, would keep the whole cache.
        return outputs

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
        weakref.finalize(memory, self._dropped.append, value)
        return as_bytes.view(dtype).view(shape).detach()  # Its own views then have it as their base.

    def _wait_for_torch(self) -> None:
        """Waits for PyTorch's stream, as the session has another, and frees the outputs that were dropped before."""
        dropped = []
        with contextlib.suppress(IndexError):
            while True:
                dropped.append(self._dropped.pop())
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _seems_to_append(path: Path) -> bool:
    """Looks for our mark before a session is open. An ONNX file has its metadata near its end."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _METADATA_BYTES))
        return APPENDS_KEY.encode() in file.read()


class _CudaMemory:
    """Lets torch read bytes that ONNX Runtime owns."""

    def __init__(self, pointer: int, length: int) -> None:
        self.__cuda_array_interface__ = {"data": (pointer, False), "shape": (length,), "typestr": "|u1", "version": 2}
