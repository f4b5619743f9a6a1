"""Reads the nodes of a trace, and adds operations to it."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

Call = Callable[..., Node]


def caller(graph: Graph) -> Call:
    """Returns a function that adds a node at the graph's present place of insertion."""

    def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
        return graph.call_function(operator, args, kwargs)

    return call


def operator_name(node: Node) -> str:
    """Returns a node's operator, without its overload and without the mark of writing in place."""
    name = str(getattr(node.target, "__name__", "")).partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")
