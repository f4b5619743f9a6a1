"""Runs an OpenVINO model on torch tensors."""

import importlib
import json
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...runtime.graphs.finite import is_finite
from ...runtime.graphs.guard import Tensors, UnprovenError, extremes
from ...runtime.graphs.tensors import as_numpy

LARGEST_INTEGER = 1 << 24
"""OpenVINO holds integers in 32 bits, and computes with some of them in float32."""

PORT_NAMES = "aitune_port_names"
"""The key of a model's metadata that holds them. Its own names are lost where one tensor is several outputs."""

_SETTINGS = {
    # Left to itself, it rounds to bfloat16 or int8 on a CPU that has these.
    "EXECUTION_MODE_HINT": "ACCURACY",
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    # Instances share the cores, and each is told its number of threads.
    "ENABLE_CPU_PINNING": False,
    "ENABLE_HYPER_THREADING": True,
}


def import_openvino() -> Any:
    """Imports OpenVINO without its telemetry, which would report each import over the network."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


class OpenVinoRunner:
    """Runs a model. It declines a call whose integers it would round, or whose floats are not finite."""

    library = "openvino"

    def __init__(self, path: Path, device: str = "cpu", threads: int = 0) -> None:
        core = import_openvino().Core()
        model = core.read_model(path)
        self._input_names, self._output_names = json.loads(model.get_rt_info(PORT_NAMES).astype(str))
        compiled = core.compile_model(model, "CPU", _SETTINGS | {"INFERENCE_NUM_THREADS": threads})
        self._request, self._one_at_a_time = compiled.create_infer_request(), threading.Lock()

    def __call__(self, feed: Tensors) -> Tensors:
        arrays = [_as_input(name, feed[name]) for name in self._input_names]
        with self._one_at_a_time:
            made = self._request.infer(arrays, share_inputs=True)
        return dict(zip(self._output_names, map(torch.from_numpy, made.to_tuple()), strict=True))


def _as_input(name: str, tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Returns a tensor as an array, or declines the call if OpenVINO would get its values wrong."""
    if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
        least, most = extremes(tensor)
        if max(-least, most) > LARGEST_INTEGER:
            raise UnprovenError(f"{name!r} holds an integer beyond {LARGEST_INTEGER}, which OpenVINO would round")
    if not is_finite(tensor):
        raise UnprovenError(f"{name!r} holds an inf, and OpenVINO could hide a NaN that comes of it")
    return np.ascontiguousarray(as_numpy(tensor))
