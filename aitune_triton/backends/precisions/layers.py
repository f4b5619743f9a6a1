"""Finds the layers of an ONNX graph that a quantiser can take."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ...errors import AttemptFailedError
from ...runtime.values.wire import Array


def load_for_quantising(path: Path) -> onnx.ModelProto:
    """Loads a model, and gives weights of its own to an output layer that shares the table of embeddings."""
    model = onnx.load(path)
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in weights]:
        order = next((list(attribute.ints) for attribute in node.attribute if attribute.name == "perm"), None)
        transposed = numpy_helper.to_array(weights[node.input[0]]).transpose(order)
        graph.initializer.append(numpy_helper.from_array(transposed, node.output[0]))
        graph.node.remove(node)
    # The quantiser transposes the weights of Gemm, and then trips over their old shapes. The other shapes must stay,
    # as the rewrites for long sequences find attention and a cache by them.
    stored = {tensor.name for tensor in graph.initializer}
    computed = [value for value in graph.value_info if value.name not in stored]
    del graph.value_info[:]
    graph.value_info.extend(computed)
    return model


def layers_of(model: onnx.ModelProto, operators: Collection[str]) -> list[onnx.NodeProto]:
    """Lists the nodes of these operators that have float weights. Without any, the attempt fails."""
    weights = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    if not (layers := [node for node in model.graph.node if node.op_type in operators and node.input[1] in weights]):
        raise AttemptFailedError("it has no weights that this precision applies to")
    return layers


def rounded_weights(layer: onnx.NodeProto, weight: Array, levels: int) -> Array:
    """Rounds weights as the quantiser does: to `levels` steps on each side of zero, with a scale for each channel."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    channels = 0 if layer.op_type == "Conv" or is_transposed else weight.ndim - 1
    peaks = np.abs(weight).max(axis=tuple(axis for axis in range(weight.ndim) if axis != channels), keepdims=True)
    step = np.where(peaks > 0, peaks / levels, 1)
    return np.asarray(np.round(weight / step) * step, weight.dtype)
