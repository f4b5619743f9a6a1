"""Digests of models and of source files, for the cache's keys."""

import ast
from pathlib import Path
from typing import Any

from ..host.files import file_digest
from ..runtime.onnx_module import OnnxModule
from ..runtime.state.digest import digest_of
from ..runtime.state.walker import Place, Scope, walk


def code_without(path: Path, function: str) -> str:
    """Returns a file's code, less its layout and one function that nothing else in it calls."""
    tree = ast.parse(path.read_bytes())
    if not any(isinstance(node, ast.Name) and node.id == function for node in ast.walk(tree)):
        tree.body = [node for node in tree.body if not (isinstance(node, ast.FunctionDef) and node.name == function)]
    return ast.dump(tree)


def fingerprint(root: Any) -> str:
    """Digests all the values that an object reaches, and the files of the ONNX modules among them."""
    places = list(walk([("", root)], Scope(is_thorough=True, makes_cells=False)))
    modules = [place.value for place in places if isinstance(place.value, OnnxModule)]
    files = [module._file().parent / name for module in modules for name in (module.path.name, *module._weight_files)]
    return digest_of([*places, *(Place("file", file_digest(file)) for file in files)], reads_all_values=True)
