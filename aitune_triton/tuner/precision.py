"""Puts a lower precision into an ONNX graph. Inputs and outputs keep their dtypes."""

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..runtime.onnx_session import open_session
from ..runtime.wire import Arrays
from .failure import AttemptFailedError, NotRunError
from .onnx_files import save_model

# Half of float16's largest value, as later requests may run hotter than the recorded ones.
_FLOAT16_LIMIT = 32_000
_QUANTIZED_OPERATORS = ["MatMul", "Gemm", "Conv"]


def convert(source: Path, folder: Path, conversion: str, feeds: Sequence[Path], for_tensorrt: bool) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        if conversion == "fp16":
            model = _to_float16(source, feeds, Path(scratch))
        elif conversion == "bf16":
            model = _to_bfloat16(source, feeds)
        else:
            model = _to_int8(source, feeds, Path(scratch), conversion == "int8 dynamic", for_tensorrt)
    return save_model(model, folder)


def _read(feeds: Sequence[Path]) -> Iterator[Arrays]:
    for path in feeds:
        with np.load(path) as arrays:
            yield dict(arrays)


def _to_float16(source: Path, feeds: Sequence[Path], scratch: Path) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    large = _large_tensors(source, feeds, scratch)
    model = onnx.load(source)
    kept = [node.name for node in model.graph.node if large.intersection((*node.input, *node.output))]
    converted: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
    _join_float32_nodes(converted.graph, large)
    OnnxModel(converted).topological_sort()
    return converted


def _join_float32_nodes(graph: onnx.GraphProto, large: set[str]) -> None:
    """The converter casts to float16 and back between two nodes that it keeps, which is where the overflow is."""
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    for node in graph.node:
        is_cast_back = node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT
        if is_cast_back and node.input[0] in large and node.input[0] in casts:
            node.input[0] = casts[node.input[0]]


def _large_tensors(source: Path, feeds: Sequence[Path], scratch: Path) -> set[str]:
    """The tensors whose recorded values float16 cannot safely hold."""
    onnx.shape_inference.infer_shapes_path(source, scratch / "inferred.onnx")
    inferred = onnx.load(scratch / "inferred.onnx", load_external_data=False).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    names = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    names |= {tensor.name for tensor in inferred.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    model = onnx.load(source)
    for name in sorted(names):
        model.graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}/abs"]))
        model.graph.node.append(onnx.helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}/peak", onnx.TensorProto.FLOAT, []))
    session = open_session(save_model(model, scratch / "watched"))
    large: set[str] = set()
    for feed in _read(feeds):
        peaks = session.run([f"{name}/peak" for name in sorted(names)], feed)
        large.update(name for name, peak in zip(sorted(names), peaks, strict=True) if peak > _FLOAT16_LIMIT)
    return large


def _to_bfloat16(source: Path, feeds: Sequence[Path]) -> onnx.ModelProto:
    try:
        autocast = importlib.import_module("modelopt.onnx.autocast")
    except ImportError:
        raise NotRunError("bf16 needs NVIDIA's Model Optimizer: pip install 'aitune-triton[modelopt]'") from None
    model: onnx.ModelProto = autocast.convert_to_mixed_precision(
        str(source), low_precision_type="bf16", keep_io_types=True, calibration_data=str(feeds[0]), data_max=np.inf
    )
    return model


class _Calibration:
    def __init__(self, feeds: Sequence[Path]) -> None:
        self._feeds = _read(feeds)

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def _to_int8(source: Path, feeds: Sequence[Path], scratch: Path, dynamic: bool, for_tensorrt: bool) -> onnx.ModelProto:
    from onnxruntime import quantization

    model = onnx.load(source)
    # The quantiser transposes the weights of Gemm, and then trips over their old shapes.
    del model.graph.value_info[:]
    weights = {tensor.name for tensor in model.graph.initializer}
    nodes = [n.name for n in model.graph.node if n.op_type in _QUANTIZED_OPERATORS and n.input[1] in weights]
    if not nodes:
        raise AttemptFailedError("it has no weights that int8 applies to")
    source, target = save_model(model, scratch / "source"), scratch / "quantized.onnx"
    del model
    # Full-range weights overflow on CPUs without VNNI, so a graph proven on one CPU would be wrong on another.
    common: dict[str, Any] = {"reduce_range": not for_tensorrt, "per_channel": True, "use_external_data_format": True}
    if dynamic:
        quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], **common)
    else:
        # TensorRT takes only symmetric int8, and a bias in floats.
        extra = {"ActivationSymmetric": for_tensorrt, "QuantizeBias": not for_tensorrt}
        quantization.quantize_static(
            source,
            target,
            _Calibration(feeds),
            op_types_to_quantize=_QUANTIZED_OPERATORS,
            nodes_to_quantize=nodes,
            activation_type=quantization.QuantType.QInt8 if for_tensorrt else quantization.QuantType.QUInt8,
            extra_options=extra
            | {"OpTypesToExcludeOutputQuantization": _QUANTIZED_OPERATORS if for_tensorrt else ["MatMul"]},
            **common,
        )
    return onnx.load(target)
