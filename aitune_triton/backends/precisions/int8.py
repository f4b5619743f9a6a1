"""int8 for weights and activations, through ONNX Runtime's quantiser."""

import itertools
import math
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from ...runtime.values.wire import Arrays
from ..conversion import ConversionJob
from ..onnx_files import save_model
from .bias_correction import correct_biases
from .layers import layers_of, load_for_quantising
from .sensitivity import most_sensitive_first

_PRODUCTS = ["MatMul", "Gemm"]
# Between two convolutions, each of these would cost a trip to floats and back.
_BETWEEN_CONVOLUTIONS = ["Add", "Relu", "MaxPool"]
# Each is run once for each layer.
_RANKING_FEEDS = 2


class _Calibration:
    """Hands the quantiser the recorded inputs."""

    def __init__(self, job: ConversionJob) -> None:
        self._feeds = job.read_feeds()

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def convert_dynamically(job: ConversionJob) -> Path:
    """Quantises the weights of products. The scale of the activations is found at each call."""
    model = load_for_quantising(job.source)
    layers_of(model, _PRODUCTS)
    return _quantize(job, model, quantization.quantize_dynamic, op_types_to_quantize=["MatMul"])


def convert_statically(job: ConversionJob) -> Path:
    """Quantises weights and activations, with scales from the recorded inputs. Values beyond those are clipped."""
    model = load_for_quantising(job.source)
    layers = [node.name for node in layers_of(model, ["Conv", *_PRODUCTS])]
    levels = 127 if job.symmetric else 64
    if job.share_in_float:
        spared = min(math.ceil(job.share_in_float * len(layers)), len(layers) - 1)
        feeds = list(itertools.islice(job.read_feeds(), _RANKING_FEEDS))
        layers = most_sensitive_first(model, layers, feeds, levels)[spared:]
    correct_biases(model, layers, job.read_feeds(), levels)
    operators = ["Conv", *_PRODUCTS, *_BETWEEN_CONVOLUTIONS]
    in_int8 = layers if job.symmetric else [*layers, *_after_convolutions(model.graph, layers)]
    return _quantize(
        job,
        model,
        quantization.quantize_static,
        calibration_data_reader=_Calibration(job),
        op_types_to_quantize=operators,
        nodes_to_quantize=in_int8,
        activation_type=quantization.QuantType.QInt8 if job.symmetric else quantization.QuantType.QUInt8,
        extra_options={
            "ActivationSymmetric": job.symmetric,
            "QuantizeBias": not job.symmetric,
            "OpTypesToExcludeOutputQuantization": ["Conv", *_PRODUCTS] if job.symmetric else _PRODUCTS,
            "TensorQuantOverrides": _unused_ranges(model.graph, operators, in_int8),
        },
    )


def _unused_ranges(graph: onnx.GraphProto, operators: Collection[str], in_int8: Collection[str]) -> dict[str, Any]:
    """Makes up ranges for the tensors that stay in floats. The quantiser would fail on a masked query's NaN."""
    staying, needed = set[str](), {tensor.name for tensor in graph.initializer} | {""}
    for node in graph.node:
        if node.op_type in operators:
            (needed if node.name in in_int8 else staying).update(node.input, node.output)
    return {name: [{"rmin": np.array(0, np.float32), "rmax": np.array(1, np.float32)}] for name in staying - needed}


def _after_convolutions(graph: onnx.GraphProto, layers: Collection[str]) -> list[str]:
    """Lists the nodes that read only what is in int8 already."""
    in_int8, followers = set[str](), []
    for node in graph.node:
        follows = node.op_type in _BETWEEN_CONVOLUTIONS and in_int8.issuperset(node.input)
        if follows or (node.op_type == "Conv" and node.name in layers):
            in_int8.update(node.output)
        if follows:
            followers.append(node.name)
    return followers


def _quantize(job: ConversionJob, model: onnx.ModelProto, quantize: Callable[..., None], **options: Any) -> Path:
    """Runs one of ONNX Runtime's quantisers, and returns the new file. It empties `model` to save memory."""
    with tempfile.TemporaryDirectory() as scratch:
        source, target = save_model(model, Path(scratch) / "source"), Path(scratch) / "quantized.onnx"
        model.Clear()
        # Full-range weights overflow on CPUs without VNNI, so a graph proven on one CPU would be wrong on another.
        common = {"reduce_range": not job.symmetric, "per_channel": True, "use_external_data_format": True}
        quantize(source, target, **options, **common)
        return save_model(onnx.load(target), job.folder)
