"""Measures what int8 costs each layer: a twin of it runs beside it, on rounded inputs and weights."""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...runtime.dispatch.onnx_session import open_session
from ...runtime.values.wire import Array, Arrays
from ..onnx_files import save_model

_MOST_FEEDS = 8
_WEIGHT_LEVELS = 63


def most_sensitive_first(model: onnx.ModelProto, layers: Sequence[str], feeds: Iterable[Arrays]) -> list[str]:
    """By the relative error of a layer's own output."""
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = {node.name: node for node in model.graph.node}
    errors = [_add_twin(watched.graph, nodes[name], weights[nodes[name].input[1]]) for name in layers]
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(save_model(watched, Path(scratch)))
        measured = [session.run(errors, feed) for feed in itertools.islice(feeds, _MOST_FEEDS)]
    return [layers[place] for place in np.argsort(-np.nan_to_num(measured).mean(axis=0), kind="stable")]


def _add_twin(graph: onnx.GraphProto, layer: onnx.NodeProto, weight: onnx.TensorProto) -> str:
    """Returns the output that holds its error."""

    def add(operator: str, inputs: Sequence[str], name: str, **attributes: int) -> str:
        graph.node.append(helper.make_node(operator, inputs, [own(name)], **attributes))  # type: ignore[arg-type]
        return own(name)

    def own(name: str) -> str:
        return f"{layer.name}/twin/{name}"

    parts = [own("integers"), own("scale"), own("zero")]
    graph.node.append(helper.make_node("DynamicQuantizeLinear", layer.input[:1], parts))
    graph.initializer.append(numpy_helper.from_array(_rounded(layer, numpy_helper.to_array(weight)), own("weight")))
    inputs = [add("DequantizeLinear", parts, "input"), own("weight"), *layer.input[2:]]
    twin = helper.make_node(layer.op_type, inputs, [own("output")])
    twin.attribute.extend(layer.attribute)
    graph.node.append(twin)
    noise = add("ReduceSumSquare", [add("Sub", [own("output"), layer.output[0]], "difference")], "noise", keepdims=0)
    error = add("Div", [noise, add("ReduceSumSquare", layer.output[:1], "signal", keepdims=0)], "error")
    graph.output.append(helper.make_tensor_value_info(error, onnx.TensorProto.FLOAT, []))
    return error


def _rounded(layer: onnx.NodeProto, weight: Array) -> Array:
    """With a scale for each output channel."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    channels = 0 if layer.op_type == "Conv" or is_transposed else weight.ndim - 1
    peaks = np.abs(weight).max(axis=tuple(axis for axis in range(weight.ndim) if axis != channels), keepdims=True)
    step = np.where(peaks > 0, peaks / _WEIGHT_LEVELS, 1)
    return np.asarray(np.round(weight / step) * step, weight.dtype)
