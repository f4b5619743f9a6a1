"""int8, through ONNX Runtime's quantiser."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from ...errors import AttemptFailedError
from ...runtime.values.wire import Arrays
from ..conversion import ConversionJob
from ..onnx_files import save_model

_QUANTIZED_OPERATORS = ["MatMul", "Gemm", "Conv"]


class _Calibration:
    """Hands the quantiser the recorded inputs."""

    def __init__(self, job: ConversionJob) -> None:
        self._feeds = job.read_feeds()

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def convert_dynamically(job: ConversionJob) -> Path:
    return _quantize(job, quantization.quantize_dynamic, lambda _: {"op_types_to_quantize": ["MatMul"]})


def convert_statically(job: ConversionJob) -> Path:
    def options(nodes: list[str]) -> dict[str, Any]:
        return {
            "calibration_data_reader": _Calibration(job),
            "op_types_to_quantize": _QUANTIZED_OPERATORS,
            "nodes_to_quantize": nodes,
            "activation_type": quantization.QuantType.QInt8 if job.symmetric else quantization.QuantType.QUInt8,
            "extra_options": {
                "ActivationSymmetric": job.symmetric,
                "QuantizeBias": not job.symmetric,
                "OpTypesToExcludeOutputQuantization": _QUANTIZED_OPERATORS if job.symmetric else ["MatMul"],
            },
        }

    return _quantize(job, quantization.quantize_static, options)


def _quantize(
    job: ConversionJob, quantize: Callable[..., None], options: Callable[[list[str]], dict[str, Any]]
) -> Path:
    model = onnx.load(job.source)
    # The quantiser transposes the weights of Gemm, and then trips over their old shapes.
    del model.graph.value_info[:]
    weights = {tensor.name for tensor in model.graph.initializer}
    nodes = [n.name for n in model.graph.node if n.op_type in _QUANTIZED_OPERATORS and n.input[1] in weights]
    if not nodes:
        raise AttemptFailedError("it has no weights that int8 applies to")
    with tempfile.TemporaryDirectory() as scratch:
        source, target = save_model(model, Path(scratch) / "source"), Path(scratch) / "quantized.onnx"
        del model
        # Full-range weights overflow on CPUs without VNNI, so a graph proven on one CPU would be wrong on another.
        common = {"reduce_range": not job.symmetric, "per_channel": True, "use_external_data_format": True}
        quantize(source, target, **options(nodes), **common)
        return save_model(onnx.load(target), job.folder)
