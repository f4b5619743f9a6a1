"""Adds operations to a trace."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

Call = Callable[..., Node]


def caller(graph: Graph) -> Call:
    """Each call adds a node, at the graph's present place of insertion."""

    def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
        return graph.call_function(operator, args, kwargs)

    return call
