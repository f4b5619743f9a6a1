"""Writes a graph with its weights as ONNX Runtime packs them for the CPU.

A session maps those instead of making its own copy, so graphs and instances share them. It uses them only where it
would have packed the same bytes itself, which keeps the files right on any other processor.
"""

import tempfile
import uuid
from pathlib import Path
from typing import Any

import onnxruntime

from ...runtime.graphs.onnx_session import open_session
from ...runtime.values.onnx_graphs import all_graphs
from ..graph_store import store_files
from ..onnx_files import read_structure
from ..weight_store import PAGE

_WEIGHTS_FILE = "weights.data"
_PACKED_SUFFIX = ".packed.onnx"


def write_packed(source: Path, target: Path) -> Any:
    """Writes the graph, with a file of weights beside it, and returns the session that did that."""
    options = onnxruntime.SessionOptions()
    # The last level is the only one whose result depends on the processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _WEIGHTS_FILE)
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", str(PAGE))
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    session = open_session(source, options=options)
    _drop_repeated_initializers(target)
    return session


def _drop_repeated_initializers(path: Path) -> None:
    """Mends what ONNX Runtime 1.30 writes and cannot read: a subgraph's initializers as they were, then as packed."""
    model, has_changed = read_structure(path), False
    for graph in all_graphs(model.graph):
        last_places = {tensor.name: place for place, tensor in enumerate(graph.initializer)}
        for place in sorted(set(range(len(graph.initializer))) - set(last_places.values()), reverse=True):
            del graph.initializer[place]
            has_changed = True
    if has_changed:
        path.write_bytes(model.SerializeToString())


def pack_into(source: Path, store: Path) -> tuple[Path, Any]:
    """Adds a graph to a store, with its packed weights. Returns its new file, and a session of it."""
    target = store / f"{uuid.uuid4().hex}{_PACKED_SUFFIX}"
    with tempfile.TemporaryDirectory(dir=store.parent) as scratch:
        session = write_packed(source, packed := Path(scratch, target.name))
        store_files([(packed, target)], store)
    return target, session


def is_packed(path: Path) -> bool:
    """Tells whether `pack_into` wrote this graph."""
    return path.name.endswith(_PACKED_SUFFIX)
