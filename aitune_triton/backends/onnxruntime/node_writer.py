"""Adds nodes to an ONNX graph, under names that nothing else has."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Operand = ir.Value | int | Sequence[int] | None
"""Whole numbers become constants."""


class NodeWriter:
    """Collects new nodes in their order. Writers that go into one model share their `names`."""

    def __init__(self, names: Iterator[str]) -> None:
        self.nodes: list[ir.Node] = []
        self._names = names

    def nested(self) -> "NodeWriter":
        """Returns a writer for a subgraph."""
        return NodeWriter(self._names)

    def add(self, operator: str, *operands: Operand, **attributes: Any) -> ir.Value:
        inputs = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in operands]
        node = ir.node(operator, inputs, attributes, name=next(self._names))
        node.outputs[0].name = node.name
        self.nodes.append(node)
        return node.outputs[0]

    def constant(self, numbers: int | Sequence[int]) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array(numbers, np.int64)))

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        """Adds a node's operator again, on other inputs."""
        made = self.add(node.op_type, *inputs, **node.attributes)
        made.type = node.outputs[0].type
        return made

    def parameter(self, kind: ir.TypeProtocol | None, shape: Sequence[int] | None = None) -> ir.Value:
        """Returns an input for a subgraph."""
        return ir.Value(name=next(self._names), type=kind, shape=None if shape is None else ir.Shape(shape))

    def subgraph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        return ir.Graph(inputs, outputs, nodes=self.nodes, name=next(self._names))


def numbered(prefix: str) -> Iterator[str]:
    return (f"{prefix}/{number}" for number in itertools.count())


def optional_input(graph: ir.Graph, name: str, default: int) -> ir.Value:
    value = ir.val(name, ir.DataType.INT64, [1], const_value=ir.tensor(np.array([default], np.int64), name=name))
    graph.inputs.append(value)
    graph.register_initializer(value)
    return value


def take_the_place_of(old: ir.Value, new: ir.Value) -> None:
    """Gives a new value the readers, the name and the type of an old one."""
    new.type, new.shape = old.type, old.shape
    new.name, old.name = old.name, new.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def operator_of(node: ir.Node | None) -> str:
    """Returns the name of a standard operator, and nothing for any other."""
    return node.op_type if node is not None and node.domain == "" else ""


def constant_of(value: ir.Value | None) -> list[int] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else list(tensor.numpy().reshape(-1).tolist())


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)
