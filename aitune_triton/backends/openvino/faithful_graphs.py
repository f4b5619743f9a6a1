"""Keeps from OpenVINO the graphs that it would compute differently, on values that no recorded call may have had."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...errors import AttemptFailedError
from .runner import LARGEST_INTEGER

_MOVING = {
    *("Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "Max", "Min", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    *("Trilu", "Unsqueeze", "Where", "ReduceMax", "ReduceMin", "Clip"),
}
"""Their results are among their operands."""
_TESTING = {"And", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Not", "Or", "Shape"}
_COMPUTING = {
    *("Abs", "Add", "Cos", "CumSum", "Div", "Erf", "Exp", "Mul", "Neg", "Pow", "Range", "Reciprocal", "Sin", "Sqrt"),
    *("Sub", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh"),
    *("AveragePool", "BatchNormalization", "Conv", "Gemm", "GlobalAveragePool", "LayerNormalization", "MatMul"),
    *("MaxPool", "ReduceL2", "ReduceMean", "ReduceSum"),
}
_DTYPES = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_LONGEST_NORM = 4096


def require_faithful(path: Path) -> None:
    """Raises `AttemptFailedError` unless OpenVINO is known to compute all of a graph as PyTorch does."""
    graph = ShapeInferencePass(check_type=False, strict_mode=False)(ir.load(path)).model.graph
    operators = {node.op_type for node in graph if not _finds_an_integer(node)}
    if others := sorted(operators - _MOVING - _TESTING - _COMPUTING):
        raise AttemptFailedError(f"OpenVINO is not known to compute {', '.join(others)} as PyTorch does")
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.dtype not in _DTYPES:
            raise AttemptFailedError(f"it computes in {str(value.dtype).lower()}, and OpenVINO would not")
    if any(node.op_type == "AveragePool" and node.attributes.get_int("ceil_mode", 0) for node in graph):
        raise AttemptFailedError("it averages with ceil_mode, where OpenVINO counts the padding differently")
    if any(node.op_type == "LayerNormalization" and not _is_short(node) for node in graph):
        raise AttemptFailedError(f"a layer norm may span over {_LONGEST_NORM} values, where OpenVINO's sums drift")
    if any(array is not None and not array.size for array in map(_constant, graph.outputs)):
        raise AttemptFailedError("it returns an empty constant, whose shape OpenVINO loses")
    _require_small_integers(graph)
    _require_no_hidden_nan(graph)


def _finds_an_integer(node: ir.Node) -> bool:
    """Tells whether a node finds the place of the least or greatest integer, as a lowered `amax` of integers does."""
    return node.op_type in ("ArgMax", "ArgMin") and node.inputs[0] is not None and _is_integer(node.inputs[0])


def _is_short(norm: ir.Node) -> bool:
    """Tells whether a layer norm is known to span few enough values."""
    shape = norm.inputs[0] and norm.inputs[0].shape
    sizes = shape[norm.attributes.get_int("axis", -1) :] if shape else (None,)
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes) <= _LONGEST_NORM


def _require_small_integers(graph: ir.Graph) -> None:
    """Refuses a graph in which an integer could pass the limit. The runner holds only the inputs to it."""
    given = {value for value in graph.inputs if _is_integer(value)}
    for node in graph:
        operands = [value for value in node.inputs if value is not None]
        # The end of a slice is often the largest integer there is.
        if any(map(_is_large_constant, operands[:1] if node.op_type == "Slice" else operands)):
            raise AttemptFailedError(f"it holds an integer beyond {LARGEST_INTEGER}, which OpenVINO would round")
        if not any(map(_is_integer, node.outputs)) or node.op_type in _TESTING:
            continue
        if node.op_type.startswith("Cast") and operands[0].dtype == ir.DataType.FLOAT:
            raise AttemptFailedError("it turns floats into integers, which OpenVINO holds in 32 bits")
        if given.intersection(operands):
            if node.op_type in _COMPUTING:
                raise AttemptFailedError("it computes with a request's integers, which OpenVINO holds in 32 bits")
            given.update(node.outputs)


def _require_no_hidden_nan(graph: ir.Graph) -> None:
    """Refuses a graph in which an inf or NaN could arise and then vanish. The runner checks only the inputs."""
    doubtful: set[ir.Value] = set()
    for node in graph:
        is_reached = not doubtful.isdisjoint(node.inputs)
        if is_reached and _hides_nan(node):
            raise AttemptFailedError(f"an inf or NaN could reach {node.op_type}, where OpenVINO would hide it")
        if is_reached or _may_make_inf(node):
            doubtful.update(value for value in node.outputs if value.dtype == ir.DataType.FLOAT)


def _hides_nan(node: ir.Node) -> bool:
    """Tells whether OpenVINO may turn an inf or NaN into a plain number at this node."""
    if node.op_type == "Softmax":
        return not _is_summed_over(node)
    if node.op_type.startswith("Cast"):
        return node.outputs[0].dtype == ir.DataType.BOOL
    return node.op_type in ("Conv", "Exp", "Greater", "GreaterOrEqual", "MaxPool", "ReduceMax", "ReduceMin")


def _is_summed_over(softmax: ir.Node) -> bool:
    """Tells whether only products read a softmax. They spread OpenVINO's one NaN over a row, as PyTorch has it."""
    (weights,) = softmax.outputs
    is_last_axis = softmax.attributes.get_int("axis", -1) == -1
    are_products = all(use.node.op_type == "MatMul" and use.idx == 0 for use in weights.uses())
    return is_last_axis and are_products and not weights.is_graph_output()


def _may_make_inf(node: ir.Node) -> bool:
    """Tells whether a node can make an inf or NaN out of finite operands."""
    constants = [_constant(value) for value in node.inputs if value is not None]
    if any(array is not None and not np.isfinite(array).all() for array in constants):
        return True
    if node.op_type == "Div":
        return constants[1] is None or not constants[1].all()
    if node.op_type == "Pow":
        return constants[1] is None or not np.isin(constants[1], (2, 3)).all()
    return node.op_type in ("Exp", "Reciprocal", "Sqrt")


def _constant(value: ir.Value) -> np.ndarray[Any, Any] | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _is_large_constant(value: ir.Value) -> bool:
    array = _constant(value) if _is_integer(value) else None
    return array is not None and bool((np.abs(array.astype(float)) > LARGEST_INTEGER).any())
