"""Names the operators of a trace that were never shown to mean in ONNX what they mean in PyTorch."""

import functools
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from .passes.graph_edits import operator_name

LIST_FILE = Path(__file__).with_suffix(".txt")
"""`python -m benchmarks.operators --write` makes it."""


@functools.cache
def _faithful() -> frozenset[str]:
    return frozenset(line for line in LIST_FILE.read_text().splitlines() if not line.startswith("#"))


def operators_in(program: Any) -> set[str]:
    """Returns the names of the operators that compute a tensor. One that writes in place counts as its plain form."""
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if hasattr(node.target, "overloadpacket")]
    return {operator_name(node) for node in nodes if node.meta.get("val") is not None}


def notes_on_operators(program: Any) -> list[str]:
    untested = sorted(operators_in(program) - _faithful())
    if not untested:
        return []
    return [f"these operators were compared with PyTorch only on this build's calls: {', '.join(untested)}"]
