"""ONNX Runtime, on the CPU or with CUDA."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from ..runtime.onnx_session import CUDA_PROVIDER, open_session, session_ports
from .backend import FUSED, Built, Job

if TYPE_CHECKING:
    from ..runtime.gate import Runner


def why_unavailable(device: str) -> str | None:
    if device != "cpu" and CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "this onnxruntime has no CUDA provider (pip uninstall onnxruntime; pip install onnxruntime-gpu)"
    return None


def build(job: Job) -> Built:
    path = job.source
    if job.conversion == FUSED:
        from .fusion import fuse

        path = fuse(job.source, job.folder)
    elif job.conversion:
        from .precision import convert

        path = convert(job.source, job.folder, job.conversion, job.feeds, for_tensorrt=False)
    session = open_session(path, None if job.device == "cpu" else int(job.device.partition(":")[2]))
    inputs, outputs = session_ports(session)
    if all(port.dtype != "bfloat16" for port in (*inputs, *outputs)):  # NumPy has no such type.
        with np.load(job.feeds[0]) as feed:
            session.run(None, {port.name: feed[port.name] for port in inputs})
    return Built(path, inputs, outputs)


def open_runner(path: Path, device: str) -> "Runner":
    from ..runtime.onnx_runner import OnnxRunner

    return OnnxRunner(path, device)
