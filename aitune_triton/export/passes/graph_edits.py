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


def is_mode_block(node: Node) -> bool:
    """Tells whether a node stands for a `with` block that sets autocast or gradients, which is a graph of its own."""
    return operator_name(node) in ("wrap_with_autocast", "wrap_with_set_grad_enabled")


def open_mode_block(node: Node) -> tuple[Graph, dict[Node, Node]]:
    """Returns the graph of such a block, and for each of its inputs the outer node that it gets."""
    body, *operands = (argument for argument in node.args if isinstance(argument, Node))
    inner = getattr(node.graph.owning_module, str(body.target)).graph
    return inner, dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
