"""Finds out from a trace whether the values at a position can depend on how many positions there are.

A test shows that they do not at the lengths that it tries. Beyond those, a dependence could only begin where code holds
the whole length against a threshold, as in `clamp(length / 8192, min=1)`. A branch in Python does so too, and becomes a
condition of the contract. Whatever is not known to be harmless here counts as such a dependence.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from .passes.graph_edits import is_mode_block, open_mode_block, operator_name

_RESHAPING = {
    *("view", "reshape", "expand", "unflatten", "ones", "zeros", "full", "empty"),
    *("new_ones", "new_zeros", "new_full", "new_empty"),
}
_KEEPING_POSITIONS = {
    *_RESHAPING,
    *("unsqueeze", "squeeze", "flatten", "transpose", "permute", "contiguous", "detach", "alias", "getitem"),
    *("to", "_to_copy", "type_as", "ones_like", "zeros_like", "full_like", "__and__", "__or__", "where"),
    *("arange", "slice", "select", "cat", "stack", "index", "embedding", "matmul", "tril", "triu", "cumsum"),
    *("floor_divide", "repeat", "repeat_interleave", "split"),
}


def may_read_whole_length(graph: Graph, inputs: Collection[Node]) -> bool:
    """Tells whether any value may be computed from a length: a size of one of the `inputs`, other than its rows."""
    shapes = [node.meta["val"].shape for node in inputs if isinstance(node.meta["val"], torch.Tensor)]
    lengths = {symbol for shape in shapes for size in _formulas(shape[1:]) for symbol in size.free_symbols}
    weights = [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("p_")]
    return not _Check(lengths, set(weights)).passes(graph)


class _Check:
    """Goes through a graph's nodes in their order."""

    def __init__(self, lengths: set[Any], weights: set[Node]) -> None:
        self._lengths = lengths
        self._activations = weights
        """What is computed from a weight. The rest is positions, masks and constants."""
        self._summaries: set[Node] = set()
        """What is computed from a value that has lost its axis of positions, such as the last position's."""

    def passes(self, graph: Graph) -> bool:
        return all(self._is_harmless(node) for node in graph.nodes if node.op == "call_function")

    def _is_harmless(self, node: Node) -> bool:
        # `x.new_ones(...)` takes only the dtype and the device of `x`.
        sources = node.all_input_nodes[1:] if operator_name(node).startswith("new_") else node.all_input_nodes
        self._inherit(node, sources)
        if is_mode_block(node):
            return self._is_harmless_inside(node)
        if not any(isinstance(value, torch.Tensor) for value in tree_leaves(node.meta.get("val"))):
            return True  # A number, which counts where a tensor uses it.
        if not all(size.is_polynomial() for size in self._long_sizes(node)):  # Such as `min(length, window)`.
            return False
        if any(source.op == "get_attr" for source in sources) or any(map(self._is_a_length, _value_operands(node))):
            return False
        axes = len(self._long_sizes(node))
        most = max((len(self._long_sizes(source)) for source in sources if not self._is_a_length(source)), default=0)
        if not axes:
            self._summaries.update([node] if most else [])
            return not most or operator_name(node) in ("slice", "select", "getitem")
        if node in self._summaries:
            return False
        if node in self._activations or operator_name(node) == "getitem":
            return True
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        return axes >= most and (is_pointwise or operator_name(node) in _KEEPING_POSITIONS)

    def _is_harmless_inside(self, block: Node) -> bool:
        inner, given = open_mode_block(block)
        for own, outer in given.items():
            self._inherit(own, [outer])
        holds = self.passes(inner)
        self._inherit(block, inner.output_node().all_input_nodes)
        return holds

    def _inherit(self, node: Node, sources: Collection[Node]) -> None:
        for kind in (self._activations, self._summaries):
            if not kind.isdisjoint(sources):
                kind.add(node)

    def _is_a_length(self, node: Node) -> bool:
        is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_number and bool(self._long_sizes(node))

    def _long_sizes(self, node: Node) -> list[Any]:
        """Returns the formulas of a node's sizes, or of the number that it is, that depend on a length."""
        values = tree_leaves(node.meta.get("val"))
        sizes = [size for value in values for size in getattr(value, "shape", [value])]
        return [formula for formula in _formulas(sizes) if formula.free_symbols & self._lengths]


def _formulas(sizes: Collection[Any]) -> list[Any]:
    return [size.node.expr for size in sizes if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)]


def _value_operands(node: Node) -> Iterator[Node]:
    """Yields a node's operands, less those that only say how far its result reaches."""
    name, arguments = operator_name(node), list(node.args)
    if name in _RESHAPING:
        arguments = [argument for argument in arguments if not isinstance(argument, list | tuple)]
    elif name == "arange":
        del arguments[min(1, len(arguments) - 1)]
    elif name == "slice":
        del arguments[3:4]
    yield from (leaf for leaf in tree_leaves((arguments, dict(node.kwargs))) if isinstance(leaf, Node))
