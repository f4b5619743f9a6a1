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
    """Saves a model alone in a folder, which can then be copied whole. Returns the file."""
    folder.mkdir(parents=True, exist_ok=True)
    model = model if isinstance(model, ir.Model) else ir.serde.deserialize_model(model)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    weights_file = f"{MODEL_FILE}.data" if size > _LARGEST_SINGLE_FILE else None
    if weights_file is None:  # Its weights would else point at a file beside the one that it was read from.
        ir.external_data.load_to_model(model)
    ir.save(model, folder / MODEL_FILE, external_data=weights_file, size_threshold_bytes=1024)
    return folder / MODEL_FILE


def read_structure(path: Path) -> onnx.ModelProto:
    """Reads a model without the weights that are stored beside it."""
    return onnx.load(path, load_external_data=False)


def opset_of(model: onnx.ModelProto) -> int:
    """Returns the version of the standard operators that a model uses."""
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of a graph, and of its branches and loops."""
    return (node for inner in all_graphs(graph) for node in inner.node)
