"""Runs a TensorRT plan on torch tensors that stay on the GPU."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...runtime.dispatch.guard import Tensors
from ...runtime.specs import Port

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


class TensorRTRunner:
    """One execution context for each profile of the plan."""

    def __init__(self, path: Path, device: str, threads: int = 0) -> None:
        trt = self._trt = importlib.import_module("tensorrt")
        self._device = torch.device(device)
        self._logger = trt.Logger(trt.Logger.ERROR)
        with torch.cuda.device(self._device):
            self._runtime = trt.Runtime(self._logger)
            engine = self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            self._stream = torch.cuda.Stream()
        if engine is None:
            raise RuntimeError(
                f"TensorRT {trt.__version__} cannot load {path}; build it with this version, on this GPU"
            )
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = tuple(
            self._port(name) for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        )
        self.outputs = tuple(
            self._port(name) for name in names if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT
        )
        self.profiles = [
            {
                port.name: [tuple(shape) for shape in engine.get_tensor_profile_shape(port.name, index)]
                for port in self.inputs
            }
            for index in range(engine.num_optimization_profiles)
        ]
        self._contexts: dict[int, Any] = {}

    def __call__(self, feed: Tensors) -> Tensors:
        with torch.cuda.device(self._device):
            context, _inputs, outputs = self._bind(feed)
            self._stream.wait_stream(torch.cuda.current_stream())
            self._launch(context)
            self._stream.synchronize()
        return outputs

    def cuda_graph_speedup(self, feed: Tensors, cuda_seconds: Callable[[Callable[[], object]], float]) -> float:
        """How much faster a captured launch is; 0 where the plan cannot be captured."""
        self(feed)  # TensorRT must have run these shapes once.
        with torch.cuda.device(self._device):
            context, _inputs, _outputs = self._bind(feed)
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, stream=self._stream):
                    self._launch(context)
            except RuntimeError:
                return 0
            with torch.cuda.stream(self._stream):
                rounds = [(cuda_seconds(lambda: self._launch(context)), cuda_seconds(graph.replay)) for _ in range(21)]
        return sorted(plain / captured for plain, captured in rounds)[len(rounds) // 2]

    def _port(self, name: str) -> Port:
        dtype = self._engine.get_tensor_dtype(name).name
        return Port(name, _DTYPES.get(dtype, dtype.lower()), tuple(self._engine.get_tensor_shape(name)))

    def _bind(self, feed: Tensors) -> tuple[Any, Tensors, Tensors]:
        """The caller keeps the inputs alive until the launch is over."""
        inputs = {port.name: feed[port.name].detach().to(self._device).contiguous() for port in self.inputs}
        context = self._context_for(inputs)
        for name, tensor in inputs.items():
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise RuntimeError(f"the plan does not take shape {list(tensor.shape)} for {name!r}")
        outputs = {}
        for port in self.outputs:
            shape = tuple(context.get_tensor_shape(port.name))
            if -1 in shape:
                raise RuntimeError(f"the size of {port.name!r} depends on values, which these plans do not support")
            outputs[port.name] = torch.empty(shape, dtype=getattr(torch, port.dtype), device=self._device)
        for name, tensor in (inputs | outputs).items():
            context.set_tensor_address(name, tensor.data_ptr())
        return context, inputs, outputs

    def _context_for(self, inputs: Tensors) -> Any:
        for index, profile in enumerate(self.profiles):
            if all(
                low <= size <= high
                for name, (least, _, most) in profile.items()
                for low, size, high in zip(least, inputs[name].shape, most, strict=True)
            ):
                if index not in self._contexts:
                    context = self._engine.create_execution_context()
                    if context is None:
                        raise RuntimeError("TensorRT could not create a context; the GPU may be out of memory")
                    context.set_optimization_profile_async(index, self._stream.cuda_stream)
                    self._contexts[index] = context
                return self._contexts[index]
        raise RuntimeError(f"no profile of the plan takes the shapes { {n: list(t.shape) for n, t in inputs.items()} }")

    def _launch(self, context: Any) -> None:
        if not context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT failed to run the plan")
