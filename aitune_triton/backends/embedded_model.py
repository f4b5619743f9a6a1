"""Serves a backend's graphs on the embedded server, with the runner that tuning uses."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils
from torch.utils.dlpack import from_dlpack

from ..runtime.relay.exchange import respond
from ..runtime.values.merging import answer_alone, answer_together
from .base import Backend
from .native_rules import renamed


def model_class_for(backend: Backend) -> type:
    """Returns the class that Triton's Python backend loads in place of that native backend."""

    class TritonPythonModel:
        """What Triton loads for a config that names this backend."""

        def initialize(self, args: dict[str, str]) -> None:
            """Opens the graph, and refuses a config that the native backend would refuse."""
            config = json.loads(args["model_config"])
            path = Path(pb_utils.get_model_dir()) / (config.get("default_model_filename") or backend.file_name)
            device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
            runner: Any = backend.open_runner(path, device)
            self._runner = runner
            profiles = len(getattr(runner, "profiles", ()))
            self._names = backend.config_names(runner.inputs, runner.outputs)
            inputs, outputs = renamed(runner.inputs, self._names), renamed(runner.outputs, self._names)
            backend.rules.require_loadable(config, inputs, outputs, profiles)
            self._inputs = {listed.name: port for listed, port in zip(inputs, runner.inputs, strict=True)}
            if backend.runs_on_torch_threads and (threads := config.get("parameters", {}).get("INTRA_OP_THREAD_COUNT")):
                torch.set_num_threads(int(threads["string_value"]))
            self._batches = config["max_batch_size"] > 0

        def execute(self, requests: Sequence[Any]) -> list[Any]:
            """Answers Triton's requests: as one call if the model batches, else one by one."""
            feeds = [dict(map(self._named_input, request.inputs())) for request in requests]
            if self._batches:
                return list(map(_respond, answer_together(feeds, self._run)))
            return [_respond(answer_alone(feed, self._run)) for feed in feeds]

        def _named_input(self, tensor: Any) -> tuple[str, Any]:
            port = self._inputs[tensor.name()]
            return port.name, to_torch(tensor, port.dtype)

        def _run(self, feed: dict[str, Any]) -> dict[str, Any]:
            return {self._names.get(name, name): tensor for name, tensor in self._runner(feed).items()}

    return TritonPythonModel


def _respond(answer: dict[str, Any] | Exception) -> Any:
    if isinstance(answer, Exception):
        return respond(answer)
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
