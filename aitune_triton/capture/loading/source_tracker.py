"""Finds the files that the user's code needs, by watching what it imports and opens."""

import ast
import functools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ...host.files import STAGING_PREFIX, cache_folder, is_inside, is_installed_code
from ...records.source import Source
from ...runtime.values.discovery import data_globals, walk
from ...runtime.worker.user_source import MODULE_NAME
from ..snapshot import Snapshot
from .samples import each_sample
from .set_up import SetUpWatch

_SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr", sys.prefix, sys.base_prefix)
_listening: list["SourceTracker"] = []


@functools.cache
def _listen() -> None:
    # An audit hook cannot be removed, so there is one for the process.
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _listening and isinstance(arguments[0], str | os.PathLike):
            _listening[-1].on_open(os.fspath(arguments[0]), arguments[2])

    sys.addaudithook(on_event)


class SourceTracker:
    """Listens while it is entered, and tells apart what loading, sampling and serving need."""

    def __init__(self, main_file: Path, ignored: Iterable[Path] = ()) -> None:
        self._main_file = main_file
        self._folder = main_file.parent
        self._ignored = [*ignored, cache_folder()]
        self._modules_before = set(sys.modules)
        self._opened: dict[str, set[str]] = {"serve": set(), "load": set(), "sample": set()}
        self._phase = "serve"
        self._changed_globals: set[str] = set()
        self._set_up: str | None = None
        self._variables_read: tuple[str, ...] = ()

    def __enter__(self) -> "SourceTracker":
        _listen()
        _listening.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _listening.remove(self)

    def on_open(self, path: str, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._opened[self._phase].add(os.path.abspath(path))  # noqa: PTH100 (links must stay as they were named)

    @contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        finally:
            self._phase = "serve"

    @contextmanager
    def loading(self) -> Iterator[None]:
        before = Snapshot(None, {module.__name__: vars(module) for module in self.modules()})
        watch = SetUpWatch(self.modules)
        with self._in_phase("load"), watch.watching_the_environment():
            yield
        self._set_up, self._variables_read = watch.first_effect(), tuple(watch.variables_read)
        self._changed_globals.update(before.changes())

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with self._in_phase("sample"):
            yield

    def untracked(self, samples: Any) -> Iterator[Any]:
        """The samples, without counting the files that they are read from."""
        iterator = each_sample(samples)
        while True:
            with self.sampling():
                sample: Any = next(iterator, self)
            if sample is self:
                return
            yield sample

    def modules(self) -> list[ModuleType]:
        new = [module for name, module in list(sys.modules.items()) if name not in self._modules_before]
        files = [
            (module, getattr(module, "__dict__", {}).get("__file__")) for module in [sys.modules[MODULE_NAME], *new]
        ]
        own = [m for m, file in files if file and Path(file).is_absolute() and Path(file).is_file()]
        return list(
            dict.fromkeys(m for m in own if m.__name__ == MODULE_NAME or not is_installed_code(str(m.__file__)))
        )

    def source(self) -> Source:
        modules = self.modules()
        opened = {phase: {Path(path) for path in paths} for phase, paths in self._opened.items()}
        code = {self._place_of(module): Path(str(module.__file__)) for module in modules}
        serving, loading = set(opened["serve"]), set(opened["load"])
        self._scan(self._main_file, serving, loading, set())
        hub = {phase: {hub for path in paths if (hub := _hub_folder(path))} for phase, paths in opened.items()}
        needed = opened["serve"] | (opened["load"] if self._set_up else set())
        return Source(
            self._main_file.name,
            self._beside(serving) | code,
            self._beside(loading),
            tuple(sorted(hub["serve"])),
            tuple(sorted(hub["load"])),
            tuple(sorted(path for path in needed - _module_files() if self._is_outside(path))),
            {module.__name__: values for module in modules if (values := self._globals_to_save(module))},
            self._set_up,
            self._variables_read,
        )

    def _place_of(self, module: ModuleType) -> str:
        path = Path(str(module.__file__))
        if path.is_relative_to(self._folder):
            return str(path.relative_to(self._folder))
        return str(Path(*path.parts[-(module.__name__.count(".") + 1 + (path.stem == "__init__")) :]))

    def _scan(self, file: Path, serving: set[Path], loading: set[Path], seen: set[Path]) -> None:
        """Add what the code names: a branch that no sample took, or a library written in C, opens files unseen."""
        seen.add(file)
        serving.add(file)
        for statement in ast.parse(file.read_bytes()).body:
            function = getattr(statement, "name", "")
            named = loading if function == "load_model" else set() if function == "sample_inputs" else serving
            for node in ast.walk(statement):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    named.update(self._named_files(node.value, file.parent))
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    for imported in self._imported_files(node, file):
                        if imported not in seen:
                            with suppress(SyntaxError):
                                self._scan(imported, serving, loading, seen)

    def _named_files(self, text: str, folder: Path) -> Iterator[Path]:
        for base in {folder, self._folder}:
            with suppress(OSError, ValueError):
                path = Path(os.path.normpath(base / text))
                if path.is_relative_to(self._folder) and path not in (folder, self._folder):
                    yield from path.rglob("*") if path.is_dir() else [path] if path.is_file() else []

    def _imported_files(self, node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path]:
        level, prefix = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            path = file.parents[level - 1] if level else self._folder
            for part in filter(None, f"{prefix}.{alias.name}".split(".")):
                path /= part
                yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))

    def _beside(self, paths: Iterable[Path]) -> dict[str, Path]:
        inside = (path for path in paths if path.is_relative_to(self._folder) and self._is_users(path))
        return {str(path.relative_to(self._folder)): path for path in sorted(inside)}

    def _is_users(self, path: Path) -> bool:
        is_ignored = is_inside(path, self._ignored) or any(
            part == "__pycache__" or part.startswith(STAGING_PREFIX) for part in path.parts
        )
        return not (is_ignored or is_installed_code(path) or _hub_folder(path)) and os.path.isfile(path)  # noqa: PTH113

    def _is_outside(self, path: Path) -> bool:
        usual = (self._folder, tempfile.gettempdir(), *_SYSTEM_FOLDERS)
        return not is_inside(path, usual) and self._is_users(path)

    def _globals_to_save(self, module: ModuleType) -> dict[str, Any]:
        def was_changed(path: str) -> bool:
            return any(f"{changed}.".startswith(f"{path}.") for changed in self._changed_globals)

        return {
            name: value
            for name, value in data_globals(vars(module)).items()
            if was_changed(f"{module.__name__}:{name}")
            or any(isinstance(item, torch.Tensor | np.ndarray) for _, item in walk({"": value}))
        }


def _module_files() -> set[Path]:
    """Tracebacks and warnings read them too."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {Path(file) for file in files if isinstance(file, str)}


def _hub_folder(path: Path) -> Path | None:
    """The folder of a model in Hugging Face's cache."""
    end = next((place for place, part in enumerate(path.parts[:-1], 1) if part.startswith("models--")), None)
    return None if end is None else Path(*path.parts[:end])
