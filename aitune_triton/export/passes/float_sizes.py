"""Arithmetic on sizes that passes through floats, as in `int(length * 0.7)`.

Python does it in float64 and the exporter in float32, so at some sizes they are one apart.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch.fx import Graph, Node

from ...errors import AttemptFailedError
from .graph_edits import operator_name
from .value_checks import ValueChecks

op: Any = opset18
_DOUBLE = ir.DataType.DOUBLE


def _truncate(x: Any) -> Any:
    return op.Cast(op.Cast(x, to=ir.DataType.INT64), to=_DOUBLE)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    operator.add: op.Add,
    operator.sub: op.Sub,
    operator.mul: op.Mul,
    operator.truediv: op.Div,
    operator.pow: op.Pow,
    operator.neg: op.Neg,
    operator.abs: op.Abs,
    torch.sym_float: op.Identity,
    torch.sym_max: op.Max,
    torch.sym_min: op.Min,
    torch.sym_sqrt: op.Sqrt,
    torch.sym_int: _truncate,
    math.trunc: _truncate,
    math.floor: op.Floor,
    math.ceil: op.Ceil,
    round: op.Round,
}


_BY_NAME = {function.__name__: translation for function, translation in _FUNCTIONS.items()}


def keep_float_sizes_exact(graph: Graph, _: ValueChecks) -> None:
    """Turns each whole number that is made from floats into one node, which holds the formula."""
    for node in graph.nodes:
        if isinstance(node.meta.get("val"), torch.SymInt) and any(map(_is_float, node.all_input_nodes)):
            node.args, node.target = (_formula(node),), whole_number
    for node in reversed(graph.nodes):
        if _is_float(node) and node.op == "call_function" and not node.users:
            graph.erase_node(node)


def _is_float(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.SymFloat | float)


def _formula(node: Node) -> Any:
    """Returns a node as a function's name and its operands: numbers, sizes, tensors of one value, or formulas."""
    if operator_name(node) in ("item", "_local_scalar_dense"):
        return node.args[0]
    if node.target not in _FUNCTIONS:
        raise AttemptFailedError(f"it computes a size with `{node.name}` of floats, which ONNX would round otherwise")
    operands = (_formula(arg) if isinstance(arg, Node) and _is_float(arg) else arg for arg in node.args)
    return [getattr(node.target, "__name__", ""), *operands]


def _evaluate(term: Any) -> Any:
    if isinstance(term, list):
        return _BY_NAME[term[0]](*map(_evaluate, term[1:]))
    if isinstance(term, int | float):
        return op.Constant(value=ir.tensor(float(term), dtype=_DOUBLE))
    return op.Cast(op.Squeeze(term) if term.shape else term, to=_DOUBLE)


def whole_number(formula: Any) -> Any:
    """Evaluates a formula in ONNX. It is both the node's target and its translation."""
    return op.Cast(_evaluate(formula), to=ir.DataType.INT64)


TRANSLATIONS = {whole_number: whole_number}
