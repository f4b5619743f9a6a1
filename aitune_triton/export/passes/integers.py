"""Keeps integer arithmetic exact for values larger than any sample's, such as timestamps and hashes.

The exporter divides integers in float32, and ONNX Runtime reduces them in float64.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ...errors import AttemptFailedError
from .graph_edits import Call, caller
from .value_checks import ValueChecks

aten = torch.ops.aten
_HALF = 1 << 32


def keep_integers_exact(graph: Graph, _: ValueChecks) -> None:
    call = caller(graph)
    for node in [node for node in graph.nodes if _dtype(node) in (torch.int32, torch.int64)]:
        with graph.inserting_before(node):
            exact = _exact(node, call)
        if exact:
            node.replace_all_uses_with(exact)
            graph.erase_node(node)


def _dtype(node: Any) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None) if isinstance(node, Node) else None


def _exact(node: Node, call: Call) -> Node | None:
    operator = getattr(node.target, "overloadpacket", None)
    if operator in (aten.div, aten.divide, aten.div_, aten.divide_):
        dividend, divisor = node.args
        if node.kwargs["rounding_mode"] == "trunc":
            remainder = call(aten.fmod.Tensor if _dtype(divisor) else aten.fmod.Scalar, dividend, divisor)
            dividend = call(aten.sub.Tensor, dividend, remainder)
        quotient = call(aten.floor_divide.default, dividend, divisor)
        return call(aten.copy_.default, node.args[0], quotient) if operator in (aten.div_, aten.divide_) else quotient
    if operator == aten.sum and _dtype(node.args[0]) == _dtype(node) == torch.int64:
        low = call(aten.remainder.Scalar, node.args[0], _HALF)
        high = call(aten.floor_divide.default, node.args[0], _HALF)
        low, high = (call(node.target, half, *node.args[1:], **node.kwargs) for half in (low, high))
        return call(aten.add.Tensor, call(aten.mul.Tensor, high, _HALF), low)
    if operator == aten.prod and _dtype(node.args[0]) != torch.bool:
        raise AttemptFailedError("it takes a product of integers, which ONNX Runtime rounds when it is large")
    return None
