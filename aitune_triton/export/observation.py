"""Watches the Python around a module's tensors, which the tracer does not see.

A trace holds only operations on tensors. It would freeze a reading of the clock, lose a branch whose objection the
code swallowed, and not know which attributes it had read.
"""

import contextlib
import functools
import gc
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from ..host.files import PACKAGE_FOLDER, is_inside, is_installed_code
from .torch_compat import TORCH_FOLDER

_CLOCK, _FILES, _CHANCE = "the clock", "a file", "random numbers"
_SOURCES = {
    "time": _CLOCK,
    "datetime.now": _CLOCK,
    "datetime.utcnow": _CLOCK,
    "datetime.today": _CLOCK,
    "date.today": _CLOCK,
    "Random.random": _CHANCE,
    "Random.getrandbits": _CHANCE,
    "urandom": _CHANCE,
    **dict.fromkeys(("open", "stat", "lstat", "access", "listdir", "scandir", "fromfile", "connect"), _FILES),
    **{f"{cls}.{method}": _FILES for cls in ("TextIOWrapper", "BufferedReader") for method in ("read", "readline")},
    **dict.fromkeys(
        ("socket.recv", "socket.recv_into", "Connection.execute", "Cursor.execute"), "a database or socket"
    ),
    "getpid": "the process id",
    "ContextVar.get": "a context variable",
}
# Their own readings never reach a model's answer.
_HOUSEKEEPING = ("logging", "warnings", "importlib", "linecache", "threading", "tqdm", "inspect", "traceback")
# Ordinary control flow in libraries.
_HARMLESS_ERRORS = (StopIteration, GeneratorExit, AttributeError, ImportError, KeyError)


class Observation:
    """What one run of a module's Python did."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.errors: dict[tuple[str, int, type], str] = {}
        """Each exception that reached the model's code, with its place in words."""
        self.outside_read: str | None = None
        self.environment: set[str] = set()
        """The variables that libraries read. Those are switches, which a graph can be guarded on."""

    @contextlib.contextmanager
    def watching_everything(self) -> Iterator[None]:
        profiler, drawn = sys.getprofile(), np.random.get_state(legacy=False)
        was_collecting = gc.isenabled()
        gc.disable()  # What a collection runs, such as a library's finaliser that reads the clock, is not the model's.
        sys.setprofile(self._on_any_call)
        try:
            with self._tracing():
                yield
        finally:
            sys.setprofile(profiler)
            if was_collecting:
                gc.enable()
        if repr(np.random.get_state(legacy=False)) != repr(drawn):
            self.outside_read = f"it reads {_CHANCE} from NumPy"

    @contextlib.contextmanager
    def watching_errors(self) -> Iterator[None]:
        with _Untraced(), self._tracing():
            yield

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        tracer = sys.gettrace()
        sys.settrace(self._on_frame)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def _on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not _is_model_code(frame.f_code.co_filename):
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            kind, file = argument[0], frame.f_code.co_filename
            if not (issubclass(kind, _HARMLESS_ERRORS) and is_installed_code(file)):
                self.errors[file, frame.f_lineno, kind] = f"{kind.__name__} at {_place(frame)}"
        return self._on_event

    def _on_any_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            self.codes.add(frame.f_code)
            if frame.f_code is type(os.environ).__getitem__.__code__ and (asker := _asker(frame)):
                self.environment.add(frame.f_locals["key"])
                self._note(frame, None if is_installed_code(asker.f_code.co_filename) else "the environment")
        elif event == "c_call" and function.__name__ != "sleep":
            home = getattr(function, "__module__", None) or ""
            self._note(frame, _SOURCES.get("time" if home == "time" else getattr(function, "__qualname__", "")))

    def _note(self, frame: FrameType, source: str | None) -> None:
        if source is None or (asker := _asker(frame)) is None:
            return
        # Libraries keep their own modes in context variables, which the arguments decide.
        if source != _SOURCES["ContextVar.get"] or not is_installed_code(asker.f_code.co_filename):
            self.outside_read = f"it reads {source} ({_place(asker)})"


class _Untraced(TorchFunctionMode):
    """Tracing Python inside the exporter's own operations would double their time."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            sys.settrace(tracer)


def _asker(frame: FrameType | None) -> FrameType | None:
    """Returns the frame of the model's code that this one works for, or None if it is PyTorch's or Python's own."""
    while frame is not None and not _is_model_code(file := frame.f_code.co_filename):
        is_torchs = Path(file).is_relative_to(TORCH_FOLDER) and not file.endswith("serialization.py")
        if is_torchs or Path(file).is_relative_to(PACKAGE_FOLDER) or _is_housekeeping(frame):
            return None
        frame = frame.f_back
    return None if frame is None or _is_housekeeping(frame) else frame


def _is_housekeeping(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _HOUSEKEEPING


@functools.cache
def _is_model_code(file: str) -> bool:
    """Tells whether a file is the user's, or of a library other than PyTorch and what that stands on."""
    parts = set(Path(file).parts)
    is_standard = Path(file).is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in parts
    is_machinery = is_inside(Path(file), (TORCH_FOLDER, PACKAGE_FOLDER)) or bool(parts & {"sympy", "mpmath"})
    return not (is_standard or is_machinery or file.startswith("<frozen"))


def _place(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
