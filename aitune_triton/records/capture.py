"""The calls of a module, as they were recorded."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..runtime.specs import Bound, Node


@dataclass(frozen=True)
class RecordedCall:
    """One call of a module. Its tensors are on disk."""

    file: Path
    shapes: tuple[tuple[int, ...], ...]
    numbers: tuple[int | float, ...]
    entry_rows: int
    must_answer: bool
    typical: bool
    origin: str
    weight: int
    """How many calls it stands for."""
    is_beyond: bool = False

    @property
    def sizes(self) -> tuple[tuple[Any, ...], ...]:
        """The shapes of its tensors, then one tuple of its numbers."""
        return (*self.shapes, self.numbers)

    @property
    def is_wanted(self) -> bool:
        """Whether the call is worth a graph of its own."""
        return self.must_answer or self.is_beyond

    @property
    def held_rows(self) -> int:
        """Those of `entry_rows` that it can hold. A request's first axis may be a length, as in a list of tokens."""
        return min(self.entry_rows, max((shape[0] for shape in self.shapes if shape), default=1))

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def resized(self, sizes: Mapping[tuple[int, int], int], origin: str) -> "RecordedCall":
        """Returns a new call, whose tensors are cut or repeated to these sizes, by tensor and axis."""
        tensors = self.tensors()
        for (place, axis), size in sizes.items():
            if length := tensors[place].shape[axis]:
                repeated = torch.arange(size, device=tensors[place].device) % length
                tensors[place] = tensors[place].index_select(axis, repeated)
        rows = sizes.get((0, 0), self.entry_rows) if self.shapes[0][:1] == (self.entry_rows,) else self.entry_rows
        return replace(self.with_values(tensors, self.numbers, origin), entry_rows=rows)

    def with_values(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float], origin: str) -> "RecordedCall":
        """Returns a call with these values, stored beside this one."""
        file = self.file.with_name(f"{uuid.uuid4().hex}.pt")
        torch.save(list(tensors), file)
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        return RecordedCall(file, shapes, tuple(numbers), self.entry_rows, True, False, origin, 0)

    def tensors(self) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = torch.load(self.file, mmap=True)
        return tensors


def _stay_as_it_is() -> None:
    """Does nothing. It is the `enter_state` of a module that has only one state."""


@dataclass(frozen=True)
class CallGroup:
    """Calls that differ only in sizes and numbers."""

    signature: Node
    tensor_names: tuple[str, ...]
    number_names: tuple[str, ...]
    calls: tuple[RecordedCall, ...]
    bounds: tuple[Bound, ...] = ()
    """What `dynamic_shapes` declares for them."""
    enter_state: Callable[[], None] = _stay_as_it_is
    """Puts the module in the state in which it gets these calls. It is equal for the groups of one state."""


@dataclass(frozen=True)
class Recording:
    """All that was kept of one module's calls."""

    module: torch.nn.Module
    path: str
    groups: tuple[CallGroup, ...]
    obstacle: str | None
    """Why no graph can stand for the module."""
    skipped: tuple[str, ...] = ()
    """Why some of its calls could not be recorded."""
