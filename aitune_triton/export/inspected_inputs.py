"""Finds the inputs of whole numbers whose values a trace does more with than look them up or scale them.

Code that compares or counts tokens may treat a few of them apart, such as padding or a picture's placeholder. Tests
with other tokens would not show that.
"""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from .passes.graph_edits import is_mode_block, open_mode_block, operator_name

_BLIND = {
    *("clone", "view", "reshape", "unsqueeze", "squeeze", "contiguous", "expand", "flatten", "detach", "alias"),
    *("slice", "to", "_to_copy", "type_as", "add", "sub", "mul", "embedding", "index", "index_select"),
    *("sym_size", "sym_numel", "_assert_tensor_metadata"),
}


def inspected_inputs(graph: Graph, inputs: Mapping[Node, str]) -> frozenset[str]:
    """Returns their names. Values are followed until they have become floats."""
    inspected: set[str] = set()
    _follow(graph, {node: {name} for node, name in inputs.items() if _holds_whole_numbers(node)}, inspected)
    return frozenset(inspected)


def _follow(graph: Graph, origins: dict[Node, set[str]], inspected: set[str]) -> None:
    for node in graph.nodes:
        names = {name for source in node.all_input_nodes for name in origins.get(source, ())}
        if not names:
            continue
        if is_mode_block(node):
            inner, given = open_mode_block(node)
            _follow(inner, {own: origins[outer] for own, outer in given.items() if outer in origins}, inspected)
        elif operator_name(node) not in _BLIND or _is_bool(node):
            inspected |= names
        elif _holds_whole_numbers(node):
            origins[node] = names


def _holds_whole_numbers(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


def _is_bool(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.bool
