"""Measures what each layer in int8 costs the graph's outputs. A switch puts one at a time into int8."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...runtime.graphs.onnx_session import open_session
from ...runtime.values.wire import Array, Arrays
from ..onnx_files import save_model
from .layers import rounded_weights

_SWITCH = "aitune/rounded layer"


def most_sensitive_first(
    model: onnx.ModelProto, layers: Sequence[str], feeds: Sequence[Arrays], levels: int
) -> list[str]:
    """Sorts layers by how much each, alone in int8, changes the outputs."""
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(save_model(_with_switches(model, layers, levels), Path(scratch)))
        harm = np.zeros(len(layers))
        for feed in feeds:
            exact = session.run(None, feed | {_SWITCH: np.array(-1)})
            harm += [_error(exact, session.run(None, feed | {_SWITCH: np.array(n)})) for n in range(len(layers))]
    return [layers[place] for place in np.argsort(-harm, kind="stable")]


def _error(exact: Sequence[Array], rounded: Sequence[Array]) -> float:
    """Measures how far outputs differ: relatively for floats, and otherwise as the share of values that differ."""
    total = 0.0
    for want, got in zip(exact, rounded, strict=True):
        if want.shape != got.shape:
            total += 1
        elif want.dtype.kind == "f":
            want, got = (np.nan_to_num(side.astype(np.float64), posinf=0, neginf=0) for side in (want, got))
            total += np.square(got - want).sum() / (np.square(want).sum() or 1)
        else:
            total += np.count_nonzero(got != want) / (want.size or 1)
    return total


def _with_switches(model: onnx.ModelProto, layers: Sequence[str], levels: int) -> onnx.ModelProto:
    """Copies a model, with one more input that picks the layer to round."""
    switched = onnx.ModelProto()
    switched.CopyFrom(model)
    graph, weights = switched.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    graph.input.append(helper.make_tensor_value_info(_SWITCH, onnx.TensorProto.INT64, []))
    del graph.node[:]
    for node in model.graph.node:
        if node.name not in layers:
            graph.node.append(node)
            continue
        rounded = rounded_weights(node, numpy_helper.to_array(weights[node.input[1]]), levels)
        place, is_on, weight, given = (f"{node.name}/{name}" for name in ("place", "is on", "weight", "input"))
        graph.initializer.append(numpy_helper.from_array(np.array(layers.index(node.name)), place))
        graph.initializer.append(numpy_helper.from_array(rounded, weight))
        parts = [f"{node.name}/{name}" for name in ("integers", "scale", "zero")]
        rounding = [
            helper.make_node("DynamicQuantizeLinear", node.input[:1], parts),
            helper.make_node("DequantizeLinear", parts, [given]),
        ]
        twin = _branch(node, "twin", [given, weight, *node.input[2:]], rounding)
        graph.node.append(helper.make_node("Equal", [_SWITCH, place], [is_on]))
        graph.node.append(
            helper.make_node("If", [is_on], node.output, then_branch=twin, else_branch=_branch(node, "own", node.input))
        )
    return switched


def _branch(
    layer: onnx.NodeProto, name: str, inputs: Sequence[str], before: Sequence[onnx.NodeProto] = ()
) -> onnx.GraphProto:
    """Builds the branch of an `If` that runs a layer on these inputs."""
    copy = helper.make_node(layer.op_type, inputs, [output := f"{layer.name}/{name}"])
    copy.attribute.extend(layer.attribute)
    result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
    return helper.make_graph([*before, copy], output, [], [result])
