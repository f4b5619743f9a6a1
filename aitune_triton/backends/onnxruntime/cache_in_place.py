"""Lets a graph read a KV cache where it lies, in a buffer with room to spare, and return only what it appends.

The graph gets two inputs with defaults: how much of each cache input is spare room, and how much of it to return before
the new entries. Without them it computes what it did before, so Triton's own backend can serve the same file. Our
runner sets them, and appends in place (`runtime/graphs/kv_cache.py`).

A decode step never joins the old entries with the new one. Its products are split instead:

    q @ [old, new].T = [q @ old.T, q @ new.T]          p @ [old, new] = p[:n] @ old + p[n:] @ new
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...runtime.specs import APPENDS_KEY, CACHE_RETURNED, CACHE_ROOM, UNBOUNDED
from .node_writer import NodeWriter, constant_of, numbered, operator_of, optional_input, rank_of, take_the_place_of

_POSITIONS = -2


@dataclass(frozen=True)
class _Append:
    """An output that is an input with new positions at its end."""

    old: ir.Value
    new: ir.Value
    joined: ir.Value


@dataclass(frozen=True)
class _Product:
    """A product whose right side is a cache, after the `views` that only add or swap its axes."""

    node: ir.Node
    views: tuple[ir.Node, ...]

    @property
    def is_transposed(self) -> bool:
        return sum(view.op_type == "Transpose" for view in self.views) % 2 == 1


def read_caches_in_place(model: ir.Model, cache_outputs: Collection[str]) -> bool:
    """Rewrites the graph, and returns True, if it appends to a cache and would copy less that way."""
    graph = model.graph
    appends = _appends_of(graph, cache_outputs)
    if not appends:
        return False
    is_decode_step = isinstance(_length_of(appends[0].new), int)
    products = {append: _products_of(append.joined) if is_decode_step else None for append in appends}
    has_other_readers = any(_readers_of_values(append.old) != [append.joined.producer()] for append in appends)
    if has_other_readers or (is_decode_step and None in products.values()):
        return False

    model.metadata_props[APPENDS_KEY] = json.dumps({append.old.name: append.joined.name for append in appends})
    writer = NodeWriter(numbered("cache"))
    room, returned = optional_input(graph, CACHE_ROOM, 0), optional_input(graph, CACHE_RETURNED, UNBOUNDED)
    for append in appends:
        _leave_room_out_of_shapes(append.old, room, writer)
    length = writer.add("Sub", writer.add("Shape", appends[0].old, start=_POSITIONS, end=-1), room)
    for append, own_products in products.items():
        for product in own_products or ():
            _split(product, append, length, room, writer)
        _return_apart(graph, append, length, returned, writer)
    graph.extend(writer.nodes)
    return True


def _appends_of(graph: ir.Graph, cache_outputs: Collection[str]) -> list[_Append]:
    """Returns those that have the same lengths as the first, so that one number describes the room of all."""
    found: dict[ir.Value, _Append] = {}
    for output in graph.outputs:
        node, rank = output.producer(), rank_of(output) or 0
        if output.name not in cache_outputs or node is None or operator_of(node) != "Concat" or len(node.inputs) != 2:
            continue
        old, new = node.inputs
        if old is None or new is None or not old.is_graph_input() or old.dtype != ir.DataType.FLOAT:
            continue
        if rank > 2 and node.attributes.get_int("axis") in (_POSITIONS, rank + _POSITIONS):
            found.setdefault(old, _Append(old, new, output))
    appends = [append for append in found.values() if isinstance(_length_of(append.old), str)]
    lengths = [(_length_of(append.old), _length_of(append.new)) for append in appends]
    return [append for append, own in zip(appends, lengths, strict=True) if own == lengths[0] and None not in own]


def _length_of(value: ir.Value) -> int | str | None:
    size = None if value.shape is None else value.shape[_POSITIONS]
    return size.value if isinstance(size, ir.SymbolicDim) else size


def _readers_of_values(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if operator_of(node) != "Shape"]


def _products_of(value: ir.Value, views: tuple[ir.Node, ...] = ()) -> list[_Product] | None:
    """Returns None if anything else reads the value."""
    products = []
    for node in value.consumers():
        if operator_of(node) == "MatMul" and node.inputs[0] is not value and (rank_of(node.inputs[0]) or 0) > 1:
            products.append(_Product(node, views))
        elif _is_a_view(node) and (further := _products_of(node.outputs[0], (*views, node))) is not None:
            products += further
        else:
            return None
    return products


def _is_a_view(node: ir.Node) -> bool:
    """Tells whether a node adds leading axes, or swaps the last two."""
    rank = rank_of(node.outputs[0])
    if rank is None or node.outputs[0].is_graph_output():
        return False
    if operator_of(node) == "Transpose":
        return list(node.attributes.get_ints("perm", ())) == [*range(rank - 2), rank - 1, rank - 2]
    axes = constant_of(node.inputs[1]) if operator_of(node) == "Unsqueeze" else None
    return axes is not None and all(axis % rank < rank - 2 for axis in axes)


def _leave_room_out_of_shapes(old: ir.Value, room: ir.Value, writer: NodeWriter) -> None:
    assert old.shape is not None
    is_positions = [int(axis == len(old.shape) + _POSITIONS) for axis in range(len(old.shape))]
    for node in [node for node in old.consumers() if operator_of(node) == "Shape"]:
        chosen = is_positions[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        if any(chosen):
            sizes = writer.add("Sub", writer.copy(node, [old]), writer.add("Mul", room, chosen))
            node.outputs[0].replace_all_uses_with(sizes)
    old.shape = _with_length(old.shape, "cache with room")


def _with_length(shape: ir.Shape, name: str) -> ir.Shape:
    """Renames the axis of positions. ONNX Runtime would take two axes of one name to be of one size."""
    return ir.Shape([*shape[:_POSITIONS], name, shape[-1]])


def _split(product: _Product, append: _Append, length: ir.Value, room: ir.Value, writer: NodeWriter) -> None:
    left = product.node.inputs[0]
    old, new = (_viewed(part, product.views, writer) for part in (append.old, append.new))
    if product.is_transposed:
        of_old = writer.add("Slice", writer.add("MatMul", left, old), [0], length, [-1])
        result = writer.add("Concat", of_old, writer.add("MatMul", left, new), axis=-1)
    else:
        pads = writer.add("Concat", [0], room, axis=0)
        for_old = writer.add("Pad", writer.add("Slice", left, [0], length, [-1]), pads, None, [-1])
        for_new = writer.add("Slice", left, length, [UNBOUNDED], [-1])
        result = writer.add("Add", writer.add("MatMul", for_old, old), writer.add("MatMul", for_new, new))
    take_the_place_of(product.node.outputs[0], result)


def _viewed(value: ir.Value, views: Sequence[ir.Node], writer: NodeWriter) -> ir.Value:
    for view in views:
        value = writer.copy(view, [value, *view.inputs[1:]])
    return value


def _return_apart(graph: ir.Graph, append: _Append, length: ir.Value, returned: ir.Value, writer: NodeWriter) -> None:
    """Makes the output a node of its own. What else reads the joined cache gets it without the room."""
    node, joined = append.joined.producer(), append.joined
    assert node is not None
    assert joined.shape is not None
    node.replace_input_with(0, writer.add("Slice", append.old, [0], length, [_POSITIONS]))
    output = writer.copy(node, [writer.add("Slice", append.old, [0], returned, [_POSITIONS]), append.new])
    output.shape = _with_length(joined.shape, "returned cache")
    output.name, joined.name = joined.name, output.name
    graph.outputs[graph.outputs.index(joined)] = output
