"""Floor division of sizes that may be negative, as in padding. The exporter rounds it toward zero."""

import operator
from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graph_edits import caller
from .value_checks import ValueChecks


def floor_negative_sizes(graph: Graph, _: ValueChecks) -> None:
    call = caller(graph)
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        if not all(map(_is_never_negative, node.args)):
            dividend, divisor = node.args
            with graph.inserting_before(node):
                node.args = (call(operator.sub, dividend, call(operator.mod, dividend, divisor)), divisor)


def _is_never_negative(number: Any) -> bool:
    return statically_known_true((number.meta["val"] if isinstance(number, Node) else number) >= 0)
