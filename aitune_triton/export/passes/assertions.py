"""Turns the assertions in a program into checks at run time. The exporter would drop them.

They are the model's own, PyTorch's, and those by which a lowering says where it does not hold.
"""

import torch
from torch.fx import Graph, Node

from ..torch_compat.exporter_stages import ASSERTION
from .graph_edits import caller
from .value_checks import ValueChecks
from .value_sources import all_sources, value_sources

_LEADS_TO = "lead to "


def require(good: torch.Tensor, what_else: str) -> None:
    """Adds a check to a lowering. `what_else` ends the sentence "the values of 'x' lead to ..."."""
    ASSERTION(good, _LEADS_TO + what_else)


def check_assertions(graph: Graph, checks: ValueChecks) -> None:
    """Replaces each assertion in the graph with a check whose message names the inputs that it depends on."""
    assertions = graph.find_nodes(op="call_function", target=ASSERTION)
    if not assertions:
        return
    by_value, at_all = value_sources(graph, list(checks.inputs)), all_sources(graph, list(checks.inputs))
    for node in assertions:
        good, text = node.args
        assert isinstance(good, Node)
        assert isinstance(text, str)
        subject = (
            f"the {'values' if by_value[good] else 'sizes'} of {checks.name_inputs(by_value[good] or at_all[good])}"
        )
        message = f"{subject} {text}" if text.startswith(_LEADS_TO) else f"{subject} fail the assertion {text!r}"
        value, of_sizes = good.meta["val"], not by_value[good]
        if value.dtype != torch.bool:
            with graph.inserting_before(node):
                good = caller(graph)(torch.ops.aten.ne.Scalar, good, 0)
        checks.require(good, value.shape, message, of_sizes=of_sizes)
        graph.erase_node(node)
