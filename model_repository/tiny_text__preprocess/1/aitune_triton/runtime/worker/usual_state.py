"""Finds the state in which every request starts: the loaded model, after what its first call sets up."""

import functools
import os
import sys
import types
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch

from ..pipeline import Pipeline
from ..specs import SEED, Serving
from ..state.cells import Cell, ValueCell
from ..state.snapshot import Snapshot
from ..values.messages import decode
from .users_code import is_users

FIRST_CALL_FILE = "first-call.pickle"


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


def make_first_call(pipeline: Pipeline, serving: Serving, folder: Path, source: Path) -> None:
    """Runs a sample in PyTorch, unless the saved model holds all that it sets up."""
    has_late_imports = bool(_modules_not_imported(source)) and not serving.weights_on_host
    if serving.set_up.is_in_saved_model and not has_late_imports:
        return
    before = Snapshot(pipeline.model, _namespaces(pipeline, source), more_roots=pipeline.steps.items())
    pipeline.answer(decode((folder / FIRST_CALL_FILE).read_bytes()), serving.interface, SEED)
    # All that a sequence's first call does belongs to that sequence.
    before.restore(None if serving.interface.has_sequences else serving.set_up.undone)
    pipeline.find_modules_again()


def take_snapshot(pipeline: Pipeline, source: Path, written: Container[str] | None) -> Snapshot:
    """Takes the snapshot of a worker. It keeps copies of the large objects that are `written`, or with None of all."""
    namespaces = _namespaces(pipeline, source)
    in_full = _Everything() if written is None else written
    return Snapshot(pipeline.model, namespaces, in_full, pipeline.steps.items(), list(_cells_of_the_process(source)))


def _namespaces(pipeline: Pipeline, source: Path) -> dict[str, dict[str, Any]]:
    """Returns the globals of the user's modules. Those of a function saved with a live object belong to no module."""
    tables = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    namespaces = {t["__name__"]: t for t in tables if str(t.get("__file__")).startswith(f"{source}{os.sep}")}
    functions = [getattr(step, "function", step) for step in pipeline.steps.values()]
    functions += [getattr(type(found.module), "forward", None) for found in pipeline.modules.values()]
    for function in functions:
        if isinstance(function, types.FunctionType) and is_users(function.__code__.co_filename):
            table = function.__globals__
            if all(table is not known for known in namespaces.values()):
                namespaces[f"{table.get('__name__')} ({function.__qualname__})"] = table
    return namespaces


def _cells_of_the_process(source: Path) -> Iterator[Cell]:
    """Yields the state outside the user's modules that their code most often sets for one request."""
    yield ValueCell("torch.get_default_dtype()", torch.get_default_dtype, torch.set_default_dtype)
    # Reading it through `os.environ` would decode every entry, which takes as long as all the other cells.
    yield ValueCell("os.environ", os.environ._data.copy, _set_environment)  # type: ignore[attr-defined]
    # A module that a request imports has no cells. So it is that request's own, and the next imports it anew.
    for name in _modules_not_imported(source):
        yield ValueCell(
            f"sys.modules.{name}", functools.partial(sys.modules.get, name), functools.partial(_set_module, name)
        )


def _set_environment(variables: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables)


def _modules_not_imported(source: Path) -> list[str]:
    """Returns the names under which the user's other files could be imported."""
    imported = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    roots = [root for root in map(Path, sys.path) if root.is_relative_to(source)]
    files = [(root, file) for root in roots for file in root.rglob("*.py") if str(file) not in imported]
    return [".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for root, file in files]


def _set_module(name: str, module: types.ModuleType | None) -> None:
    package, _, attribute = name.rpartition(".")
    for table, key in ((sys.modules, name), (getattr(sys.modules.get(package), "__dict__", {}), attribute)):
        if module is not None:
            table[key] = module
        elif isinstance(table.get(key), types.ModuleType):
            del table[key]
