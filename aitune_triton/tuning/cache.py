"""Keeps the result of tuning, under a key made of all that it depends on."""

import enum
import hashlib
import importlib.metadata
import shutil
import sys
import tempfile
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from ..host.files import PACKAGE_FOLDER, cache_folder, file_digest
from ..host.machine import hardware
from ..records.capture import UserModel
from ..records.options import TuneOptions
from ..records.tuning import GraphFile, Tuning
from ..runtime.onnx_module import OnnxModule
from ..runtime.values.discovery import members
from ..runtime.values.storage import FormatError, read_json, write_json

_MOST_BYTES = 10 << 30
_TUNING_FILE = "tuning.json"


class TuningCache:
    def __init__(self, model: UserModel, options: TuneOptions) -> None:
        self._model = model
        self._options = options
        self._root = cache_folder() / "tuning"
        self._root.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._root / "lock")

    def batch_size(self, samples: Sequence[Any], search: Callable[[], int]) -> int:
        """Timing is noisy, and another batch size would make every graph another one."""
        path = self._root / f"{self._key(samples)}.batch"
        if not (path.exists() and path.read_text().isdigit()):
            path.write_text(str(search()))
        return int(path.read_text())

    def tuning(self, evidence: Any, scratch: Path, tune: Callable[[], Tuning]) -> Tuning:
        entry = self._root / self._key(evidence)
        with self._lock:
            try:
                tuning = _copy_files(read_json(entry / _TUNING_FILE, Tuning), entry, scratch / "cached")
            except (OSError, FormatError):
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.touch()
                return replace(
                    _rooted(tuning, scratch / "cached"), notes=(*tuning.notes, "The tuned graphs came from the cache.")
                )
        tuning = tune()
        try:
            with self._lock, tempfile.TemporaryDirectory(dir=self._root) as folder:
                draft = Path(folder) / "entry"
                write_json(draft / _TUNING_FILE, _copy_files(tuning, Path(), draft))
                shutil.rmtree(entry, ignore_errors=True)
                draft.rename(entry)
                self._prune(entry)
        except OSError as error:
            return replace(tuning, notes=(*tuning.notes, f"The tuned graphs were not cached: {error}."))
        return tuning

    def _key(self, evidence: Any) -> str:
        model = self._model
        files = [*model.source().files.values()] if model.source else []
        files += PACKAGE_FOLDER.rglob("*.py")
        libraries = sorted(f"{d.name} {d.version}" for d in importlib.metadata.distributions())
        data = [{k: v for k, v in space.items() if not k.startswith("__")} for space in model.namespaces.values()]
        facts = (libraries, sys.version, hardware(), sorted(map(file_digest, files)), self._options)
        return _fingerprint((facts, model.pipeline.model, model.dynamic_shapes, data, evidence))

    def _prune(self, newest: Path) -> None:
        size = 0
        for entry in sorted(filter(Path.is_dir, self._root.iterdir()), key=lambda path: -path.stat().st_mtime):
            size += sum(path.stat().st_size for path in entry.rglob("*"))
            if size > _MOST_BYTES and entry != newest:
                shutil.rmtree(entry)


def _fingerprint(root: Any) -> str:
    digest = hashlib.sha256()
    seen: dict[int, Any] = {}
    pending: list[tuple[str, Any]] = [("", root)]
    while pending:
        name, value = pending.pop()
        digest.update(f"{name}:{type(value).__qualname__}:".encode())
        if isinstance(value, str | bytes | int | float | complex | enum.Enum | torch.dtype | torch.device | np.generic):
            digest.update(repr(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value
            for part in _content_of(value):
                digest.update(part)
            pending += members(value)
    return digest.hexdigest()[:40]


def _content_of(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        yield f"{value.dtype}{value.shape}{value.device}".encode()
        yield (
            dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            if value.numel() and not value.is_meta
            else b""
        )
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
    elif isinstance(value, set | frozenset):
        yield repr(sorted(repr(item) for item in value if isinstance(item, str | int | float))).encode()
    elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        line = getattr(getattr(value, "__code__", None), "co_firstlineno", "")
        yield f"{value.__module__}.{value.__qualname__}{line}".encode()
    if isinstance(value, OnnxModule):
        yield from (
            file_digest(value._file().parent / name).encode() for name in (value.path.name, *value._weight_files)
        )


def _map_files(tuning: Tuning, change: Callable[[GraphFile], GraphFile]) -> Tuning:
    modules = tuple(
        replace(module, graphs=tuple(replace(graph, files=tuple(map(change, graph.files))) for graph in module.graphs))
        for module in tuning.modules
    )
    return replace(tuning, modules=modules)


def _copy_files(tuning: Tuning, source: Path, target: Path) -> Tuning:
    """The paths of the result are relative to `target`."""
    target.mkdir(parents=True)

    def copy(file: GraphFile) -> GraphFile:
        folder = Path(str(tuning.files.index(file)))
        shutil.copytree(source / file.path.parent, target / folder)
        shutil.copyfile(source / file.warmup, target / folder.with_suffix(".npz"))
        return replace(file, path=folder / file.path.name, warmup=folder.with_suffix(".npz"))

    return _map_files(tuning, copy)


def _rooted(tuning: Tuning, root: Path) -> Tuning:
    return _map_files(tuning, lambda file: replace(file, path=root / file.path, warmup=root / file.warmup))
