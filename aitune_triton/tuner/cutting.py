"""Cuts one ONNX graph into the steps of an ensemble.

Each step computes what one call of a heavy module made, from the graph's inputs and what earlier steps made.
So an operation between two modules is folded into the step that reads it.
"""

from collections.abc import Collection, Iterator, Sequence

import onnx

from .onnx_files import names_read


def cut(
    model: onnx.ModelProto, taps: Sequence[tuple[str, Sequence[str]]], outputs: Sequence[str]
) -> Iterator[tuple[str, onnx.ModelProto]]:
    """The steps in order, each with its module's path. The last of `taps` gets what no other step makes."""
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    declared = {value.name: value for value in (*graph.input, *graph.output)}

    def source_of(name: str) -> str:
        while name in producers and producers[name].op_type == "Identity":
            name = producers[name].input[0]
        return name

    step_of: dict[str, int] = {}
    for step, (_, names) in enumerate(taps):
        for name in names:
            if (source := source_of(name)) in producers and source not in step_of:
                step_of[source] = step
                declared[source] = onnx.helper.make_value_info(source, declared[name].type)
    wanted: list[dict[str, None]] = [{} for _ in taps]
    for name in outputs:
        wanted[step_of.get(source_of(name), -1)][name] = None
    steps = []
    for step in reversed(range(len(taps))):
        if wanted[step]:
            given = {value.name for value in graph.input} | {name for name, made in step_of.items() if made < step}
            reached = _reach(wanted[step], given, producers)
            for name in sorted(reached & given & step_of.keys()):
                wanted[step_of[name]][name] = None
            steps.append((step, reached, given))
    for step, reached, given in reversed(steps):
        computed = reached - given
        part = onnx.helper.make_graph(
            [node for node in graph.node if computed.intersection(node.output)],
            "step",
            [value for name, value in declared.items() if name in reached & given],
            [declared[name] for name in wanted[step]],
            [tensor for tensor in graph.initializer if tensor.name in computed],
            value_info=[value for value in graph.value_info if value.name in computed - wanted[step].keys()],
        )
        yield (
            taps[step][0],
            onnx.helper.make_model(
                part, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
            ),
        )


def _reach(targets: Collection[str], given: Collection[str], producers: dict[str, onnx.NodeProto]) -> set[str]:
    reached: set[str] = set()
    pending = list(targets)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            if name not in given and name in producers:
                pending += names_read(producers[name])
    return reached
