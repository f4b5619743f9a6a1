"""Imports the user's file, in the same way at build time and on the server."""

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

from ..pipeline import STEPS

# Saved objects name their classes' module. Not "model": Triton's Python backend uses that name.
MODULE_NAME = "aitune_user_model"

_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "Path": Path,
    "PosixPath": Path,
}


def import_source(path: Path) -> ModuleType:
    """Import a file as if it were run from its own folder, where its neighbours and data files are."""
    os.chdir(path.parent)
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(MODULE_NAME, str(path))
    spec = importlib.util.spec_from_file_location(MODULE_NAME, path, loader=loader)
    assert spec is not None
    module = sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
    # Compiled afresh: cached bytecode misses an edit of the same length within the same second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def load_arguments(load_model: Callable[..., Any], texts: Mapping[str, str]) -> dict[str, Any]:
    """Each text as the type of its parameter's annotation or default. Raises TypeError or ValueError."""
    signature = inspect.signature(load_model)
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
    return {step: getattr(module, step) for step in STEPS if hasattr(module, step)}
