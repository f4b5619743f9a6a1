"""Which inputs each node of a trace depends on."""

from collections.abc import Iterator, Sequence

from torch.fx import Graph, Node

from ..torch_compat import writes_in_place
from .graph_edits import operator_name

_SIZE_ONLY = {"sym_size", "sym_numel", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}

Sources = dict[Node, set[int]]
"""Inputs go by their place."""


def value_sources(graph: Graph, inputs: Sequence[Node]) -> Sources:
    """Returns, for each node, the inputs on whose values it depends."""
    return _sources(graph, inputs, ignoring=_SIZE_ONLY)


def all_sources(graph: Graph, inputs: Sequence[Node]) -> Sources:
    """Returns, for each node, the inputs on whose values or sizes it depends."""
    return _sources(graph, inputs, ignoring=set())


def _sources(graph: Graph, inputs: Sequence[Node], ignoring: set[str]) -> Sources:
    sources: Sources = {node: {place} for place, node in enumerate(inputs)}
    for node in graph.nodes:
        parents = () if operator_name(node) in ignoring else node.all_input_nodes
        sources.setdefault(node, set().union(*(sources[parent] for parent in parents)))
        if writes_in_place(node.target):  # It changes the tensor that it is a view of, too.
            for written in _view_chain(node.all_input_nodes[0]):
                sources[written] = sources[written] | sources[node]
    return sources


def _view_chain(node: Node) -> Iterator[Node]:
    yield node
    if getattr(node.target, "is_view", False):
        yield from _view_chain(node.all_input_nodes[0])
