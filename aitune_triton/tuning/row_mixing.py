"""Finds in a trace a reduction over the batch axis, such as the greatest position of all rows.

Probes show such a thing only if they cross its threshold. The trace shows it for any values.
"""

from typing import Any

import torch

from ..export.trace import Trace

_REDUCTIONS = {
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "any", "all", "median", "quantile", "logsumexp"),
    *("sum", "nansum", "prod", "mean", "nanmean", "std", "var", "std_mean", "var_mean", "norm", "linalg_vector_norm"),
}


def why_trace_mixes_rows(trace: Trace) -> str | None:
    """Returns None also for an ONNX file, which has no trace to read. Only probes test that."""
    if trace.program is None:
        return None
    graph = trace.program.graph
    first_input = graph.find_nodes(op="placeholder")[-len(trace.input_names)].meta.get("val")
    if not isinstance(first_input, torch.Tensor) or not (rows := _symbols_of(first_input.shape[:1])):
        return None
    # Not the last output, which only says whether the graph's own checks held.
    pending = list(graph.output_node().args[0][: len(trace.outcome.outputs)])
    seen = set(pending)
    while pending:
        node = pending.pop()
        if not isinstance(node, torch.fx.Node) or not _tensors_of(node):  # A size is no value of a row.
            continue
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
        # Counting whole numbers is how a mixture of experts sorts its tokens, which changes no row's answer.
        is_count = name == "sum" and not _tensors_of(node)[0].is_floating_point()
        if name in _REDUCTIONS and not is_count and _has(node.all_input_nodes[0], rows) and not _has(node, rows):
            return f"it takes one {name} over all rows"
        pending += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
    return None


def _tensors_of(node: torch.fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if isinstance(item, torch.Tensor)]


def _has(node: torch.fx.Node, symbols: set[Any]) -> bool:
    return any(symbols & _symbols_of(tensor.shape) for tensor in _tensors_of(node))


def _symbols_of(shape: Any) -> set[Any]:
    return {symbol for size in shape if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
