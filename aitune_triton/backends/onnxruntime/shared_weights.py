"""Writes the graphs that a glue runs itself, so that they read their weights from the saved PyTorch model.

That file is a zip archive, in which the bytes of each tensor lie as they are. One more member is added to it, for the
packed weights and those that only a graph has. PyTorch, the graphs and all instances then map one file.
"""

import functools
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from ..onnx_files import read_structure
from ..weight_store import PAGE, Place, WeightStore, digest_of, external_tensors, place_of, read_bytes
from .packing import is_packed, write_packed
from .transposing import Transposer

_MEMBER = "graph-weights"
_HEADER = struct.Struct("<26xHH")
"""What a zip archive has before each member: at its end, the lengths of the name and of the padding that follow."""


def write_with_shared_weights(graphs: Mapping[str, Path], saved_model: Path, packs: bool) -> None:
    """Writes each graph beside the saved model, under its key."""
    offsets = dict(_saved_tensors(saved_model))
    in_pytorch = dict(offsets)

    @functools.cache
    def offset_if_transposed(place: Place, shape: tuple[int, ...]) -> int | None:
        values = read_bytes(place).view(f"u{place[2] // np.prod(shape)}").reshape(shape)
        return in_pytorch.get(digest_of(np.ascontiguousarray(values.T)))

    with (
        saved_model.open("r+b") as file,
        zipfile.ZipFile(file, "a") as archive,
        archive.open(_new_member(archive), "w", force_zip64=True) as member,
    ):
        store = WeightStore(saved_model.name, member, file.tell, offsets)
        for name, path in graphs.items():
            with tempfile.TemporaryDirectory(dir=saved_model.parent) as scratch:
                split = _with_external_weights(path, Path(scratch) / "model.onnx", packs)
                model = read_structure(split)
                transposer = Transposer(model, packs)
                for tensor in external_tensors(model):
                    offset = None
                    if _has_whole_bytes(tensor, split.parent) and transposer.can_transpose(tensor):
                        offset = offset_if_transposed(place_of(tensor, split.parent), tuple(tensor.dims))
                    if offset is not None:
                        transposer.transpose(tensor)
                    store.adopt(tensor, split.parent, offset)
            saved_model.with_name(name).write_bytes(model.SerializeToString())


def _saved_tensors(path: Path) -> Iterator[tuple[str, int]]:
    """Yields the digest and the offset of each storage that is large enough to be external in a graph."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if "/data/" in member.filename and member.compress_type == zipfile.ZIP_STORED and member.file_size >= PAGE:
                file.seek(member.header_offset)
                offset = member.header_offset + _HEADER.size + sum(_HEADER.unpack(file.read(_HEADER.size)))
                yield digest_of(read_bytes((path, offset, member.file_size))), offset


def _new_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """Describes it without a date, and in the one folder that PyTorch allows."""
    return zipfile.ZipInfo(f"{archive.namelist()[0].partition('/')[0]}/{_MEMBER}")


def _with_external_weights(source: Path, target: Path, packs: bool) -> Path:
    """Returns the graph in a form whose weights lie beside it: `source` if it is such, or else `target`."""
    if is_packed(source) or (not packs and external_tensors(read_structure(source))):
        return source
    if packs:
        write_packed(source, target)
    else:
        onnx.save(onnx.load(source), target, save_as_external_data=True, location="weights.data", size_threshold=PAGE)
    return target


def _has_whole_bytes(tensor: onnx.TensorProto, folder: Path) -> bool:
    """Tells whether each value has a size that NumPy knows. One of four bits has not."""
    return place_of(tensor, folder)[2] / np.prod(tensor.dims) in (1, 2, 4, 8)
