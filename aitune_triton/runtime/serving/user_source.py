"""Imports the user's file, in the same way at build time and on the server."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..pipeline import STEPS

# Saved objects name their classes' module. Not "model": Triton's Python backend uses that name.
MODULE_NAME = "aitune_user_model"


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


def steps_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    return {step: getattr(module, step) for step in STEPS if hasattr(module, step)}
