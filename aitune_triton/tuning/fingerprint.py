"""Digests of models and of source files, for the cache's keys."""

import ast
import enum
import hashlib
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..host.files import file_digest
from ..runtime.onnx_module import OnnxModule
from ..runtime.values.discovery import members


def code_without(path: Path, function: str) -> str:
    """A file's code, less its layout and one function that nothing else in it calls."""
    tree = ast.parse(path.read_bytes())
    if not any(isinstance(node, ast.Name) and node.id == function for node in ast.walk(tree)):
        tree.body = [node for node in tree.body if not (isinstance(node, ast.FunctionDef) and node.name == function)]
    return ast.dump(tree)


def fingerprint(root: Any) -> str:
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
        is_unnamed = "<" in value.__qualname__  # Only its line tells one lambda from another.
        line = getattr(getattr(value, "__code__", None), "co_firstlineno", "") if is_unnamed else ""
        yield f"{value.__module__}.{value.__qualname__}{line}".encode()
    if isinstance(value, OnnxModule):
        yield from (
            file_digest(value._file().parent / name).encode() for name in (value.path.name, *value._weight_files)
        )
