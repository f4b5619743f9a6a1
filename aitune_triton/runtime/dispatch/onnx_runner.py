"""Runs an ONNX file on torch tensors."""

from pathlib import Path

import onnxruntime
import torch

from .guard import Tensors
from .onnx_session import open_session, session_ports


class OnnxRunner:
    def __init__(self, path: Path, device: str = "cpu", threads: int = 0) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        options = onnxruntime.SessionOptions()
        # Threads that spin on after a run would take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = open_session(
            path, self._device.index if self._device.type == "cuda" else None, threads, options
        )
        self.inputs, self.outputs = session_ports(self._session)
        self._output_names = [port.name for port in self.outputs]

    def __call__(self, feed: Tensors) -> Tensors:
        if self._device.type == "cuda":
            return self._run_on_gpu({p.name: feed[p.name].detach().to(self._device).contiguous() for p in self.inputs})
        arrays = self._session.run(self._output_names, {p.name: feed[p.name].numpy(force=True) for p in self.inputs})
        return dict(zip(self._output_names, map(torch.from_numpy, arrays), strict=True))

    def _run_on_gpu(self, tensors: Tensors) -> Tensors:
        binding = self._session.io_binding()
        for port in self.inputs:
            tensor = tensors[port.name]
            binding.bind_input(
                port.name, "cuda", self._device.index, port.dtype, tuple(tensor.shape), tensor.data_ptr()
            )
        for name in self._output_names:
            binding.bind_output(name, "cuda", self._device.index)
        # The session has its own stream.
        torch.cuda.current_stream(self._device).synchronize()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs = {}
        for port, value in zip(self.outputs, binding.get_outputs(), strict=True):
            view = _CudaMemory(value.data_ptr(), tuple(value.shape()), port.dtype)
            outputs[port.name] = torch.as_tensor(view, device=self._device).clone()
        torch.cuda.current_stream(self._device).synchronize()
        return outputs


class _CudaMemory:
    """Lets torch read memory that ONNX Runtime owns; its released builds differ in DLPack support."""

    def __init__(self, pointer: int, shape: tuple[int, ...], dtype: str) -> None:
        typestr = torch.empty(0, dtype=getattr(torch, dtype)).numpy().dtype.str
        self.__cuda_array_interface__ = {
            "data": (pointer or 0, False),
            "shape": shape,
            "typestr": typestr,
            "version": 2,
        }
