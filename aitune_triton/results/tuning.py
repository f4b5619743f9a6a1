"""What tuning tried, and what it chose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..comparison import Tolerance
from ..runtime.specs import Contract, Port


@dataclass(frozen=True)
class Attempt:
    module: str
    candidate: str
    status: Literal["chosen", "passed", "failed", "not run"]
    reason: str = ""
    largest_error: float | None = None
    speedup: float | None = None
    """Over PyTorch, in this process."""


@dataclass(frozen=True)
class GraphFile:
    """An ONNX file or a plan. Each becomes a Triton model."""

    module: str
    backend: str
    path: Path
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    warmup: Path
    """The inputs of its smallest recorded call."""
    max_batch_size: int = 0
    why_not_merged: str | None = None
    largest_exchange: int = 0
    """The bytes of its inputs and outputs in its largest recorded call."""
    profiles: int = 0
    cuda_graphs: bool = False
    built_with: dict[str, str] | None = None
    """For a plan: the TensorRT version and the GPU that it is tied to."""


@dataclass(frozen=True)
class TunedGraph:
    contract: Contract
    files: tuple[GraphFile, ...]
    """One file, or in an ensemble its steps in order."""


@dataclass(frozen=True)
class TunedModule:
    path: str
    candidate: str
    precision: str
    graphs: tuple[TunedGraph, ...]
    mixes_rows: bool
    """Its quantisation makes each row depend on the others."""
    largest_error: float
    speedup: float | None = None


@dataclass(frozen=True)
class Tuning:
    layout: Literal["ensemble", "glue"]
    layout_reason: str
    device: str
    modules: tuple[TunedModule, ...]
    """In an ensemble, one: all of `run`."""
    attempts: tuple[Attempt, ...]
    left_in_pytorch: dict[str, str]
    tolerance: Tolerance
    notes: tuple[str, ...]

    @property
    def files(self) -> list[GraphFile]:
        return [file for module in self.modules for graph in module.graphs for file in graph.files]
