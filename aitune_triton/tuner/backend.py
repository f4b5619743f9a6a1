"""The small interface that each backend has, and the job that a child process is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..runtime.specs import Port, Shape

if TYPE_CHECKING:
    from ..runtime.gate import Runner

Shapes = dict[str, Shape]
FUSED = "fp32 fused"


@dataclass(frozen=True)
class Job:
    source: Path
    folder: Path
    device: str
    conversion: str | None
    """A lower precision, or FUSED. None: the graph as it was exported."""
    feeds: Sequence[Path]
    """Recorded inputs, the smallest first."""
    shapes: Sequence[tuple[Shapes, int]]
    """The input shapes of every recorded call, and how common each is."""


@dataclass(frozen=True)
class Built:
    path: Path
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    profiles: int = 0
    cuda_graphs: bool = False
    built_with: dict[str, str] | None = None


class Backend(Protocol):
    """A module of this package."""

    def why_unavailable(self, device: str) -> str | None: ...

    def build(self, job: Job) -> Built:
        """Runs in a child process, and ends with one trial call."""

    def open_runner(self, path: Path, device: str) -> "Runner": ...
