"""Lets a graph that keeps its result for the last token only be asked for the results of all, as lookahead needs.

The slice that takes the last position gets its start from an input with a default. Whether the nodes after it treat
several positions rightly is for the build's proof to show.
"""

from collections.abc import Collection

import onnx_ir as ir

from ...runtime.specs import RESULTS_FROM, UNBOUNDED
from .node_writer import constant_of, operator_of, optional_input


def offer_every_result(graph: ir.Graph, cache_outputs: Collection[str]) -> None:
    results = [output for output in graph.outputs if output.name not in cache_outputs]
    for node in reversed(graph):
        if not _takes_last_token(node):
            continue
        after = _values_from(node.outputs[0])
        outputs = [value for value in after if value.is_graph_output()]
        if outputs and all(output in results and _has_one_position(output) for output in outputs):
            node.replace_input_with(1, optional_input(graph, RESULTS_FROM, -1))
            for value in after:
                shape = value.shape if value in outputs else None
                value.shape = shape and ir.Shape([shape[0], "results", *shape[2:]])
        return


def _takes_last_token(node: ir.Node) -> bool:
    source = node.inputs[0] if operator_of(node) == "Slice" else None
    if source is None or source.shape is None or len(source.shape) < 2 or source.shape.is_static(1):
        return False
    bounds = list(map(constant_of, node.inputs[1:]))
    return bounds[:3] == [[-1], [UNBOUNDED], [1]] and bounds[3:] in ([], [[1]])


def _has_one_position(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) > 2 and value.shape[1] == 1


def _values_from(start: ir.Value) -> set[ir.Value]:
    """Returns a value and all that are computed from it."""
    found, pending = {start}, [start]
    while pending:
        made = {output for node in pending.pop().consumers() for output in node.outputs} - found
        found |= made
        pending += made
    return found
