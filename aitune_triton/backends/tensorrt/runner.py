"""Runs a TensorRT plan on torch tensors that stay on the GPU."""

import importlib
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...runtime.graphs.guard import Tensors
from ...runtime.graphs.lent_weights import weights_among
from ...runtime.graphs.side_stream import in_order_with_pytorch, on_device
from ...runtime.specs import Port

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
_ALIGNMENT = 256


class TensorRTRunner:
    """Runs a plan, with one execution context for each of its profiles. A call does not wait for the GPU."""

    library = "tensorrt"

    def __init__(self, path: Path, device: str, threads: int = 0) -> None:
        """Loads the plan onto `device`, and reads its ports and profiles. `threads` is not used.

        Inputs that stand for the module's weights are filled from those, and are left out of `inputs`.
        """
        trt = self._trt = importlib.import_module("tensorrt")
        self._device = torch.device(device)
        self._logger = trt.Logger(trt.Logger.ERROR)
        with torch.cuda.device(self._device):
            trt.init_libnvinfer_plugins(self._logger, "")
            self._runtime = trt.Runtime(self._logger)
            engine = self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            self._stream = torch.cuda.Stream()
        if engine is None:
            raise RuntimeError(
                f"TensorRT {trt.__version__} cannot load {path}; build it with this version, on this GPU"
            )
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        input_names = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        weights = self._weights = weights_among(input_names, path)
        self._bound_weights = {name: self._as_input(weight, self._port(name)) for name, weight in weights.items()}
        self.inputs = tuple(self._port(name) for name in input_names if name not in weights)
        self.outputs = tuple(self._port(name) for name in names if name not in input_names)
        self.profiles = [
            {
                port.name: [tuple(shape) for shape in engine.get_tensor_profile_shape(port.name, index)]
                for port in self.inputs
            }
            for index in range(engine.num_optimization_profiles)
        ]
        self._contexts: dict[int, Any] = {}
        self._one_at_a_time = threading.Lock()

    def __call__(self, feed: Tensors) -> Tensors:
        with self._one_at_a_time, torch.cuda.device(self._device):
            context, _inputs, outputs = self._bind(feed)
            with in_order_with_pytorch(self._stream):
                self._launch(context)
        return outputs

    def cuda_graph_speedup(self, feed: Tensors, cuda_seconds: Callable[[Callable[[], object]], float]) -> float:
        """Measures how much faster a captured launch is; 0 where the plan cannot be captured."""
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
        """Returns a context that is ready to launch, with its inputs, which the caller keeps alive, and its outputs."""
        inputs = {port.name: self._as_input(feed[port.name], port) for port in self.inputs}
        context = self._context_for(inputs)
        for name, tensor in inputs.items():
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise RuntimeError(f"the plan does not take shape {list(tensor.shape)} for {name!r}")
        outputs = {}
        for port in self.outputs:
            shape = tuple(context.get_tensor_shape(port.name))
            if -1 in shape:
                raise RuntimeError(f"the size of {port.name!r} depends on values, which these plans do not support")
            outputs[port.name] = self._allocate(shape, port)
        _set_addresses(context, inputs | outputs)
        return context, inputs, outputs

    def _as_input(self, tensor: torch.Tensor, port: Port) -> torch.Tensor:
        """Gives a tensor the plan's dtype and alignment, which TensorRT assumes. A slice may not be aligned."""
        tensor = on_device(tensor, self._device).to(getattr(torch, port.dtype))
        is_usable = tensor.is_contiguous() and tensor.numel() and tensor.data_ptr() % _ALIGNMENT == 0
        return tensor if is_usable else self._allocate(tensor.shape, port).copy_(tensor)

    def _allocate(self, shape: Sequence[int], port: Port) -> torch.Tensor:
        """Allocates an aligned tensor, which has an address even if it is empty."""
        dtype, count = getattr(torch, port.dtype), math.prod(shape)
        memory = torch.empty(count + _ALIGNMENT, dtype=dtype, device=self._device)
        start = -memory.data_ptr() % _ALIGNMENT // dtype.itemsize
        return memory[start : start + count].view(shape)

    def _context_for(self, inputs: Tensors) -> Any:
        """Returns the execution context of the profile that takes these shapes, and makes it on first use."""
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
                    if not context.set_optimization_profile_async(index, self._stream.cuda_stream):
                        raise RuntimeError(f"TensorRT could not select profile {index}")
                    _set_addresses(context, self._bound_weights)
                    self._contexts[index] = context
                return self._contexts[index]
        raise RuntimeError(f"no profile of the plan takes the shapes { {n: list(t.shape) for n, t in inputs.items()} }")

    def _launch(self, context: Any) -> None:
        if not context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT failed to run the plan")


def _set_addresses(context: Any, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not context.set_tensor_address(name, _address(tensor)):
            raise RuntimeError(f"TensorRT refuses the memory of {name!r}")


def _address(tensor: torch.Tensor) -> int:
    """Returns a tensor's address. `data_ptr()` of an empty one is 0, which TensorRT takes for none."""
    return int(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize)
