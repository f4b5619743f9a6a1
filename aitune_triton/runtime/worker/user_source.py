"""Imports the user's file, in the same way at build time and on the server."""

import ast
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..pipeline import START_SEQUENCE, STEPS
from ..values.signatures import signature_of
from .users_caches import unbound_users_caches

# Saved objects name their classes' module. Not "model": Triton's Python backend uses that name.
MODULE_NAME = "aitune_user_model"

_IMPORTS = (ast.Import, ast.ImportFrom)
_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "Path": Path,
    "PosixPath": Path,
}


class PackageNameError(ImportError):
    """The file lies in a package that Python cannot import under its folder's name."""


def import_source(path: Path) -> ModuleType:
    """Imports a file as if it were run from its own folder, where its neighbours and data files are."""
    unbound_users_caches()
    os.chdir(path.parent)
    root = import_root_of(path)
    sys.path.insert(0, str(root))
    if root != path.parent:
        return _import_from_package(path, root)
    loader = SourceFileLoader(MODULE_NAME, str(path))
    spec = importlib.util.spec_from_file_location(MODULE_NAME, path, loader=loader)
    assert spec is not None
    module = sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
    # Compiled afresh: cached bytecode misses an edit of the same length within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def import_root_of(path: Path) -> Path:
    """Finds the folder from which a file is imported: its own, or the one above its package.

    A file counts as part of a package only if it imports from it. A script may lie beside an `__init__.py` too.
    """
    nodes = [node for node in ast.walk(ast.parse(path.read_bytes(), str(path))) if isinstance(node, _IMPORTS)]
    levels = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    folders = path.parents
    depth = min(levels, len(folders) - 1)
    while depth < len(folders) - 1 and (folders[depth] / "__init__.py").is_file():
        depth += 1
    if levels or not depth:
        return folders[depth]
    names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    top = folders[depth - 1].name
    is_a_neighbour = (path.parent / top).is_dir() or (path.parent / f"{top}.py").is_file()
    imports_it = any(name.partition(".")[0] == top for name in names)
    return folders[depth] if imports_it and not is_a_neighbour else path.parent


def _import_from_package(path: Path, root: Path) -> ModuleType:
    """Imports the file under its real name, so that the rest of its package sees the same module."""
    parts = path.relative_to(root).with_suffix("").parts
    if any("." in part for part in parts):
        raise PackageNameError(f"{path.name} imports from its package, but {'/'.join(parts)} has a dot in its name")
    spec = importlib.util.find_spec(parts[0])
    homes = [Path(folder).resolve() for folder in (spec and spec.submodule_search_locations) or ()]
    if (root / parts[0]).resolve() not in homes:
        raise PackageNameError(f"{path.name} imports from its package, but another module is called {parts[0]!r} too")
    sys.path.append(str(path.parent))  # Last, as a module of the package may be named like a library.
    module = sys.modules[MODULE_NAME] = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    return module


def load_arguments(load_model: Callable[..., Any], texts: Mapping[str, str]) -> dict[str, Any]:
    """Converts each text to the type of its parameter's annotation or default. Raises TypeError or ValueError."""
    signature = signature_of(load_model)
    signature.bind(**texts)
    return {name: _converted(text, signature.parameters.get(name)) for name, text in texts.items()}


def _converted(text: str, parameter: inspect.Parameter | None) -> Any:
    if parameter is None:
        return text
    hint = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    # By name, as an annotation may be text, or allow None too.
    names = re.findall(r"\w+", hint.__name__ if isinstance(hint, type) else str(hint))
    convert = next((_CONVERTERS[name] for name in names if name in _CONVERTERS), str)
    try:
        return convert(text)
    except (ValueError, KeyError):
        raise ValueError(f"{parameter.name} cannot be {text!r}") from None


def steps_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    return {step: getattr(module, step) for step in (*STEPS, START_SEQUENCE) if hasattr(module, step)}
