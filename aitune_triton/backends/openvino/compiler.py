"""An ONNX file to OpenVINO's own format, which is not yet tied to a CPU."""

import json
import platform
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import torch

from ...runtime.specs import Needs, Port
from ..base import Compiled, Job
from ..conversion import ConversionJob
from ..onnx_files import read_structure
from . import OpenVino
from .faithful_graphs import require_faithful
from .runner import PORT_NAMES, OpenVinoRunner, import_openvino


def compile_and_try(job: Job) -> Compiled:
    """Translates a graph that OpenVINO computes as PyTorch does, and calls it once."""
    require_faithful(job.source)
    source = job.source
    if job.conversion:
        source = job.conversion.apply(ConversionJob(source, job.folder / "converted", job.feeds))
    path = job.folder / "model" / OpenVino.file_name
    inputs, outputs = translate(source, path)
    with np.load(job.feeds[0]) as arrays:
        OpenVinoRunner(path)({port.name: torch.from_numpy(arrays[port.name]) for port in inputs})
    # Its kernels for another family of processors are other code, which this build has not proven.
    return Compiled(path, inputs, outputs, needs=Needs(platform.machine()))


def translate(source: Path, target: Path) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Writes an ONNX file in OpenVINO's format, and returns its inputs and outputs."""
    graph, openvino = read_structure(source).graph, import_openvino()
    inputs, outputs = _ports(graph.input), _ports(graph.output)
    model = openvino.Core().read_model(source)
    model.set_rt_info(json.dumps([[port.name for port in ports] for ports in (inputs, outputs)]), PORT_NAMES)
    openvino.save_model(model, target, compress_to_fp16=False)
    return inputs, outputs


def _ports(values: Iterable[onnx.ValueInfoProto]) -> tuple[Port, ...]:
    def port(name: str, tensor: onnx.TypeProto.Tensor) -> Port:
        shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
        return Port(name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)

    return tuple(port(value.name, value.type.tensor_type) for value in values)
