"""Reads, walks and writes ONNX files."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from ..runtime.values.onnx_graphs import all_graphs

MODEL_FILE = "model.onnx"
# Weights inside the file are copied twice while it is written, and twice more while it is loaded.
_LARGEST_SINGLE_FILE = 32 << 20


def save_model(model: onnx.ModelProto | ir.Model, folder: Path) -> Path:
    """The folder holds nothing else, so it can be copied whole."""
    folder.mkdir(parents=True, exist_ok=True)
    model = model if isinstance(model, ir.Model) else ir.serde.deserialize_model(model)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    weights_file = f"{MODEL_FILE}.data" if size > _LARGEST_SINGLE_FILE else None
    ir.save(model, folder / MODEL_FILE, external_data=weights_file, size_threshold_bytes=1024)
    return folder / MODEL_FILE


def read_structure(path: Path) -> onnx.ModelProto:
    """Without the weights that are stored beside it."""
    return onnx.load(path, load_external_data=False)


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)
