"""Gives small values of a sigmoid their digits.

ONNX Runtime's is an approximation that is off by 1e-7, and zero below -18. That is harmless in a gate or in an answer,
but not before a logarithm, a division or a sort.
"""

import torch
from torch.fx import Graph, Node

from .graph_edits import caller, operator_name
from .value_checks import ValueChecks

aten = torch.ops.aten


def make_sigmoid_exact(graph: Graph, _: ValueChecks) -> None:
    call = caller(graph)
    for node in graph.find_nodes(op="call_function", target=aten.sigmoid.default):
        if not all(map(_is_gate_or_answer, node.users)):
            with graph.inserting_before(node):
                divisor = call(aten.add.Tensor, call(aten.exp.default, call(aten.neg.default, node.args[0])), 1.0)
            node.target, node.args = aten.reciprocal.default, (divisor,)


def _is_gate_or_answer(user: Node) -> bool:
    if operator_name(user) in ("clone", "view", "unsqueeze", "expand", "expand_as"):
        return all(map(_is_gate_or_answer, user.users))
    return user.op == "output" or operator_name(user) == "mul"
