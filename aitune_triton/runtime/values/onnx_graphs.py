"""Walks an ONNX graph, without importing onnx."""

from collections.abc import Iterator
from typing import Any


def all_graphs(graph: Any) -> Iterator[Any]:
    """Yields the graph, and the branches and loop bodies within it at any depth."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from all_graphs(inner)
