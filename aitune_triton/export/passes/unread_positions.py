"""Leaves out the positions of a linear layer that nothing reads, such as the logits of all but the last token.

The layer treats each position alone, so choosing first and multiplying after gives the same values.
"""

import sys
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from .graph_edits import caller

aten = torch.ops.aten


def skip_unread_positions(graph: Graph, taps: Collection[Node]) -> None:
    """Moves a choice of positions in front of its linear layer.

    `taps` are the outputs that only mark where an ensemble is cut.
    """
    call = caller(graph)
    for layer in graph.find_nodes(op="call_function", target=aten.linear.default):
        while choice := _only_choice(layer, taps):
            with graph.inserting_before(layer):
                chosen = call(choice.target, layer.args[0], *choice.args[1:])
                smaller = call(aten.linear.default, chosen, *layer.args[1:], **layer.kwargs)
            smaller.meta.update(choice.meta)
            choice.replace_all_uses_with(smaller)
            graph.erase_node(choice)
            layer.replace_all_uses_with(smaller)  # So that the step ends with what is read.
            graph.erase_node(layer)
            layer = smaller


def _only_choice(layer: Node, taps: Collection[Node]) -> Node | None:
    """Returns a layer's one reader, if that takes fixed places along another axis than the rows' and the features'."""
    readers = [user for user in layer.users if not _only_marks(user, taps)]
    if len(readers) != 1 or readers[0].target not in (aten.select.int, aten.slice.Tensor) or readers[0].kwargs:
        return None
    choice, rank = readers[0], layer.meta["val"].ndim
    axis, *places = choice.args[1:] or (0,)
    if not isinstance(axis, int) or any(isinstance(place, Node) for place in places):
        return None
    takes_every_row = axis == 0 and places == [0, sys.maxsize]  # The trace of `[:, ...]` starts with that.
    return choice if axis % rank < rank - 1 and (axis % rank > 0 or takes_every_row) else None


def _only_marks(node: Node, taps: Collection[Node]) -> bool:
    return node in taps or (node.target == aten.clone.default and all(_only_marks(user, taps) for user in node.users))
