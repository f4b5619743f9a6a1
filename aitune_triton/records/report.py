"""The results of a build or a measurement, as `report.json` holds them. `docs/ci.md` describes each field."""

from dataclasses import dataclass, field
from typing import Any

from ..runtime.specs import Field, Shape
from .accuracy import Accuracy
from .options import Layout
from .settings import ServingSettings
from .tolerance import Tolerance
from .tuning import Attempt


@dataclass(frozen=True)
class ServedModel:
    """A Triton model of the repository, or a graph within the glue."""

    name: str
    backend: str
    module: str | None
    candidate: str | None
    max_batch_size: int
    why_not_merged: str | None
    in_process: bool = False
    """A graph that the glue runs itself, not a Triton model."""
    fed_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Validation:
    """How served answers compared with PyTorch's."""

    requests: int
    refused: tuple[str, ...]
    """Probes beyond the samples that the server refused, as it may."""
    failures: tuple[str, ...]
    largest_error: float
    executions: dict[str, int]
    accuracy: Accuracy | None = None
    compares_values: bool = True
    """False where only `accuracy` speaks of values."""
    with_other_tokens: int = 0
    """Of the requests, those in which generation in 16 bits took another turn than PyTorch's."""


@dataclass(frozen=True)
class TimeSpent:
    """What one model adds to the mean request. A glue's time includes that of the models that it calls."""

    model: str
    queue_ms: float
    compute_ms: float


@dataclass(frozen=True)
class StreamPace:
    """How the responses of streams arrive. The times are medians."""

    first_response_ms: float
    between_responses_ms: float | None
    responses_per_second: float


@dataclass(frozen=True)
class Load:
    """What perf_analyzer measured with this many clients: the medians of its rounds."""

    concurrency: int
    throughput: float
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    stable: bool
    throughput_rounds: tuple[float, ...] = ()
    p95_rounds: tuple[float, ...] = ()
    time_spent: tuple[TimeSpent, ...] = ()
    stream: StreamPace | None = None


@dataclass(frozen=True)
class Trial:
    """One set of settings that the serving search tried."""

    description: str
    outcome: str
    throughput: dict[str, float]
    """By number of clients. Only `ratio` compares two trials, as they ran at different times."""
    ratio: float | None
    """Its speed over that of the best settings before it, in alternating rounds."""
    ratio_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Check:
    """One regression check of `perf`."""

    name: str
    passed: bool
    detail: str
    inconclusive: bool = False
    """The noise could hide a regression, so it has neither passed nor failed."""

    @property
    def failed(self) -> bool:
        return not (self.passed or self.inconclusive)

    @property
    def verdict(self) -> str:
        if self.inconclusive:
            return "inconclusive"
        return "passed" if self.passed else "failed"


@dataclass(frozen=True)
class WireTensor:
    """An input or output as a client sends or gets it."""

    name: str
    datatype: str
    shape: Shape
    remark: str


@dataclass(frozen=True)
class Usage:
    """How to call the entry."""

    inputs: tuple[WireTensor, ...]
    outputs: tuple[WireTensor, ...]
    limits: tuple[str, ...]
    curl: str | None
    python: str | None


@dataclass(frozen=True)
class Report:
    """The whole of `report.json`."""

    name: str
    version: int
    layout: Layout
    layout_reason: str
    settings: ServingSettings
    triton_release: str
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    modules: tuple[dict[str, Any], ...]
    attempts: tuple[Attempt, ...]
    left_in_pytorch: dict[str, str]
    models: tuple[ServedModel, ...]
    trials: tuple[Trial, ...]
    gain_over_eager: dict[str, float]
    """By number of clients: throughput over that of PyTorch in the Python backend, request by request."""
    tolerance: Tolerance
    uses_accept: bool
    notes: tuple[str, ...]
    seconds: dict[str, float]
    versions: dict[str, str]
    hardware: dict[str, str]
    repository: str = ""
    failure: str | None = None
    """Why the command failed; a build is then not published."""
    server: str = ""
    validation: Validation | None = None
    performance: tuple[Load, ...] = ()
    inputs_digest: str = ""
    """Of the requests that perf_analyzer sent."""
    checks: tuple[Check, ...] = ()
    warnings: tuple[str, ...] = ()
    """What the user may have to act on. Of `perf`: what makes its figures less sure, or less comparable."""
    graph_sizes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By module path, the sizes that each of its graphs takes."""
    own_limits: tuple[str, ...] = ()
    """Where the model itself stopped taking larger inputs."""
    usage: Usage | None = None
    load_arguments: dict[str, str] = field(default_factory=dict)
    """What `--set` gave."""
    earlier_performance: tuple[Load, ...] = ()
    """Of the baseline, or of the repository that this one was measured against."""
    gain_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By number of clients: the least and the greatest `gain_over_eager` of a round."""
    why_no_gain: str | None = None
    """Why the gain was not measured, at some loads or at all."""


def describe_ratio(median: float, extremes: tuple[float, float] | None) -> str:
    """Writes a ratio of speeds with its range. Earlier releases stored none, and their figures are not shown."""
    return f"{median:.2f} ({extremes[0]:.2f} to {extremes[1]:.2f})" if extremes else ""
