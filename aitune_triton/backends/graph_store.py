"""Keeps ONNX graphs in a folder, the *store*, in which they share one file of weights.

A decoder has several graphs, and each passes through several rewrites. Its weights are thus written once, not for each.
The file only grows, so a graph that is open stays valid.
"""

import contextlib
import json
import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from .onnx_files import read_structure, save_model
from .weight_store import PAGE, WeightStore, external_tensors, place_of

STORE_FOLDER = "store"
_WEIGHTS_FILE, _OFFSETS_FILE = "weights.data", "offsets.json"


def store_model(model: ir.Model, store: Path) -> Path:
    """Adds a model to a store, and returns its file. From then on `model` reads its weights there."""
    with _appending_to(store) as weights:
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            if value.const_value is not None:
                value.const_value = _as_stored(value.const_value, store, weights)
    ir.save(model, path := store / f"{uuid.uuid4().hex}.onnx")
    return path


def store_files(copies: Collection[tuple[Path, Path]], store: Path) -> None:
    """Copies graphs whose weights lie beside them, packed ones too, each to its target in a store."""
    models = {target: (read_structure(source), source.parent) for source, target in copies}
    with _appending_to(store) as weights:
        for model, folder in models.values():
            for tensor in external_tensors(model):
                weights.adopt(tensor, folder)
    for target, (model, _) in models.items():
        target.write_bytes(model.SerializeToString())


def is_stored(graph: Path) -> bool:
    """Tells whether a graph is in a store. Any other, of whichever backend, has a folder to itself."""
    return graph.with_name(_OFFSETS_FILE).exists()


def size_with_weights(graph: Path) -> int:
    if not is_stored(graph):
        return sum(file.stat().st_size for file in graph.parent.iterdir())
    places = {place_of(tensor, graph.parent) for tensor in external_tensors(read_structure(graph))}
    return graph.stat().st_size + sum(length for _, _, length in places)


def place_of_copy(graph: Path, number: int) -> Path:
    """Returns where one of several graphs goes, relative to the folder that they are all copied to."""
    return Path(STORE_FOLDER, f"{number}.onnx") if is_stored(graph) else Path(str(number), graph.name)


def copy_graphs(graphs: Sequence[Path], folder: Path) -> None:
    """Copies graphs, with all that they read, to their `place_of_copy` in a folder."""
    copies = [(graph, folder / place_of_copy(graph, number)) for number, graph in enumerate(graphs)]
    if stored := [copy for copy in copies if is_stored(copy[0])]:
        store_files(stored, folder / STORE_FOLDER)
    for graph, target in copies:
        if not is_stored(graph):
            shutil.copytree(graph.parent, target.parent)


def save_alone(graph: Path, folder: Path) -> None:
    """Writes a stored graph into a folder of its own, with its weights and no others."""
    save_model(ir.load(graph), folder)


def _as_stored(tensor: ir.TensorProtocol, store: Path, weights: WeightStore) -> ir.TensorProtocol:
    """Returns a weight as a reference to the store, and any other tensor in memory."""
    if isinstance(tensor, ir.ExternalTensor):
        if Path(tensor.base_dir) == store:
            return tensor
        (tensor,) = ir.external_data.convert_tensors_from_external([tensor])
    if not _is_a_weight(tensor):
        return tensor
    place = _WEIGHTS_FILE, weights.add(np.frombuffer(tensor.tobytes(), np.uint8)), tensor.nbytes
    return ir.ExternalTensor(
        *place, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=str(tensor.name), base_dir=store
    )


def _is_a_weight(tensor: ir.TensorProtocol) -> bool:
    # A list of integers may hold sizes, and shape inference reads only what is inside the file.
    is_a_list = tensor.dtype == ir.DataType.INT64 and tensor.shape.rank() == 1
    return tensor.dtype != ir.DataType.STRING and not is_a_list and tensor.nbytes >= PAGE


@contextlib.contextmanager
def _appending_to(store: Path) -> Iterator[WeightStore]:
    store.mkdir(parents=True, exist_ok=True)
    index = store / _OFFSETS_FILE
    offsets = json.loads(index.read_text()) if index.exists() else {}
    with (store / _WEIGHTS_FILE).open("ab") as file:
        yield WeightStore(_WEIGHTS_FILE, file, file.tell, offsets)
    # A process that is killed for lack of memory must not leave half an index.
    (draft := index.with_suffix(".draft")).write_text(json.dumps(offsets))
    draft.replace(index)
