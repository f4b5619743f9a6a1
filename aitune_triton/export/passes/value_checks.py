"""The flag by which a graph says that it must not answer for these values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...errors import AttemptFailedError
from .graph_edits import caller

aten = torch.ops.aten


class ValueChecks:
    """The graph's last output holds one flag a row. Where it is false, PyTorch answers or the request is refused."""

    def __init__(self, graph: Graph | None = None, inputs: Mapping[Node, str] | None = None) -> None:
        """Starts with no checks. Without a graph it stands for a branch or a loop, from where no flag leads out."""
        self._graph = graph
        self.inputs = inputs or {}
        """The graph's inputs, with the names that a client knows them by."""
        self.weights: dict[Node, torch.Tensor] = {}
        """Known once the program is decomposed."""
        self.messages: dict[str, None] = {}
        self.fails_together = False
        """One row's values can fail the whole batch, so the graph must not merge requests."""

    def move_to(self, program: Any) -> None:
        """Goes on in the decomposed form of the same program."""
        self._graph, held = program.graph, program.state_dict | program.constants
        specs = list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
        given = [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]
        self.inputs = dict(zip(given, self.inputs.values(), strict=True))
        self.weights = {node: held[spec.target] for node, spec in specs if spec.target}

    def name_inputs(self, places: Iterable[int]) -> str:
        names = list(self.inputs.values())
        return " or ".join(repr(names[place]) for place in sorted(places) or range(len(names)))

    def has_rows(self, shape: Sequence[Any]) -> bool:
        """Tells whether a check on a tensor of this shape can tell the rows apart."""
        return len(shape) > 0 and statically_known_true(shape[0] == self._flags().meta["val"].shape[0])

    def require(self, good: Node, shape: Sequence[Any], message: str, *, of_sizes: bool = False) -> None:
        """Adds a check. `good` holds booleans of that shape, and the message names the inputs and says what failed.

        A check `of_sizes` reads no input's values, so it fails requests that were merged only if it fails each alone.
        """
        flags, by_row = self._flags(), self.has_rows(shape)
        call = caller(flags.graph)
        with flags.graph.inserting_before(flags):
            if not by_row:
                good = call(aten.all.default, good)
            elif len(shape) > 1:
                good = call(aten.all.dim, call(aten.flatten.using_ints, good, 1), 1)
            if device := _device_to_move_to(flags):
                good = call(aten._to_copy.default, good, device=device)
            flags.args = (call(aten.logical_and.default, flags.args[0], good),)
        self.fails_together |= not (by_row or of_sizes)
        self.messages[message] = None

    def _flags(self) -> Node:
        if self._graph is None:
            raise AttemptFailedError("a `torch.cond` or `torch.while_loop` holds values that would have to be checked")
        flags = self._graph.output_node().args[0][-1]  # type: ignore[index]
        assert isinstance(flags, Node)
        return flags


def _device_to_move_to(flags: Node) -> torch.device | None:
    """Returns the flags' device if a check may be on another, as in `x[torch.arange(n), i]` with `x` on a GPU."""
    device: torch.device = flags.meta["val"].device
    values = (node.meta.get("val") for node in flags.graph.nodes)
    return device if any(isinstance(value, torch.Tensor) and value.device != device for value in values) else None
