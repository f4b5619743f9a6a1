"""What tuning tried, and what it chose."""

from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.specs import Adapter, Chunking, Contract, Joining, Lookahead, Needs, Port
from ..runtime.values.named import Named
from .options import Layout
from .tolerance import Tolerance


class Status(Named):
    """How an attempt ended."""

    CHOSEN = "chosen"
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"
    FOR_COMPARISON = "for comparison"


@dataclass(frozen=True)
class Attempt:
    """One candidate, tried on one module."""

    module: str
    candidate: str
    status: Status
    reason: str = ""
    largest_error: float | None = None
    speedup: float | None = None
    """Over PyTorch, in this process; on a CPU, by the time of one core."""
    score: float | None = None
    """The metric of `accuracy_gate`, with only this module tuned. In full precision, PyTorch's own."""
    speedup_range: tuple[float, float] | None = None
    """The least and the greatest `speedup` of a round."""


@dataclass(frozen=True)
class GraphFile:
    """What a backend compiled. Each becomes a Triton model, or runs in the glue's process."""

    module: str
    backend: str
    candidate: str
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
    """What it is tied to, if anything: its backend's version, under that backend's name, and the hardware."""
    needs: Needs | None = None
    """On a machine without that, a glue passes over it."""
    why_only_in_glue: str | None = None
    """Why it cannot be a Triton model, though others of its backend can."""
    shared: Path | None = None
    """The same graph, with weights that it shares with the build's other graphs. It lasts as long as the build."""

    @property
    def in_process(self) -> Path:
        """The file that a build or a glue runs itself."""
        return self.shared or self.path


@dataclass(frozen=True)
class TunedGraph:
    """A compiled graph, with the calls that it may answer."""

    contract: Contract
    files: tuple[GraphFile, ...]
    """One file, or in an ensemble its steps in order."""
    sizes: str
    """Those that it takes, in words."""
    notes: tuple[str, ...] = ()
    joining: Joining | None = None
    chunking: Chunking | None = None
    lookahead: Lookahead | None = None


@dataclass(frozen=True)
class TunedModule:
    """A module as one candidate runs it. A call goes to the first graph that takes it."""

    path: str
    candidate: str
    precision: str
    graphs: tuple[TunedGraph, ...]
    mixes_rows: bool
    """Its quantisation makes each row depend on the others."""
    largest_error: float
    speedup: float | None = None
    within_samples: tuple[TunedGraph, ...] = ()
    """While it is being chosen: its graphs held to the samples' sizes, should larger ones go wrong end to end."""
    runs_in_a_loop: bool = False
    why_not_joined: tuple[str, ...] = ()
    """Why some of its calls cannot be batched with those of other requests."""


@dataclass(frozen=True)
class Tuning:
    """The choice for a whole model."""

    layout: Layout
    layout_reason: str
    device: str
    modules: tuple[TunedModule, ...]
    """In an ensemble, one: all of `run`."""
    attempts: tuple[Attempt, ...]
    left_in_pytorch: dict[str, str]
    tolerance: Tolerance
    notes: tuple[str, ...]
    is_gated: bool = False
    """`accuracy_gate` judges the values, in place of the tolerance."""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    """By path, the modules that were tuned as a `StatefulStep`."""

    @property
    def files(self) -> list[GraphFile]:
        return [file for module in self.modules for graph in module.graphs for file in graph.files]
