"""An `OnnxModule` needs no export: its file only gets the names and ranks that every graph here has."""

from pathlib import Path

import onnx

from ..backends.onnx_files import all_nodes, opset_of, save_model
from ..errors import AttemptFailedError, summarize
from ..records.capture import CallGroup, RecordedCall
from ..records.releases import Release
from ..runtime.graphs.guard import input_name, output_name
from ..runtime.onnx_module import OnnxModule
from ..runtime.specs import Outcome
from ..runtime.values.calls import Binder, rebuild_call
from ..runtime.values.class_names import ClassTable
from ..runtime.values.signatures import signature_of
from .observation import Observation
from .sources import Piece, Source
from .trace import Trace, reads_of

_LOOKUPS = ("Gather", "Scatter")


def adopt_file(
    module: OnnxModule,
    path: str,
    group: CallGroup,
    example: RecordedCall,
    classes: ClassTable,
    release: Release,
    folder: Path,
) -> tuple[Trace, Source]:
    """Writes a module's ONNX file into `folder` with our names and ranks, and an opset that `release` loads.

    Returns it with a `Trace` that has no program, in place of an export.
    """
    tensors = example.tensors()
    if not all(tensor.numel() for tensor in tensors):
        raise AttemptFailedError("it is given an empty tensor")
    arguments = rebuild_call(group.signature, tensors, example.numbers, classes)
    binder = Binder(signature_of(module.forward))
    feed, result = binder.call(module._bind, arguments), binder.call(module.forward, arguments)
    model = _within(onnx.load(module._file()), release)
    model = onnx.compose.add_prefix(model, "file/", rename_functions=False, inplace=True)
    graph = model.graph
    inner = {value.name.removeprefix("file/"): value for value in (*graph.input, *graph.output)}
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    inputs: dict[str, onnx.ValueInfoProto] = {}
    for name, tensor in feed.items():
        outer = input_name(group.tensor_names[places[id(tensor)]])
        inputs[outer] = _outer_value(outer, inner[name], tensor.ndim)
        graph.node.insert(0, _link(graph, outer, f"file/{name}", None if tensor.ndim else []))
    outputs = []
    for index, (name, tensor) in enumerate(result.items()):
        outputs.append(_outer_value(output_name(index), inner[name], tensor.ndim))
        graph.node.append(_link(graph, f"file/{name}", output_name(index), None if tensor.ndim else [1]))
    for values, outer_values in ((graph.input, inputs.values()), (graph.output, outputs)):
        del values[:]
        values.extend(outer_values)
    for index, node in enumerate(all_nodes(graph)):
        node.name = f"{node.name or node.op_type}/{index}"  # The precision tools tell nodes apart by name.
    items = tuple((name, ("tensor", len(tensors) + index)) for index, name in enumerate(result))
    described = tuple((output_name(i), tensor.ndim, str(tensor.device)) for i, tensor in enumerate(result.values()))
    outcome = Outcome(described, ("object", classes.add(dict), (items, ())), (), ())
    takes_indices = any(not tensor.is_floating_point() for tensor in tensors)
    trace = Trace(None, tuple(inputs), outcome, reads_of(module, Observation()))
    trace.checks.fails_together = takes_indices and any(n.op_type.startswith(_LOOKUPS) for n in all_nodes(graph))
    return trace, Source([Piece(path, save_model(model, folder), list(inputs), [value.name for value in outputs])])


def _within(model: onnx.ModelProto, release: Release) -> onnx.ModelProto:
    opset = opset_of(model)
    if opset > release.opset:
        try:
            model = onnx.version_converter.convert_version(model, release.opset)
        except Exception as error:
            limit = f"Triton {release.name} loads up to {release.opset}"
            raise AttemptFailedError(f"its opset is {opset}, and {limit}: {summarize(error)}") from error
    # From IR 4, an initializer need not be an input.
    model.ir_version = max(4, min(model.ir_version, release.ir_version))
    return model


def _outer_value(name: str, inner: onnx.ValueInfoProto, rank: int) -> onnx.ValueInfoProto:
    tensor_type = inner.type.tensor_type
    if rank and len(tensor_type.shape.dim) == rank:
        return onnx.helper.make_value_info(name, inner.type)
    return onnx.helper.make_tensor_value_info(name, tensor_type.elem_type, [None] * rank or [1])


def _link(graph: onnx.GraphProto, source: str, target: str, shape: list[int] | None) -> onnx.NodeProto:
    if shape is None:
        return onnx.helper.make_node("Identity", [source], [target])
    graph.initializer.append(onnx.helper.make_tensor(f"{target}/shape", onnx.TensorProto.INT64, [len(shape)], shape))
    return onnx.helper.make_node("Reshape", [source, f"{target}/shape"], [target])
