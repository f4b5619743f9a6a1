"""Cuts one ONNX graph into the steps of an ensemble.

Each step computes what one call of a heavy module made, from the graph's inputs and what earlier steps made.
So an operation between two modules is folded into the step that reads it.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ..runtime.graphs.guard import CHECKS_HOLD


def cut(
    model: ir.Model, taps: Sequence[tuple[str, Sequence[str]]], outputs: Sequence[str]
) -> Iterator[tuple[str, ir.Model]]:
    """Cuts a model into an ensemble's steps, and yields each in order with its module's path.

    The last of `taps` gets what no other step makes.
    """
    graph = model.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    step_of: dict[ir.Value, int] = {}
    for step, (_, names) in enumerate(taps):
        for tapped in (values[name] for name in names):
            source = _source_of(tapped)
            if source.producer() is not None and source not in step_of:
                step_of[source] = step
                source.type, source.shape = tapped.type, tapped.shape
    if CHECKS_HOLD in outputs:
        _place_checks(graph, values[CHECKS_HOLD], step_of)

    wanted: list[dict[ir.Value, None]] = [{} for _ in taps]
    for output in (values[name] for name in outputs):
        wanted[step_of.get(_source_of(output), -1)][output] = None

    # From the last step back, as each step's inputs tell the earlier ones what they must give.
    parts = []
    for step in reversed(range(len(taps))):
        if wanted[step]:
            earlier = [value for value, made_in in step_of.items() if made_in < step]
            part = _extract(graph, [*graph.inputs, *earlier], list(wanted[step]))
            for read in (values[str(value.name)] for value in part.inputs):
                if read in step_of:
                    wanted[step_of[read]][read] = None
            parts.append((taps[step][0], part))
    for path, part in reversed(parts):
        yield path, ir.Model(part, ir_version=model.ir_version, functions=list(model.functions.values()))


def _place_checks(graph: ir.Graph, flags: ir.Value, step_of: dict[ir.Value, int]) -> None:
    """Assigns each check to the step that computes what it reads. The last step would compute all that again."""
    home: dict[ir.Value, int] = {}
    for tapped, step in step_of.items():
        left = [tapped]
        while left:
            if (value := left.pop()) not in home and (node := value.producer()) is not None:
                home[value] = step
                left += filter(None, node.inputs)
    latest = dict(home)
    for node in graph:
        if steps := [latest[value] for value in node.inputs if value in latest]:
            latest |= {value: max(steps) for value in node.outputs if value not in home}
    for check in _conjuncts(flags):
        if check in latest:
            step_of.setdefault(check, latest[check])


def _conjuncts(flags: ir.Value) -> Iterator[ir.Value]:
    """Yields the checks that `flags` joins by `And` and that hold one flag a row."""
    left = [flags]
    while left:
        value = _source_of(left.pop())
        if (node := value.producer()) is not None and node.op_type == "And":
            left += filter(None, node.inputs)
        elif value.shape is not None and value.shape.rank() == 1 and value.type is not None:
            yield value


def _source_of(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type == "Identity" and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _extract(graph: ir.Graph, offered: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
    """Extracts the part of a graph that makes `outputs`, with only those of the offered inputs that it reads."""
    part = ir.convenience.extract(graph, offered, outputs)
    for unread in [value for value in part.inputs if not value.uses() and not value.is_graph_output()]:
        part.inputs.remove(unread)
    return part
