"""Makes attention take memory in proportion to the length, by running long inputs in blocks of queries.

Each query's row of scores, its mask and its softmax depend on no other row, so the result is the same. ONNX Runtime's
own kernels for attention would not do: given a mask, most of its releases write all the scores out.

    If(few queries, then: the nodes as they were, else: Loop over blocks of queries, and join the results)

Masks are worked out inside the loop too, as a whole one is as large as one head's scores.
"""

from dataclasses import dataclass

import onnx_ir as ir

from .node_writer import NodeWriter, constant_of, numbered, operator_of, rank_of, take_the_place_of

MAX_WHOLE_QUERIES = 512
_BLOCK_QUERIES = 128
_QUERY_AXIS = -2
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Tanh", "Max", "Min", "Clip", "Cast", "Identity", "Where", "IsNaN"),
    *("And", "Or", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


@dataclass(frozen=True)
class _Attention:
    """The nodes from the product of queries and keys to the result, in their order."""

    nodes: tuple[ir.Node, ...]

    @property
    def queries(self) -> ir.Value:
        queries = self.nodes[0].inputs[0]
        assert queries is not None
        return queries

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def run_attention_in_blocks(graph: ir.Graph) -> bool:
    """Rewrites each attention that may have many queries. Returns whether there was one."""
    found = [_attention_around(node) for node in graph if _is_softmax_of_rows(node)]
    attentions = [attention for attention in found if attention is not None and _may_be_long(attention.queries)]
    names = numbered("blockwise")
    # The layers share their mask, so a short input works it out once.
    first_rows: dict[ir.Value, ir.Value] = {}
    for attention in attentions:
        outer = NodeWriter(names)
        count = outer.add("Shape", attention.queries, start=_QUERY_AXIS, end=-1)
        is_short = outer.add("LessOrEqual", count, [MAX_WHOLE_QUERIES])
        masks = _Rows(outer, None, outer.constant([MAX_WHOLE_QUERIES]), first_rows)
        whole, in_blocks = _whole(attention, outer.nested(), masks), _in_blocks(attention, outer.nested(), count)
        result = outer.add("If", is_short, then_branch=whole, else_branch=in_blocks)
        graph.insert_after(attention.nodes[-1], outer.nodes)
        take_the_place_of(attention.result, result)
    return bool(attentions)


def _whole(attention: _Attention, writer: NodeWriter, masks: "_Rows") -> ir.Graph:
    return writer.subgraph([], [_attend(attention, writer, attention.queries, masks)])


def _in_blocks(attention: _Attention, writer: NodeWriter, count: ir.Value) -> ir.Graph:
    """Returns a subgraph that loops over the `count` queries in blocks, and joins the blocks' results."""
    element = attention.result.dtype
    assert element is not None
    body = writer.nested()
    number, goes_on = (body.parameter(ir.TensorType(kind), ()) for kind in (ir.DataType.INT64, ir.DataType.BOOL))
    earlier = body.parameter(ir.SequenceType(ir.TensorType(element)))
    start = body.add("Mul", number, [_BLOCK_QUERIES])
    rows = _Rows(body, start, body.add("Add", start, [_BLOCK_QUERIES]), {})
    block = _attend(attention, body, rows.cut(attention.queries), rows)
    outputs = [body.add("Identity", goes_on), body.add("SequenceInsert", earlier, block)]
    outputs[0].type, outputs[1].type = goes_on.type, earlier.type

    trips = writer.add("Squeeze", writer.add("Div", writer.add("Add", count, _BLOCK_QUERIES - 1), _BLOCK_QUERIES))
    none_yet = writer.add("SequenceEmpty", dtype=int(element))
    blocks = writer.add("Loop", trips, None, none_yet, body=body.subgraph([number, goes_on, earlier], outputs))
    joined = writer.add("ConcatFromSequence", blocks, axis=_QUERY_AXIS)
    joined.type = attention.result.type
    return writer.subgraph([], [joined])


def _attend(attention: _Attention, writer: NodeWriter, queries: ir.Value, masks: "_Rows") -> ir.Value:
    """Adds the attention's nodes for some of its queries."""
    made: dict[ir.Value | None, ir.Value] = {}
    for node in attention.nodes:
        if operator_of(node) == "MatMul":
            inputs = [made.get(node.inputs[0], queries), _with_its_transpose(node.inputs[1], writer)]
        else:
            inputs = [made[value] if value in made else masks.of(value) for value in node.inputs]
        made[node.outputs[0]] = writer.copy(node, inputs)
    return made[attention.result]


def _with_its_transpose(value: ir.Value | None, writer: NodeWriter) -> ir.Value | None:
    """Repeats a transposition in the subgraph, where ONNX Runtime can fold it into the product."""
    node = None if value is None else value.producer()
    return writer.copy(node, node.inputs) if node is not None and operator_of(node) == "Transpose" else value


class _Rows:
    """Works out the rows from `start` to `end` of tensors that broadcast against the scores, without the other rows."""

    def __init__(
        self, writer: NodeWriter, start: ir.Value | None, end: ir.Value, made: dict[ir.Value, ir.Value]
    ) -> None:
        self._writer = writer
        self._start = start
        self._end = end
        self._made = made

    def of(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or _has_one_row(value):
            return value
        if value not in self._made:
            self._made[value] = self._work_out(value)
        return self._made[value]

    def cut(self, value: ir.Value) -> ir.Value:
        """Takes the rows from the whole tensor. One that turns out to have a single row keeps it."""
        writer = self._writer
        if self._start is None:
            return writer.add("Slice", value, [0], self._end, [_QUERY_AXIS])
        last = writer.add("Sub", writer.add("Shape", value, start=_QUERY_AXIS, end=-1), 1)
        return writer.add("Slice", value, writer.add("Min", self._start, last), self._end, [_QUERY_AXIS])

    def _work_out(self, value: ir.Value) -> ir.Value:
        node, writer = value.producer(), self._writer
        if node is None or any(source is not None and source.shape is None for source in node.inputs):
            return self.cut(value)
        if operator_of(node) in _ELEMENTWISE:
            return writer.copy(node, list(map(self.of, node.inputs)))
        if _keeps_rows(node):
            return writer.copy(node, [self.of(node.inputs[0]), *node.inputs[1:]])
        if operator_of(node) == "Expand" and _has_two_or_more_sizes(node.inputs[1]):
            return writer.copy(node, [self.of(node.inputs[0]), self._shape_of_rows(node.inputs[1])])
        return self.cut(value)

    def _shape_of_rows(self, shape: ir.Value | None) -> ir.Value:
        writer = self._writer
        rows = writer.add("Min", writer.add("Slice", shape, [-2], [-1]), self._end)
        if self._start is not None:
            rows = writer.add("Max", writer.add("Sub", rows, self._start), 1)
        return writer.add(
            "Concat", writer.add("Slice", shape, [0], [-2]), rows, writer.add("Gather", shape, [-1]), axis=0
        )


def _attention_around(softmax: ir.Node) -> _Attention | None:
    """Returns the attention that this softmax is part of, or None if there is none that can run in blocks."""
    before = _path_from_product(softmax.inputs[0])
    after = _path_to_product(softmax.outputs[0])
    if before is None or after is None:
        return None
    nodes = [*before, softmax, *after]
    readers = nodes[-1].outputs[0].consumers()
    if len(readers) == 1 and operator_of(readers[0]) == "Where" and not nodes[-1].outputs[0].is_graph_output():
        nodes += readers  # It reads the mask, to give zeros for a query that sees no key.
    inner = [node.outputs[0] for node in nodes[:-1]]
    is_closed = all(not value.is_graph_output() and set(value.consumers()) <= set(nodes) for value in inner)
    has_ranks = all(rank_of(value) is not None for node in nodes for value in node.inputs if value is not None)
    if not (is_closed and has_ranks) or nodes[-1].outputs[0].dtype is None:
        return None
    # Otherwise a mask could have more rows than there are queries, or a product would not be one of matrices.
    operands = [value for node in (before[0], after[-1]) for value in node.inputs]
    if any((rank_of(value) or 0) < 2 for value in operands) or after[-1].inputs[1] in inner:
        return None
    return _Attention(tuple(nodes)) if _rows_of(before[0].inputs[0]) == _rows_of(nodes[-1].outputs[0]) else None


def _path_from_product(value: ir.Value | None, depth: int = 8) -> list[ir.Node] | None:
    """Returns the nodes that lead, element by element, from a product to this value."""
    node = None if value is None else value.producer()
    if node is not None and operator_of(node) == "MatMul":
        return [node]
    if node is None or operator_of(node) not in _ELEMENTWISE or not depth:
        return None
    path = next(filter(None, (_path_from_product(source, depth - 1) for source in node.inputs)), None)
    return path and [*path, node]


def _path_to_product(value: ir.Value) -> list[ir.Node] | None:
    """Returns the nodes that lead, element by element, from this value to a product that has it on the left."""
    readers = value.consumers()
    if len(readers) != 1:
        return None
    if operator_of(readers[0]) == "MatMul":
        return [readers[0]] if readers[0].inputs[0] is value else None
    path = _path_to_product(readers[0].outputs[0]) if operator_of(readers[0]) in _ELEMENTWISE else None
    return path and [readers[0], *path]


def _is_softmax_of_rows(node: ir.Node) -> bool:
    rank = rank_of(node.inputs[0]) if operator_of(node) == "Softmax" else None
    return rank is not None and rank > 2 and node.attributes.get_int("axis", -1) in (-1, rank - 1)


def _keeps_rows(node: ir.Node) -> bool:
    """Tells whether each row of a node's result comes from the same row of its first input."""
    axes = constant_of(node.inputs[1]) if operator_of(node) in ("Unsqueeze", "ReduceMax") and node.inputs[1:] else None
    rank = rank_of(node.outputs[0])
    if not axes or rank is None:
        return False
    if operator_of(node) == "Unsqueeze":
        return all(axis % rank < rank - 2 for axis in axes)
    return node.attributes.get_int("keepdims", 1) == 1 and all(axis % rank == rank - 1 for axis in axes)


def _rows_of(value: ir.Value | None) -> object:
    return value.shape[_QUERY_AXIS] if value is not None and value.shape is not None else None


def _may_be_long(queries: ir.Value) -> bool:
    return not isinstance(_rows_of(queries), int)


def _has_one_row(value: ir.Value) -> bool:
    return value.shape is not None and (len(value.shape) < 2 or value.shape[_QUERY_AXIS] == 1)


def _has_two_or_more_sizes(shape: ir.Value | None) -> bool:
    count = shape.shape[0] if shape is not None and shape.shape is not None else None
    return isinstance(count, int) and count >= 2
