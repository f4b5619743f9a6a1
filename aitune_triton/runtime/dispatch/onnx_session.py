"""Opens ONNX Runtime sessions. It does not import torch, which a model that only runs a graph does not need."""

from pathlib import Path
from typing import Any

import onnxruntime

from ..specs import Port
from ..values.dtypes import FROM_ONNX

CUDA_PROVIDER = "CUDAExecutionProvider"


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def open_session(path: Path, gpu: int | None = None, threads: int = 0, options: Any | None = None) -> Any:
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures arrive as exceptions.
    if gpu is None:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    if not has_cuda_provider():
        raise RuntimeError("this onnxruntime has no CUDA provider; replace it with onnxruntime-gpu")
    session = onnxruntime.InferenceSession(str(path), options, providers=[(CUDA_PROVIDER, {"device_id": gpu})])
    if CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not start its CUDA provider; check its CUDA and cuDNN libraries")
    session.disable_fallback()
    return session


def session_ports(session: Any) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Inputs and outputs as Triton's native backend sees them: those of the live session."""

    def port(value: Any) -> Port:
        shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
        return Port(value.name, FROM_ONNX.get(value.type, value.type), shape)

    return tuple(map(port, session.get_inputs())), tuple(map(port, session.get_outputs()))
