"""The flag by which a graph says that it must not answer for these values."""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graph_edits import caller

aten = torch.ops.aten


class ValueChecks:
    """The graph's last output holds one flag a row. Where it is false, PyTorch answers or the request is refused."""

    def __init__(self, graph: Graph | None = None, inputs: Mapping[Node, str] | None = None) -> None:
        self._graph = graph
        self.inputs = inputs or {}
        """The graph's inputs, with the names that a client knows them by."""
        self.messages: dict[str, None] = {}
        self.fails_together = False
        """One row's values can fail the whole batch, so the graph must not merge requests."""

    def require(self, good: Node, shape: torch.Size, message: str) -> None:
        """`good` is a tensor of booleans of that shape. The message names the inputs, and says what failed."""
        assert self._graph is not None
        call, result = caller(self._graph), self._graph.output_node().args[0][-1]  # type: ignore[index]
        assert isinstance(result, Node)
        by_row = len(shape) > 0 and statically_known_true(shape[0] == result.meta["val"].shape[0])
        with self._graph.inserting_before(result):
            if not by_row:
                good = call(aten.all.default, good)
            elif len(shape) > 1:
                good = call(aten.all.dim, call(aten.flatten.using_ints, good, 1), 1)
            result.args = (call(aten.logical_and.default, result.args[0], good),)
        self.fails_together |= not by_row
        self.messages[message] = None
