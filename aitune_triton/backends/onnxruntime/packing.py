"""Writes a graph with its weights as ONNX Runtime packs them for the CPU.

A session maps those instead of making its own copy, so graphs and instances share them. It uses them only where it
would have packed the same bytes itself, which keeps the files right on any other processor.
"""

import tempfile
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime

from ...runtime.graphs.onnx_session import open_session
from ...runtime.values.onnx_graphs import all_graphs
from ..graph_store import store_files
from ..onnx_files import all_nodes, read_structure
from ..weight_store import PACKED_PREFIX, PAGE, Place, external_tensors, place_of

_WEIGHTS_FILE = "weights.data"
_PACKED_SUFFIX = ".packed.onnx"


def write_packed(source: Path, target: Path) -> Any:
    """Writes the graph, with a file of weights beside it, and returns the session that did that."""
    options = _options_to_write(target)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", _WEIGHTS_FILE)
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", str(PAGE))
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    session = open_session(source, options=options)
    _drop_repeated_initializers(target)
    return session


def _options_to_write(target: Path) -> Any:
    options = onnxruntime.SessionOptions()
    # The last level is the only one whose result depends on the processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    return options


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
    if source.parent == store and (session := _write_like_an_earlier_graph(source, target)):
        return target, session
    with tempfile.TemporaryDirectory(dir=store.parent) as scratch:
        session = write_packed(source, packed := Path(scratch, target.name))
        store_files([(packed, target)], store)
    return target, session


def _write_like_an_earlier_graph(source: Path, target: Path) -> Any | None:
    """Points a graph at the packed weights of one in its store, if that one uses all its weights in the same ways."""
    store, model = source.parent, read_structure(source)
    places = {place_of(tensor, store) for tensor in external_tensors(model)}
    for earlier in map(read_structure, store.glob(f"*{_PACKED_SUFFIX}")):
        known = {place_of(tensor, store): tensor for tensor in external_tensors(earlier)}
        if places and places <= known.keys():
            break
    else:
        return None
    for tensor in external_tensors(model):
        tensor.external_data.extend(_packings_of(known[place_of(tensor, store)]))
    with tempfile.NamedTemporaryFile(dir=store) as draft:
        onnx.save(model, draft.name)
        session = open_session(Path(draft.name), options=_options_to_write(target))
    _drop_repeated_initializers(target)
    uses = _uses_of_weights(read_structure(target), store)
    if {use.place for use in uses} == places and uses <= _uses_of_weights(earlier, store):
        return session
    target.unlink()
    return None


class _Use(NamedTuple):
    """A weight with one of its readers: all that decides how it is packed, and where that is said to be."""

    place: Place
    shape: tuple[int, ...]
    reader: tuple[str, int, bool]
    """The operator, the number of its input, and whether it transposes."""
    packings: frozenset[str]


def _uses_of_weights(model: onnx.ModelProto, store: Path) -> set[_Use]:
    tensors = {tensor.name: tensor for tensor in external_tensors(model)}
    return {
        _Use(
            place_of(tensor, store),
            tuple(tensor.dims),
            (node.op_type, number, any(a.name == "transB" and a.i for a in node.attribute)),
            frozenset(entry.value for entry in _packings_of(tensor)),
        )
        for node in all_nodes(model.graph)
        for number, name in enumerate(node.input)
        if (tensor := tensors.get(name)) is not None
    }


def _packings_of(tensor: onnx.TensorProto) -> list[onnx.StringStringEntryProto]:
    return [entry for entry in tensor.external_data if entry.key.startswith(PACKED_PREFIX)]


def is_packed(path: Path) -> bool:
    """Tells whether `pack_into` wrote this graph."""
    return path.name.endswith(_PACKED_SUFFIX)
