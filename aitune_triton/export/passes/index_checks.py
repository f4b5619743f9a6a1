"""Keeps an index that is out of range from becoming a wrong answer, or the error of other requests.

PyTorch raises on such an index. ONNX Runtime wraps a negative one and fails the whole merged batch on a large one;
TensorRT reads zeros. An input that is used as an index gets a limit that is checked before the call, unless it is
on a GPU, where that would take a wait. Such an input, and an index that the graph computes from values, or from sizes
to look up weights, is clamped, and the graph reports, row by row, whether it was in range.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ...errors import AttemptFailedError
from ..torch_compat import writes_in_place
from .graph_edits import caller, operator_name
from .value_checks import ValueChecks
from .value_sources import all_sources, value_sources

aten = torch.ops.aten
_SAME_VALUES = {
    "clone",
    "view",
    "reshape",
    "unsqueeze",
    "squeeze",
    "contiguous",
    "expand",
    "flatten",
    "detach",
    "alias",
}
_ALWAYS_IN_RANGE = {"argmax", "argmin", "argsort", "topk", "sort", "nonzero", "max", "min"}
_UNCHECKED = {"embedding_bag", "nll_loss", "nll_loss_nd", "cross_entropy_loss", "take"}


def check_every_index(graph: Graph, checks: ValueChecks) -> None:
    """Checks all indices, however they arose. This is for compiled code, where one out of range ends the process."""
    # embedding_bag is not compiled: it calls PyTorch's kernel, which raises.
    if name := next((name for name in map(operator_name, graph.nodes) if name in _UNCHECKED - {"embedding_bag"}), None):
        raise AttemptFailedError(f"an index out of range in `{name}` would end the process")
    add_index_checks(graph, checks, every=True)


def add_index_checks(graph: Graph, checks: ValueChecks, *, every: bool = False) -> dict[int, int]:
    """Returns, for the inputs that are used as an index, by their place, the length of their table."""
    inputs = list(checks.inputs)
    call, sources, any_sources = caller(graph), value_sources(graph, inputs), all_sources(graph, inputs)
    limits: dict[int, int] = {}
    for node in list(graph.nodes):
        if operator_name(node) in _UNCHECKED:
            checks.fails_together |= any(
                sources[arg] and _is_integer(arg) and not _is_safe(arg) for arg in node.all_input_nodes
            )
        for index, table, axis, may_count_back in _lookups(node):
            # Masks are indexed by positions that come from their own sizes.
            is_position_in_weights = any_sources[index] and (isinstance(table, int) or not any_sources[table])
            is_position_in_weights = is_position_in_weights and not _is_stored(index)
            is_doubtful = every or sources[index] or is_position_in_weights
            if not is_doubtful or not _is_integer(index) or _is_safe(index, table):
                continue
            length = table if isinstance(table, int) else (table.meta["val"].shape or [1])[axis]
            if (origin := _origin(index)) in inputs and isinstance(length, int) and not (may_count_back or every):
                limits[inputs.index(origin)] = min(length, limits.get(inputs.index(origin), length))
                if origin.meta["val"].is_cpu:
                    continue
            with graph.inserting_before(node):
                end = length if isinstance(length, int) else call(aten.sym_size.int, table, axis)
                shifted = call(aten.add.Tensor, index, end) if may_count_back else index
                good = call(
                    aten.logical_and.default, call(aten.ge.Scalar, shifted, 0), call(aten.lt.Scalar, index, end)
                )
                node.replace_input_with(index, call(aten.where.ScalarOther, good, index, 0))
            kind, culprits = "values" if sources[index] else "sizes", sources[index] or any_sources[index]
            extent = f" of length {length}" if isinstance(length, int) else ""
            message = f"the {kind} of {checks.name_inputs(culprits)} lead to an index past the end of a table{extent}"
            checks.require(good, index.meta["val"].shape, message, of_sizes=not sources[index])
    return limits


def _is_integer(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)


def _is_written(node: Node) -> bool:
    users = [user for user in node.users if user.all_input_nodes[0] is node]
    return any(
        writes_in_place(user.target) or (getattr(user.target, "is_view", False) and _is_written(user)) for user in users
    )


def _origin(node: Node) -> Node:
    """Returns the node whose values these are."""
    while operator_name(node) in _SAME_VALUES or (operator_name(node) == "to" and _is_integer(node.all_input_nodes[0])):
        if _is_written(node):
            break
        node = node.all_input_nodes[0]
    return node


def _is_stored(index: Node) -> bool:
    """Tells whether an index is part of a buffer, as BERT's positions are. The trace has a condition on its length."""
    origin = _origin(index)
    if operator_name(origin) in ("slice", "gather") and not _is_written(origin):
        return _is_stored(origin.all_input_nodes[0])
    return origin.op == "placeholder" and not _is_written(origin)


def _is_safe(index: Node, table: Node | int | None = None) -> bool:
    """Tells whether these are positions that the graph found itself, used on a tensor that is no table of weights."""
    origin = _origin(index)
    found = operator_name(origin) in ("argmax", "argmin", "argsort") or (
        operator_name(origin) == "getitem"
        and operator_name(origin.all_input_nodes[0]) in _ALWAYS_IN_RANGE
        and origin.args[1:] == (1,)
    )
    return found and not isinstance(table, int) and (table is None or table.op != "placeholder")


def _lookups(node: Node) -> Iterator[tuple[Node, Any, int, bool]]:
    """Yields the index, the table or its length, the table's axis, and whether a negative index is valid."""
    args: Any = node.args
    match operator_name(node):
        case "embedding":
            yield args[1], args[0], 0, False
        case "index_select" | "gather" | "scatter" | "scatter_add" | "scatter_reduce" | "index_add" | "index_copy":
            yield args[2], args[0], args[1], False
        case "index_fill":
            yield args[2], args[0], args[1], True
        case "take_along_dim" if len(args) > 2 and args[2] is not None:
            yield args[1], args[0], args[2], True
        case "one_hot" if len(args) > 1 and isinstance(args[1], int) and args[1] > 0:
            yield args[0], args[1], 0, False
        case "index" | "index_put" if all(index is None or _is_integer(index) for index in args[1]):
            yield from ((index, args[0], axis, True) for axis, index in enumerate(args[1]) if index is not None)
