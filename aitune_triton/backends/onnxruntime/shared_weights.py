"""Writes the graphs that a glue runs itself, with one file of weights for all of them.

ONNX Runtime maps that file, so the graphs of one module, and all instances, share one copy in memory. On the CPU it
multiplies by its own repacked weights, so those are stored too. It uses them only where it would have packed the same
bytes itself, which keeps the files right on any other processor.
"""

import hashlib
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import onnx
import onnxruntime

from ...runtime.graphs.onnx_session import open_session
from ...runtime.values.onnx_graphs import all_graphs

WEIGHTS_FILE = "weights.data"
_PAGE = 1 << 12


class _Weights:
    """The shared file, which holds equal bytes once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def take(self, source: Path, offset: int, length: int) -> int:
        with source.open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[digest] = self._file.tell()
            self._file.write(data)
            self._file.write(bytes(-length % _PAGE))
        return self._offsets[digest]

    def adopt(self, tensor: onnx.TensorProto, source: Path) -> None:
        length = next(int(entry.value) for entry in tensor.external_data if entry.key == "length")
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = WEIGHTS_FILE
            elif entry.key == "offset":
                entry.value = str(self.take(source, int(entry.value), length))
            elif entry.key.startswith("prepacked"):  # A key, then `|offset;length;checksum` for each buffer.
                entry.value = re.sub(
                    r"\|(\d+);(\d+);", lambda m: f"|{self.take(source, int(m[1]), int(m[2]))};{m[2]};", entry.value
                )


def write_with_shared_weights(graphs: Mapping[str, Path], folder: Path, packs: bool) -> None:
    with (folder / WEIGHTS_FILE).open("wb") as file:
        weights = _Weights(file)
        for name, path in graphs.items():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                split = Path(scratch) / "model.onnx"
                (_split_packed if packs else _split)(path, split)
                model = onnx.load(split, load_external_data=False)
                for tensor in _external_tensors(model.graph):
                    weights.adopt(tensor, split.with_name(WEIGHTS_FILE))
            (folder / name).write_bytes(model.SerializeToString())


def _split(source: Path, target: Path) -> None:
    onnx.save(onnx.load(source), target, save_as_external_data=True, location=WEIGHTS_FILE, size_threshold=_PAGE)


def _split_packed(source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    # The last level is the only one whose result depends on the processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", WEIGHTS_FILE)
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", str(_PAGE))
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    open_session(source, options=options)


def _external_tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return [tensor for inner in all_graphs(graph) for tensor in inner.initializer if tensor.external_data]
