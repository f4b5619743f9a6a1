"""Replaces the seven nodes of an RMS norm by ONNX Runtime's one. In a decode step, each costs more than its arithmetic.

weight * (x * Reciprocal(Sqrt(ReduceMean(Pow(x, 2), last axis) + epsilon)))
"""

from collections.abc import Iterator

import onnx_ir as ir

from .node_writer import NodeWriter, constant_of, numbered, operator_of, rank_of, take_the_place_of

_MAX_WIDTH = 8192
"""Some releases' kernel adds its terms one after another, which loses digits in a longer sum."""


def fuse_rms_norms(graph: ir.Graph) -> None:
    writer = NodeWriter(numbered("rms_norm"))
    for node in graph:
        for weight, normed in _both_orders(node.outputs[0], "Mul"):
            for source, factor in _both_orders(normed, "Mul"):
                if (epsilon := _epsilon_of(factor, source)) is not None and _is_weight_for(weight, source):
                    fused = writer.add("SimplifiedLayerNormalization", source, weight, axis=-1, epsilon=epsilon)
                    take_the_place_of(node.outputs[0], fused)
    graph.extend(writer.nodes)


def _epsilon_of(factor: ir.Value, source: ir.Value) -> float | None:
    """Returns None unless the factor is one over the root of the source's mean square and a number."""
    total = _first_input_of(_first_input_of(factor, "Reciprocal"), "Sqrt")
    for mean, number in _both_orders(total, "Add"):
        values = constant_of(number) or []
        if len(values) == 1 and rank_of(number) in (0, 1) and _is_mean_square(mean, source):
            return float(values[0])
    return None


def _is_mean_square(mean: ir.Value, source: ir.Value) -> bool:
    node, rank = mean.producer(), rank_of(source)
    if node is None or not rank or len(inputs := _inputs_of(mean, "ReduceMean")) != 2:
        return False
    base, exponent = _inputs_of(inputs[0], "Pow") or (None, None)
    is_of_last_axis = constant_of(inputs[1]) in ([-1], [rank - 1]) and node.attributes.get_int("keepdims", 1) == 1
    return is_of_last_axis and base is source and constant_of(exponent) == [2] and rank_of(exponent) in (0, 1)


def _is_weight_for(weight: ir.Value, source: ir.Value) -> bool:
    if not weight.is_initializer() or weight.shape is None or source.shape is None or source.dtype != ir.DataType.FLOAT:
        return False
    return isinstance(width := source.shape[-1], int) and width <= _MAX_WIDTH and list(weight.shape) == [width]


def _inputs_of(value: ir.Value | None, operator: str) -> list[ir.Value]:
    """Returns nothing if another operator has made the value."""
    node = None if value is None else value.producer()
    return list(filter(None, node.inputs)) if node is not None and operator_of(node) == operator else []


def _first_input_of(value: ir.Value | None, operator: str) -> ir.Value | None:
    return next(iter(_inputs_of(value, operator)), None)


def _both_orders(value: ir.Value | None, operator: str) -> Iterator[tuple[ir.Value, ir.Value]]:
    if inputs := _inputs_of(value, operator):
        yield inputs[0], inputs[1]
        yield inputs[1], inputs[0]
