"""What was learnt by loading and running the user's model."""

import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..runtime.accuracy_gate import AccuracyGate
from ..runtime.pipeline import Pipeline
from ..runtime.specs import Bound, Interface, Node, SetUp
from .source import UserFiles
from .stored_calls import EntryCall


@dataclass(frozen=True)
class UserModel:
    """A loaded `model.py`, or a live object with its functions."""

    pipeline: Pipeline
    samples: Iterable[Any]
    dynamic_shapes: Any = None
    accept: Callable[[Any, Any], Any] | None = None
    source: Callable[[], UserFiles] | None = None
    """Lists the files used so far. None for a live object."""
    namespaces: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The globals of the user's files."""
    notes: tuple[str, ...] = ()
    load_arguments: Mapping[str, str] = field(default_factory=dict)
    """What `--set` gave."""
    accuracy_gate: AccuracyGate | None = None
    batch_requests: bool = False
    """The user's claim that their Python treats rows independently."""
    api: str | None = None
    sampling_rate: int | None = None


@dataclass(frozen=True)
class Survey:
    """The entry model's interface, and calls with PyTorch's answers."""

    interface: Interface
    calls: tuple[EntryCall, ...]
    why_not_merged: str | None
    kept_values: tuple[str, ...]
    """Attributes and globals that a call changes."""
    notes: tuple[str, ...]
    own_limits: tuple[str, ...] = ()
    """Where the model itself stopped taking larger inputs."""
    why_not_interleaved: str | None = None
    set_up: SetUp | None = None
    """None if the first call changes nothing."""
    allows_batch_requests: bool = False
    """The claim of `batch_requests` was checked, and holds."""
    written_objects: tuple[str, ...] = ()
    """The paths of the large objects that a call wrote to."""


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
        """Its shapes, then its numbers."""
        return (*self.shapes, self.numbers)

    @property
    def is_wanted(self) -> bool:
        """Whether the call is worth a graph of its own."""
        return self.must_answer or self.is_beyond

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
    """Is the `enter_state` of a module that has only one."""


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
