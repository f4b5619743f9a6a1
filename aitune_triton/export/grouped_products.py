"""The grouped matrix product of a mixture of experts, for which ONNX has no operator.

The number of rows that an expert gets depends on values. A trace cannot hold that, and ONNX can.
"""

from collections.abc import Callable
from typing import Any

from onnxscript import INT64, opset18
from torch.fx import Graph

op: Any = opset18


def grouped_product_translations(graph: Graph) -> dict[Any, Callable[..., Any]]:
    """Returns a translation for each `grouped_mm`. It goes by name, as libraries register their own."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and "grouped_mm" in str(node.target)]
    return {node.target: _grouped_product for node in nodes}


def _grouped_product(rows: Any, weights: Any, offs: Any) -> Any:
    """Multiplies each expert's rows by its weights.

    The rows are sorted by expert, and `offs` says where each expert's rows end.
    """
    first_axis = op.Constant(value_ints=[0])
    ends, start, products = op.Cast(offs, to=INT64.dtype), first_axis, []
    for expert in range(weights.shape[0]):
        end = op.Gather(ends, op.Constant(value_ints=[expert]))
        own_weights = op.Gather(weights, op.Constant(value_int=expert))
        products.append(op.MatMul(op.Slice(rows, start, end, first_axis), own_weights))
        start = end
    return op.Concat(*products, axis=0)
