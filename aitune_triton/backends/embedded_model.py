"""Serves a backend's graphs on the embedded server, with the runner that tuning uses."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils
from torch.utils.dlpack import from_dlpack

from ..runtime.relay.exchange import as_response
from .base import Backend
from .served_runner import ServedRunner


def model_class_for(backend: Backend) -> type:
    """Returns the class that Triton's Python backend loads in place of that native backend."""

    class TritonPythonModel:
        """What Triton loads for a config that names this backend."""

        def initialize(self, args: dict[str, str]) -> None:
            """Opens the graph, and refuses a config that the native backend would refuse."""
            gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
            self._graph = ServedRunner(backend, json.loads(args["model_config"]), Path(pb_utils.get_model_dir()), gpu)

        def execute(self, requests: Sequence[Any]) -> list[Any]:
            """Answers Triton's requests: as one call if the model batches, else one by one."""
            feeds = [dict(map(self._named_input, request.inputs())) for request in requests]
            return [_respond(answer) for answer in self._graph.answer_tensors(feeds)]

        def _named_input(self, tensor: Any) -> tuple[str, Any]:
            return tensor.name(), to_torch(tensor, self._graph.inputs[tensor.name()].dtype)

    return TritonPythonModel


def _respond(answer: dict[str, Any] | Exception) -> Any:
    if isinstance(answer, Exception):
        return as_response(answer)
    return pb_utils.InferenceResponse([from_torch(name, tensor) for name, tensor in answer.items()])


def to_torch(tensor: Any, dtype: str) -> Any:
    """Converts a tensor of Triton's, which may be on either device, whatever was asked for."""
    if tensor.is_cpu():
        if dtype == "bfloat16":
            return from_dlpack(tensor.to_dlpack()).clone()
        return torch.from_numpy(tensor.as_numpy())
    # The memory goes back to Triton's pool with the last reference, and nothing waits for our stream.
    copy = from_dlpack(tensor.to_dlpack()).clone()
    torch.cuda.current_stream(copy.device).synchronize()
    return copy


def from_torch(name: str, tensor: torch.Tensor) -> Any:
    """Converts a torch tensor to one of Triton's."""
    # Triton's own test for contiguity skips axis 0, and would send wrong data for `x[::2]`.
    tensor = tensor.detach().contiguous()
    if tensor.is_cuda or tensor.dtype == torch.bfloat16:
        return pb_utils.Tensor.from_dlpack(name, tensor)
    return pb_utils.Tensor(name, tensor.numpy())
