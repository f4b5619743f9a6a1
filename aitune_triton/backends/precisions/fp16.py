"""float16, but for the layers whose recorded values it could not hold."""

import tempfile
from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from ...runtime.graphs.onnx_session import open_session
from ..conversion import ConversionJob
from ..onnx_files import read_structure, save_model

# Half of float16's largest value, as later requests may run hotter than the recorded ones.
_FLOAT16_LIMIT = 32_000


def convert(job: ConversionJob) -> Path:
    """Converts a graph to float16, and returns the new file."""
    with tempfile.TemporaryDirectory() as scratch:
        large = _large_tensors(job, Path(scratch))
    nodes = read_structure(job.source).graph.node
    kept = [node.name for node in nodes if large.intersection((*node.input, *node.output))]
    # By path: given a model, it infers shapes through one message of protobuf, which ends at 2 GB.
    converted: onnx.ModelProto = convert_float_to_float16(str(job.source), keep_io_types=True, node_block_list=kept)
    _join_float32_nodes(converted.graph, large)
    OnnxModel(converted).topological_sort()
    return save_model(converted, job.folder)


def _join_float32_nodes(graph: onnx.GraphProto, large: set[str]) -> None:
    """Removes the casts to float16 and back that the converter puts between two kept nodes. They would overflow."""
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    for node in graph.node:
        is_cast_back = node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT
        if is_cast_back and node.input[0] in large and node.input[0] in casts:
            node.input[0] = casts[node.input[0]]


def _large_tensors(job: ConversionJob, scratch: Path) -> set[str]:
    """Finds the tensors whose recorded values float16 cannot safely hold."""
    onnx.shape_inference.infer_shapes_path(job.source, scratch / "inferred.onnx")
    inferred = onnx.load(scratch / "inferred.onnx", load_external_data=False).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    names = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    names |= {tensor.name for tensor in inferred.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    model = onnx.load(job.source)
    for name in sorted(names):
        model.graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}/abs"]))
        model.graph.node.append(onnx.helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}/peak", onnx.TensorProto.FLOAT, []))
    session = open_session(save_model(model, scratch / "watched"))
    large: set[str] = set()
    for feed in job.read_feeds():
        peaks = session.run([f"{name}/peak" for name in sorted(names)], feed)
        large.update(name for name, peak in zip(sorted(names), peaks, strict=True) if peak > _FLOAT16_LIMIT)
    return large
