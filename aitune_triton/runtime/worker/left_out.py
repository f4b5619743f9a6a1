"""Fails a request that looks for a file which lay among the user's files at the build, and was not copied.

Code that falls back to a default when a file is missing would otherwise give another answer than it did there.
"""

import contextlib
import contextvars
import functools
import glob
import hashlib
import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from ..pipeline import Pipeline
from .users_code import is_users

LISTING_EVENTS = ("os.listdir", "os.scandir")
_LISTING_HELPERS = ("os", "glob", "pathlib")
_missed: contextvars.ContextVar[list["LeftOutError"]] = contextvars.ContextVar("missed")


class LeftOutError(RuntimeError):
    """It is no `OSError`, which code would take to mean that there never was such a file."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} existed at the build, and was left out of the repository. "
            "Name what the model needs in data_files, in model.py, and build again"
        )


@dataclass(frozen=True)
class LeftOut:
    """What a repository lacks, as digests of relative paths, so that it does not give the names away."""

    paths: frozenset[str] = frozenset()
    trees: frozenset[str] = frozenset()
    """Folders that the build did not look into. Anything below them may have existed."""
    incomplete_folders: frozenset[str] = frozenset()
    """Those whose listing would lack a file."""

    def includes(self, place: Path) -> bool:
        return digest_of(place) in self.paths or any(digest_of(path) in self.trees for path in (place, *place.parents))


def digest_of(place: Path) -> str:
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:16]


def is_listed_by_user(frame: FrameType | None) -> bool:
    """Tells whether the user's code is what lists a folder in this frame. Python's imports list folders too."""
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LISTING_HELPERS:
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)


class LeftOutGuard:
    """Watches each way in which Python looks for a file: opening, `stat`, listing and importing."""

    def __init__(self, root: Path, left_out: LeftOut) -> None:
        self._roots = tuple({f"{root.absolute()}/", f"{root.resolve()}/"})
        self._left_out = left_out

    def install(self) -> None:
        """Starts to watch, for as long as the process lives."""
        sys.addaudithook(self._on_event)
        sys.meta_path.append(self)
        for name in ("stat", "lstat", "access"):
            original = getattr(os, name)
            checked = self._checked(original)
            setattr(os, name, checked)
            # `shutil` looks the function up in these.
            for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
                if original in able:
                    able.add(checked)
        if sys.version_info < (3, 11):  # Its pathlib keeps `os.stat` as it was when it was imported.
            Path.stat = self._checked(Path.stat)
        if sys.version_info[:2] == (3, 13):  # So does its `Path.glob`, with `os.lstat`.
            vars(glob)["_StringGlobber"].lstat = staticmethod(os.lstat)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Raises if an import needs a file that was left out. Python asks it last, when no other finder has one."""
        for folder in sys.path if path is None else path:
            self._check(Path(folder, f"{name.rpartition('.')[2]}.py"))
            self._check(Path(folder, name.rpartition(".")[2], "__init__.py"))

    def _checked(self, look: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(look)
        def checked(path: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                found = look(path, *args, **kwargs)
            except FileNotFoundError:
                self._check(path)
                raise
            if found is False:
                self._check(path)
            return found

        return checked

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & os.O_CREAT and self._is_left_out(arguments[0]):
            # `stat` raises for a missing file. An empty one is a placeholder, and the server has made any other.
            if not os.stat(arguments[0]).st_size:  # noqa: PTH116
                self._check(arguments[0])
        elif event in LISTING_EVENTS and is_listed_by_user(sys._getframe(1)):
            folder = "." if arguments[0] is None else arguments[0]
            if self._is_left_out(folder):
                os.stat(folder)  # noqa: PTH116 (raises unless it is there, with placeholders)
            place = self._place_of(folder)
            if place is not None and digest_of(place) in self._left_out.incomplete_folders:
                _fail(f"A file in the folder {str(place)!r}")

    def _check(self, path: Any) -> None:
        if self._is_left_out(path):
            _fail(repr(str(self._place_of(path))))

    def _is_left_out(self, path: Any) -> bool:
        place = self._place_of(path)
        return place is not None and self._left_out.includes(place)

    def _place_of(self, path: Any) -> Path | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = f"{os.path.abspath(os.fsdecode(path))}/"  # noqa: PTH100 (resolving would call `stat`)
        return next((Path(whole.removeprefix(root)) for root in self._roots if whole.startswith(root)), None)


def _fail(what: str) -> None:
    error = LeftOutError(what)
    _missed.get([]).append(error)
    raise error from None


@contextlib.contextmanager
def _failing_after_a_miss() -> Iterator[None]:
    missed: list[LeftOutError] = []
    token = _missed.set(missed)
    try:
        yield
    finally:
        _missed.reset(token)
    if missed:
        raise missed[0]


class GuardedPipeline(Pipeline):
    """A pipeline whose steps fail with a `LeftOutError` even if the user's code has caught it."""

    def preprocess(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        with _failing_after_a_miss():
            return super().preprocess(arguments)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        with _failing_after_a_miss():
            return super().run(inputs)

    def postprocess(self, result: Any) -> Any:
        with _failing_after_a_miss():
            return super().postprocess(result)

    def results(self, result: Any) -> Generator[Any, None, None]:
        with contextlib.closing(super().results(result)) as values:
            while True:
                with _failing_after_a_miss():
                    value = next(values, self)
                if value is self:
                    return
                yield value
