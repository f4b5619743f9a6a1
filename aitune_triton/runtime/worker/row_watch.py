"""Notices when the user's Python looks at the rows of a merged call.

Code that hands text to a library untouched, and otherwise only computes with tensors, has no way to pick one path for
all rows. Every other way from rows into Python passes through here: the methods of a list of rows, the methods that
turn a tensor into Python values, and sizes that merging changes.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch

from ..values.tree import MarkedInt
from .users_code import checking_lines, compares, is_ours, is_users, place_of, users_frame

_VALUE_READS = (
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__dlpack__", "__contains__"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__repr__", "__format__"),
)
_VALUE_FUNCTIONS = ("equal", "allclose", "is_nonzero")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_LIST_READS = (
    *("__reversed__", "__getitem__", "__len__", "__contains__", "__add__", "__mul__", "__rmul__"),
    *("__repr__", "__reduce_ex__", "__setitem__", "__delitem__", "__iadd__", "__imul__", *_COMPARISONS),
    *("append", "clear", "copy", "count", "extend", "index", "insert", "pop", "remove", "reverse", "sort"),
)
_ARITHMETIC = tuple(f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "floordiv", "mod"))

_ITERATES = "iterates over the rows"

_active: list["RowWatch"] = []


class RowWatch:
    """What one step of a merged call did. With `pads`, merging may have changed any size, not only the rows."""

    def __init__(self, rows: int, pads: bool, templates: Collection[str] = ()) -> None:
        self._templates = templates
        self._rows = rows
        self._pads = pads
        self.seen: str | None = None
        """How the user's own code looked at the rows."""
        self.handovers: set[str] = set()
        """The places where it called a library that did."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Not a torch function mode: that would slow every operation, and PyTorch's modules change their path under one.
        originals = [(home, name, vars(home).get(name)) for home, name in _WATCHERS]
        for (home, name), watcher in _WATCHERS.items():
            setattr(home, name, watcher)
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()
            for home, name, original in originals:
                delattr(home, name) if original is None else setattr(home, name, original)

    def on_read(self, frame: FrameType, what: str, may_check: bool) -> None:
        file = frame.f_code.co_filename
        if is_users(file):
            is_a_check = may_check and frame.f_lineno in checking_lines(file)
            if not is_a_check and not (what == _ITERATES and self.fills_templates(frame)):
                self.seen = self.seen or f"{what} ({place_of(frame)})"
        elif not is_ours(file):
            self.on_handover(users_frame(frame))

    def fills_templates(self, frame: FrameType) -> bool:
        return place_of(frame) in self._templates

    def on_handover(self, caller: FrameType | None) -> None:
        if caller is not None:
            self.handovers.add(place_of(caller))

    def marked(self, size: int, axis: int) -> int:
        return _Size(size) if self._pads or (axis == 0 and size % self._rows == 0) else size


class Rows(list[Any]):
    """A list of rows that tells who reads it."""

    def __iter__(self) -> Iterator[Any]:
        _note(_ITERATES, may_check=False)
        return super().__iter__()

    def __radd__(self, other: list[Any]) -> list[Any]:
        _note("reads the rows", may_check=False)
        return other + list.copy(self)


class _Size(MarkedInt):
    """A size that merging may have changed. Computing with it is harmless; steering by it is not."""


def _note(what: str, may_check: bool) -> None:
    if _active:
        _active[-1].on_read(sys._getframe(2), what, may_check)


def _watched(original: Callable[..., Any], what: str, may_check: bool = True) -> Callable[..., Any]:
    def read(*args: Any, **kwargs: Any) -> Any:
        _note(what, may_check)
        return original(*args, **kwargs)

    return read


def _keeping_the_mark(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, other: _Size(result) if type(result := original(size, other)) is int else result


def _is_asked_by_user() -> bool:
    return bool(_active) and is_users(sys._getframe(2).f_code.co_filename)


def _marked_shape(shape: torch.Size) -> torch.Size:
    return torch.Size([_active[-1].marked(size, axis) for axis, size in enumerate(shape)])


def _shape(tensor: torch.Tensor) -> torch.Size:
    shape = _PLAIN_SIZE(tensor)
    return _marked_shape(shape) if _is_asked_by_user() else shape


def _size(tensor: torch.Tensor, dim: int | None = None) -> Any:
    plain = _PLAIN_SIZE(tensor) if dim is None else _PLAIN_SIZE(tensor, dim)
    if not _is_asked_by_user():
        return plain
    return _marked_shape(_PLAIN_SIZE(tensor))[slice(None) if dim is None else dim]


def _numel(tensor: torch.Tensor) -> int:
    count = _PLAIN_NUMEL(tensor)
    return _active[-1].marked(count, 0) if _is_asked_by_user() else count


def _len(tensor: torch.Tensor) -> int:
    length: int = _PLAIN_LEN(tensor)
    # `len()` strips the mark, so any comparison in the same function counts.
    if _is_asked_by_user() and type(_active[-1].marked(length, 0)) is _Size and compares(sys._getframe(1).f_code):
        _note("steers by the number of rows", may_check=True)
    return length


_PLAIN_SIZE, _PLAIN_NUMEL = torch.Tensor.size, torch.Tensor.numel
_PLAIN_LEN: Callable[[torch.Tensor], int] = torch.Tensor.__len__
_READS_VALUES = "reads a tensor's values into Python"
_WATCHERS: dict[tuple[Any, str], Any] = {
    **{(torch.Tensor, name): _watched(getattr(torch.Tensor, name), _READS_VALUES) for name in _VALUE_READS},
    **{(torch, name): _watched(getattr(torch, name), _READS_VALUES) for name in _VALUE_FUNCTIONS},
    (torch.Tensor, "shape"): property(_shape),
    (torch.Tensor, "size"): _size,
    (torch.Tensor, "numel"): _numel,
    (torch.Tensor, "nelement"): _numel,
    (torch.Tensor, "__len__"): _len,
}

for _name in _LIST_READS:
    setattr(Rows, _name, _watched(getattr(list, _name), "reads the rows", may_check=False))
for _name in _ARITHMETIC:
    setattr(_Size, _name, _keeping_the_mark(getattr(int, _name)))


def _steering(original: Callable[..., Any]) -> Callable[..., Any]:
    def compare(*sizes: Any) -> Any:
        if _is_asked_by_user():
            _note("steers by a size that merging changes", may_check=True)
        return original(*sizes)

    return compare


for _name in (*_COMPARISONS, "__bool__"):
    setattr(_Size, _name, _steering(getattr(int, _name)))
