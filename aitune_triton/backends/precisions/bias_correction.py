"""Takes the mean error of rounding a convolution's weights out of its bias.

After a ReLU no input is negative, so the errors do not cancel: each output channel is shifted.
"""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...runtime.graphs.onnx_session import open_session
from ...runtime.values.wire import Arrays
from ..onnx_files import save_model
from .layers import rounded_weights

_MAX_FEEDS = 8


def correct_biases(model: onnx.ModelProto, layers: Sequence[str], feeds: Iterable[Arrays], levels: int) -> None:
    """Corrects the biases of these layers in place. `levels` are the quantiser's, on each side of zero."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv" and node.name in layers]
    if not (biased := [node for node in convolutions if len(node.input) == 3 and node.input[2] in weights]):
        return
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    means = [_add_mean_error(watched.graph, node, weights[node.input[1]], levels) for node in biased]
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(save_model(watched, Path(scratch)))
        measured = [session.run(means, feed) for feed in itertools.islice(feeds, _MAX_FEEDS)]
    for node, errors in zip(biased, zip(*measured, strict=True), strict=True):
        bias = numpy_helper.to_array(weights[node.input[2]])
        shift = np.concatenate(errors).reshape(-1, len(bias)).mean(axis=0)
        node.input[2] = f"{node.name}/corrected bias"  # Another layer may share the old one.
        model.graph.initializer.append(numpy_helper.from_array(bias + shift, node.input[2]))


def _add_mean_error(graph: onnx.GraphProto, layer: onnx.NodeProto, weight: onnx.TensorProto, levels: int) -> str:
    """Adds nodes that measure a layer's mean error for each row and channel, and returns their output's name."""
    lost, error, mean = (f"{layer.name}/{name}" for name in ("lost", "error", "mean error"))
    exact = numpy_helper.to_array(weight)
    graph.initializer.append(numpy_helper.from_array(exact - rounded_weights(layer, exact, levels), lost))
    twin = helper.make_node("Conv", [layer.input[0], lost], [error])
    twin.attribute.extend(layer.attribute)
    graph.node.extend([twin, helper.make_node("GlobalAveragePool", [error], [mean])])
    graph.output.append(helper.make_tensor_value_info(mean, onnx.TensorProto.FLOAT, None))
    return mean
