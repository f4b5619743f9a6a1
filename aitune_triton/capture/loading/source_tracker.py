"""Finds the files that the user's code needs, by watching what it imports and opens."""

import ast
import functools
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ...host.files import STAGING_PREFIX, cache_folder, is_inside, is_installed_code
from ...records.source import UserFiles
from ...runtime.state.snapshot import Snapshot
from ...runtime.values.discovery import data_globals, walk
from ...runtime.worker.left_out import LISTING_EVENTS, is_listed_by_user
from ...runtime.worker.user_source import MODULE_NAME, import_root_of
from .data_files import (
    MAX_DATA_FILES,
    declared_files,
    files_like,
    files_under,
    find_left_out,
    is_data,
    placeholders_in,
    within_limit,
)
from .library_watch import LibraryWatch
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
        elif event in LISTING_EVENTS and _listening and is_listed_by_user(sys._getframe(1)):
            _listening[-1].on_listing(arguments[0] or ".")

    sys.addaudithook(on_event)


@dataclass
class _Named:
    """The files that the code names, by what they are needed for."""

    serving: set[Path]
    loading: set[Path]
    perhaps_serving: set[Path] = field(default_factory=set)
    scanned: set[Path] = field(default_factory=set)


class SourceTracker:
    """Listens while it is entered, and tells apart what loading, sampling and serving need."""

    def __init__(self, main_file: Path, ignored: Iterable[Path] = ()) -> None:
        self._main_file = main_file
        self._ignored = [*ignored, cache_folder()]
        self._modules_before = set(sys.modules)
        self._opened: dict[str, set[str]] = {"serve": set(), "load": set(), "sample": set()}
        self._written: set[Path] = set()
        self._listed: set[Path] = set()
        self._declared: list[Path] = []
        self._libraries = LibraryWatch()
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

    @functools.cached_property
    def _folder(self) -> Path:
        """Returns the folder that a repository mirrors: that of `model.py`, or the one above its package."""
        return import_root_of(self._main_file)

    def on_open(self, path: str, flags: int) -> None:
        """Notes a file that is being opened."""
        whole = os.path.abspath(path)  # noqa: PTH100 (links must stay as they were named)
        if flags & os.O_CREAT:
            self._written.add(Path(whole))
        elif not flags & os.O_WRONLY:
            self._opened[self._phase].add(whole)

    def on_listing(self, folder: object) -> None:
        """Notes a folder that serving lists."""
        if self._phase == "serve" and isinstance(folder, str | os.PathLike):
            self._listed.add(Path(os.path.abspath(folder)))  # noqa: PTH100

    def add_declared(self, data_files: object) -> None:
        """Adds the files that `data_files` names."""
        self._declared = declared_files(data_files, self._main_file.parent, self._folder)

    @contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        finally:
            self._phase = "serve"

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds the call of `load_model()`, and notes what it reads and changes."""
        before = Snapshot(None, {module.__name__: vars(module) for module in self.modules()})
        watch = SetUpWatch(self.modules)
        with self._in_phase("load"), watch.watching_the_environment(), self._libraries.watching():
            yield
        self._set_up, self._variables_read = watch.first_effect(), tuple(watch.variables_read)
        self._changed_globals.update(before.changes())

    def note_library_effects(self, model: Any) -> None:
        """Notes whether loading changed a library's global that the loaded model reads."""
        self._set_up = self._set_up or self._libraries.first_effect(model)
        self._libraries = LibraryWatch()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Surrounds the reading of samples, whose files a repository does not need."""
        with self._in_phase("sample"):
            yield

    def untracked(self, samples: Any) -> Iterator[Any]:
        """Yields the samples, without counting the files that they are read from."""
        iterator = each_sample(samples)
        while True:
            with self.sampling():
                sample: Any = next(iterator, self)
            if sample is self:
                return
            yield sample

    def modules(self) -> list[ModuleType]:
        """Lists the user's own Python modules that have been imported."""
        new = [module for name, module in list(sys.modules.items()) if name not in self._modules_before]
        files = [
            (module, getattr(module, "__dict__", {}).get("__file__")) for module in [sys.modules[MODULE_NAME], *new]
        ]
        own = [m for m, file in files if file and Path(file).is_absolute() and Path(file).is_file()]
        main = sys.modules[MODULE_NAME]
        return list(dict.fromkeys(m for m in own if m is main or not is_installed_code(str(m.__file__))))

    def source(self) -> UserFiles:
        """Returns the files to copy into a repository, from all that has been seen so far."""
        modules = self.modules()
        opened = {phase: {Path(path) for path in paths} for phase, paths in self._opened.items()}
        code = {self._place_of(module): Path(str(module.__file__)) for module in modules}
        packages = self._packages_of(modules)
        roots = {self._folder: Path()} | {f: p for f, p in packages.items() if not f.is_relative_to(self._folder)}
        named = _Named(opened["serve"] | set(self._declared), set(opened["load"]))
        self._scan(self._main_file, named)
        files = self._placed(named.serving, roots) | code
        optional = self._placed(self._data_files(packages, named, opened), roots)
        data, notes = within_limit({place: path for place, path in optional.items() if place not in files})
        hub = {phase: {hub for path in paths if (hub := _hub_folder(path))} for phase, paths in opened.items()}
        needed = opened["serve"] | (opened["load"] if self._set_up else set())
        return UserFiles(
            str(self._main_file.relative_to(self._folder)),
            files | data,
            self._placed(named.loading, roots),
            tuple(sorted(hub["serve"])),
            tuple(sorted(hub["load"])),
            tuple(sorted(path for path in needed - _module_files() if self._is_outside(path, roots))),
            {module.__name__: values for module in modules if (values := self._globals_to_save(module))},
            self._set_up,
            self._variables_read,
            find_left_out(roots, files | data, self._listed, lambda p: p in self._written or self._is_ignored(p)),
            tuple(notes),
            tuple(placeholders_in(self._listed, roots, files | data)),
            self._origins(opened["load"] | named.loading, roots),
        )

    def _origins(self, loaded: set[Path], roots: Mapping[Path, Path]) -> tuple[str, ...]:
        checkpoints = filter(None, map(_hub_revision, loaded))
        own = [place for place in self._placed(loaded, roots) if not place.endswith(".py")]
        outside = [str(path) for path in loaded - _module_files() if self._is_outside(path, roots)]
        return tuple(sorted({*checkpoints, *own, *outside}))

    def _packages_of(self, modules: Iterable[ModuleType]) -> dict[Path, Path]:
        """Finds the folder of each of the user's top-level packages, and its place in a repository."""
        packages = {}
        for module in modules:
            path, place = Path(str(module.__file__)), Path(self._place_of(module))
            depth = module.__name__.count(".") + (path.stem == "__init__")
            if 0 < depth < len(place.parts):
                packages[path.parents[depth - 1]] = place.parents[depth - 1]
        return packages

    def _data_files(self, packages: Iterable[Path], named: _Named, opened: Mapping[str, set[Path]]) -> set[Path]:
        """Lists what a request may read under a name that it computes."""
        files = set(named.perhaps_serving)
        for folder in packages:
            files.update(itertools.islice(files_under(folder), MAX_DATA_FILES))
        for folder in self._listed:
            files.update(folder.glob("*"))
        samples_only = opened["sample"] - opened["load"]
        return set(filter(is_data, files - samples_only - self._written))

    def _place_of(self, module: ModuleType) -> str:
        path = Path(str(module.__file__))
        if path.is_relative_to(self._folder):
            return str(path.relative_to(self._folder))
        return str(Path(*path.parts[-(module.__name__.count(".") + 1 + (path.stem == "__init__")) :]))

    def _scan(self, file: Path, named: _Named) -> None:
        """Adds what the code names: a branch that no sample took, or a library written in C, opens files unseen."""
        named.scanned.add(file)
        named.serving.add(file)
        bases = {file.parent, self._main_file.parent}
        for statement in ast.parse(file.read_bytes()).body:
            function = getattr(statement, "name", "")
            files = {"load_model": named.loading, "sample_inputs": set()}.get(function, named.serving)
            for node in ast.walk(statement):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    files.update(path for base in bases for path in self._named_files(node.value, base, file))
                elif isinstance(node, ast.JoinedStr) and files is named.serving:
                    named.perhaps_serving.update(path for base in bases for path in files_like(node, base))
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    for imported in self._imported_files(node, file):
                        if imported not in named.scanned:
                            with suppress(SyntaxError):
                                self._scan(imported, named)

    def _named_files(self, text: str, base: Path, code: Path) -> Iterator[Path]:
        with suppress(OSError, ValueError):
            path = Path(os.path.normpath(base / text))
            if not path.is_relative_to(self._folder) or path in (*code.parents, *self._main_file.parents):
                return
            if path.is_file():
                yield path
            # The name of a package is more likely that of a logger. Its data files are chosen with more care.
            elif not (path / "__init__.py").is_file():
                yield from files_under(path)

    def _imported_files(self, node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path]:
        level, prefix = getattr(node, "level", 0), getattr(node, "module", None) or ""
        starts = [file.parents[level - 1]] if level else {self._folder, self._main_file.parent}
        for alias, path in itertools.product(node.names, starts):
            for part in filter(None, f"{prefix}.{alias.name}".split(".")):
                path /= part
                yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))

    def _placed(self, paths: Iterable[Path], roots: Mapping[Path, Path]) -> dict[str, Path]:
        """Gives each of the user's files its place in a repository. Those outside the `roots` have none."""
        return {
            str(place / path.relative_to(root)): path
            for path in sorted(paths)
            for root, place in roots.items()
            if path.is_relative_to(root) and self._is_users(path)
        }

    def _is_ignored(self, path: Path) -> bool:
        """Tells whether a build or Python has made a file."""
        is_scratch = any(part == "__pycache__" or part.startswith(STAGING_PREFIX) for part in path.parts)
        return is_scratch or is_inside(path, self._ignored)

    def _is_users(self, path: Path) -> bool:
        is_foreign = self._is_ignored(path) or is_installed_code(path) or _hub_folder(path)
        return not is_foreign and os.path.isfile(path)  # noqa: PTH113

    def _is_outside(self, path: Path, roots: Iterable[Path]) -> bool:
        usual = (*map(str, roots), tempfile.gettempdir(), *_SYSTEM_FOLDERS)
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
    """Returns the files of all imported modules, which tracebacks and warnings open too."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {Path(file) for file in files if isinstance(file, str)}


def _hub_revision(path: Path) -> str | None:
    """Names the checkpoint that a file in Hugging Face's cache belongs to."""
    found = re.search(r"/models--([^/]+)/snapshots/([^/]+)/", str(path))
    return f"hf:{found[1].replace('--', '/')}@{found[2]}" if found else None


def _hub_folder(path: Path) -> Path | None:
    """Returns the folder of the model in Hugging Face's cache that holds a file, or None."""
    end = next((place for place, part in enumerate(path.parts[:-1], 1) if part.startswith("models--")), None)
    return None if end is None else Path(*path.parts[:end])
