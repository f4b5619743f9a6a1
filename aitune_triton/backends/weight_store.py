"""Moves the weights of ONNX graphs into one file, which holds equal bytes once."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from ..runtime.values.onnx_graphs import all_graphs

PAGE = 1 << 12
PACKED_PREFIX = "prepacked"
"""Of the entries of external data that hold a key, and then `|offset;length;checksum` for each packed buffer."""

Bytes = np.ndarray[Any, Any]
Place = tuple[Path, int, int]
"""A file, an offset and a length."""


def read_bytes(place: Place) -> Bytes:
    file, offset, length = place
    return np.memmap(file, np.uint8, "r", offset, (length,))


def digest_of(data: Bytes) -> str:
    return hashlib.sha256(data.data).hexdigest()


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer if tensor.external_data]


def place_of(tensor: onnx.TensorProto, folder: Path) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return folder / entries["location"], int(entries["offset"]), int(entries["length"])


class WeightStore:
    """Appends to a file of that name. `position` tells how far into the file the next write will be."""

    def __init__(self, name: str, sink: IO[bytes], position: Callable[[], int], offsets: dict[str, int]) -> None:
        """Continues a file. `offsets` says, by digest, what it holds already, and is kept up to date."""
        self._name = name
        self._sink = sink
        self._position = position
        self._offsets = offsets
        self._taken: dict[Place, int] = {}

    def adopt(self, tensor: onnx.TensorProto, folder: Path, offset: int | None = None) -> None:
        """Points a tensor of a graph in `folder` at this file: at `offset` if that is given, or else at its bytes."""
        place = place_of(tensor, folder)

        def moved(buffer: re.Match[str]) -> str:
            return f"|{self._take((place[0], int(buffer[1]), int(buffer[2])))};{buffer[2]};"

        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = self._name
            elif entry.key == "offset":
                entry.value = str(self._take(place) if offset is None else offset)
            elif entry.key.startswith(PACKED_PREFIX):
                entry.value = re.sub(r"\|(\d+);(\d+);", moved, entry.value)

    def add(self, data: Bytes) -> int:
        """Returns the offset of these bytes, which are appended unless the file has them."""
        if (digest := digest_of(data)) not in self._offsets:
            self._sink.write(bytes(-self._position() % PAGE))
            self._offsets[digest] = self._position()
            self._sink.write(data.data)
        return self._offsets[digest]

    def _take(self, place: Place) -> int:
        if place not in self._taken:
            self._taken[place] = self.add(read_bytes(place))
        return self._taken[place]
